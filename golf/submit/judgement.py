"""The referee's verdict on each run of an entry."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from golf.console import UNCHECKED
from golf.errors import UserError
from golf.places import golf_command
from golf.referee.verdict import FAILS, STANDS, Options, Verdict, judge
from golf.runs.run import RunLog
from golf.submit.markdown import table, text

PRINTED_DIGITS = 1e-7  # A log gives eight.


def _judged(log: RunLog, options: Options) -> Verdict:
    if sys.stderr.isatty():
        print(f"referee: running the script of {log.folder}", file=sys.stderr, flush=True)
    verdict = judge(log.folder, options)
    if verdict.outcome == FAILS:
        evidence = golf_command("referee", log.folder)
        raise UserError(
            f"the score of {log.folder} does not stand: {verdict.reason}. For the evidence, run: {evidence}"
        )
    if verdict.val_bpb is not None and not math.isclose(verdict.val_bpb, log.val_bpb or 0, abs_tol=PRINTED_DIGITS):
        scores = f"{log.path} ends in {log.val_bpb:.8f}, but the result in {log.folder} is {verdict.val_bpb:.8f}"
        raise UserError(f"{scores}. Get both as the run wrote them.")
    return verdict


def verdicts(logs: Sequence[RunLog], options: Options) -> dict[str, Verdict]:
    """By seed. A false score is refused; one that cannot be judged is not, since its data may be on another machine."""
    return {str(log.seed): _judged(log, options) for log in logs}


def as_claim(verdict: Verdict) -> dict[str, Any]:
    """For submission.json. What could not be checked names the author's own files, so its words are left out."""
    checked = [finding for finding in verdict.findings if finding.status != UNCHECKED]
    unchecked = [finding.check for finding in verdict.findings if finding.status == UNCHECKED]
    return {"verdict": verdict.outcome, "evidence": [finding.message for finding in checked], "unchecked": unchecked}


def _unjudged(claim: dict[str, Any]) -> str:
    if claim["unchecked"] == ["inputs"]:
        return "It lacked the run's data or files, or could not run its script"
    return "The score is lower than it could account for"


def paragraphs(claims: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "## Referee"
    yield "`golf referee` checks a score from outside the script, with its own windows, softmax and count of bytes."
    rows = (
        [seed, "**stands**", text("; ".join(claim["evidence"]))]
        if claim["verdict"] == STANDS
        else [seed, "**not judged**", _unjudged(claim)]
        for seed, claim in claims.items()
    )
    yield table(["seed", "score", "evidence"], rows)
