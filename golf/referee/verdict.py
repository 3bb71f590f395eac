"""The order of the checks, and the verdict. The first fault ends them."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from golf.console import FAULT, UNCHECKED, Finding
from golf.errors import user_errors
from golf.referee import ledger
from golf.referee.case import CannotJudge, Case, FalseScore
from golf.referee.ending import check_ending
from golf.referee.excerpt import excerpt, topped_up
from golf.referee.model import Model
from golf.referee.odds import check_odds
from golf.referee.prefixes import check_prefixes
from golf.referee.replay import Replayer, device_type
from golf.referee.reproduction import check_reproduction
from golf.referee.sample import Sample, check_sample, take_sample
from golf.referee.text import find_text
from golf.referee.totals import check_totals

STANDS, FAILS, UNJUDGED = "stands", "fails", "unjudged"
TARGETS = 16384  # In a replay.
SLOW_TARGETS, SLOW_PARAMETERS = 4096, 5_000_000  # The same on a CPU, for a model of at least this size.
MOST_TEXTS, SLOW_TEXTS = 6, 2  # With drawn targets.
LONGEST_DRAWN = 2**16  # Tokens in one of those.
SUSPECT_RUN = 32  # Neighbouring targets over which a gain is summed, to find the most suspicious place.


class Options(NamedTuple):
    data: Sequence[Path] = ()
    tokenizers: Sequence[Path] = ()
    targets: int | None = None
    seed: int = 0


@dataclass(frozen=True)
class Verdict:
    folder: Path
    val_bpb: float | None  # The claim that was judged.
    findings: list[Finding]

    def _first(self, status: str) -> Finding | None:
        return next((finding for finding in self.findings if finding.status == status), None)

    @property
    def outcome(self) -> str:
        return FAILS if self._first(FAULT) else UNJUDGED if self._first(UNCHECKED) else STANDS

    @property
    def reason(self) -> str:
        """Why the score does not stand, or ""."""
        finding = self._first(FAULT) or self._first(UNCHECKED)
        return finding.message.rstrip(".") if finding else ""

    def as_json(self) -> dict[str, Any]:
        findings = [finding._asdict() for finding in self.findings]
        return {"run": str(self.folder), "verdict": self.outcome, "val_bpb": self.val_bpb, "findings": findings}


def _effort(case: Case, options: Options) -> tuple[int, int]:
    """The targets in a replay, and the most texts with drawn targets."""
    if options.targets:
        return options.targets, MOST_TEXTS
    is_slow = device_type() == "cpu" and case.claims.model_params >= SLOW_PARAMETERS
    return (SLOW_TARGETS, SLOW_TEXTS) if is_slow else (TARGETS, MOST_TEXTS)


def _suspect(sample: Sample, losses: np.ndarray) -> int:
    """The sampled target around which the stored losses gain most on the frozen model."""
    gains = uniform_filter1d(sample.own - losses[sample.targets], SUSPECT_RUN, mode="constant")
    return int(sample.targets[gains.argmax()])


def _replays(
    replay: Replayer, model: Model, losses: np.ndarray, suspect: int, options: Options, rng: np.random.Generator
) -> Iterator[Finding]:
    """For an evaluation that is more than the frozen model."""
    text = replay.text
    size, texts = _effort(replay.case, options)
    positions = excerpt(text.tokens, model.bos_id, size, suspect)
    tokens = text.unfusable(text.tokens[positions])
    real = replay(tokens)
    if not len(real.losses):
        raise CannotJudge("the script writes no losses.npy when it scores a model.bin. Make it do so, and run again.")
    yield from check_reproduction(replay, losses, positions, real)
    if len(tokens) > LONGEST_DRAWN + 1:
        tokens = tokens[: LONGEST_DRAWN + 1]
        real = replay(tokens)
    yield check_ending(replay, tokens, model.bos_id, model.quick_losses(tokens), real.losses, rng)
    size = min(size, LONGEST_DRAWN)
    places = [suspect, *rng.integers(text.targets, size=texts - 1)]
    excerpts = (text.tokens[excerpt(text.tokens, model.bos_id, size, place)] for place in places)
    yield check_odds(replay, model, (topped_up(text, each, size) for each in excerpts), rng)


def _counts(replay: Replayer, bos_id: int) -> Finding:
    """A wrong count is the run's fault only if this is the text that it had."""
    text = replay.text
    finding = ledger.check_counts(replay.case, text, bos_id)
    if finding.status == FAULT and not text.is_surely_the_runs():
        if text.targets > 0 and text.targets != replay.case.claims.val_tokens:
            replay(text.tokens[: SLOW_TARGETS + 1])  # It raises if the script drops targets or adds some.
        raise CannotJudge(
            f"{finding.message}, and {text.folder} has other shards than the run had. Name its own with --data."
        )
    return finding


def _findings(case: Case, options: Options) -> Iterator[Finding]:
    yield ledger.check_files(case)
    if case.keeps_losses:
        yield ledger.check_sum(case)
    text = find_text(case, options.data, options.tokenizers)
    model = Model(case)
    replay = Replayer(case, text)
    yield _counts(replay, model.bos_id)
    # The same run gets the same verdict, but no run can know beforehand where it will be looked at.
    rng = np.random.default_rng([options.seed, zlib.crc32(repr(case.claims.val_bpb).encode())])
    sample = take_sample(model, text.tokens, case.losses, rng)
    yield check_prefixes(model, text.tokens, sample, rng)
    if case.losses is None:
        yield from check_totals(replay, model, _effort(case, options)[0])
        return
    finding, explained = check_sample(case, sample, case.losses)
    yield finding
    if not explained:
        yield from _replays(replay, model, case.losses, _suspect(sample, case.losses), options, rng)


def judge(folder: Path, options: Options) -> Verdict:
    findings = []
    claimed = None
    try:
        case = Case(folder)
        claimed = case.claims.val_bpb
        for finding in _findings(case, options):
            findings.append(finding)
            if finding.status == FAULT:
                break
    except FalseScore as proof:
        findings.append(Finding("replay", FAULT, str(proof)))
    except user_errors(OSError) as error:
        findings.append(Finding("inputs", UNCHECKED, str(error)))
    return Verdict(folder, claimed, findings)
