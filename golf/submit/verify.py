"""Check an entry's folder against the challenge's rules, without running its code.

A fault is a broken limit, miscounted bytes, a missing file or a claim that no log supports, and makes the exit
status 1. Untidy bookkeeping is a warning, and what the folder does not say is unchecked.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from golf.console import FAULT, WARNING, Finding, add_json_flag, format_table, print_json
from golf.errors import UserError
from golf.paths import user_path
from golf.runs.claims import read_claims, submission_file
from golf.runs.entry import Entry, read_entry
from golf.runs.logs import logs_in
from golf.submit.checks import figures, files, limits, method, runs
from golf.submit.checks.outcomes import Outcomes

Checks = dict[str, Callable[[Entry], Outcomes]]
CHECKS: Checks = {
    "size": limits.check_size,
    "script": files.check_script,
    "source": files.check_source,
    "train_time": limits.check_training_time,
    "eval_time": limits.check_evaluation_time,
    "hardware": limits.check_hardware,
    "seeds": runs.check_seeds,
    "bytes": limits.check_bytes,
    "submission": figures.check_submission,
    "readme": files.check_readme,
    "causality": runs.check_causality,
    "method": method.check_method,
}
NEED_A_SCORE = ("seeds", "bytes", "submission", "causality")
NEED_NO_RUN = ("size", "script", "readme", "method")


def _read_submission(folder: Path) -> tuple[dict[str, Any] | None, list[Finding]]:
    if not (path := submission_file(folder)):
        return None, [Finding("submission", FAULT, "there is no submission.json")]
    try:
        claims = read_claims(path)
    except UserError as error:
        return None, [Finding("submission", FAULT, str(error))]
    misnamed = Finding("submission", WARNING, f"there is no submission.json; {path.name} is taken for it")
    return claims, [] if path.name == "submission.json" else [misnamed]


def _findings(entry: Entry, checks: Checks) -> list[Finding]:
    return [Finding(name, *outcome) for name, check in checks.items() for outcome in check(entry)]


def _without_a_score(entry: Entry) -> list[Finding]:
    """The limits still hold for runs whose score is missing or cannot be read."""
    findings = _findings(entry, {"logs": figures.check_any_score})
    findings += _findings(entry, {"bytes": limits.check_text})
    if not entry.others:
        return findings + _findings(entry, {name: CHECKS[name] for name in NEED_NO_RUN})
    unscored = Entry(entry.folder, entry.claims, entry.others, [], None)
    return findings + _findings(unscored, {name: check for name, check in CHECKS.items() if name not in NEED_A_SCORE})


def verify(folder: Path) -> list[Finding]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the one that holds submission.json and the logs.")
    if not (submission_file(folder) or logs_in(folder)):
        raise UserError(f"{folder} holds neither submission.json nor a log. Name one entry's folder.")
    claims, findings = _read_submission(folder)
    entry = read_entry(folder, claims or {})
    if not entry.logs:
        return findings + _without_a_score(entry)
    checks = {name: check for name, check in CHECKS.items() if claims is not None or name != "submission"}
    return findings + _findings(entry, {"logs": runs.check_logs, **checks})


def _checks_with(status: str, findings: list[Finding]) -> list[str]:
    return list(dict.fromkeys(finding.check for finding in findings if finding.status == status))


def as_rows(findings: list[Finding]) -> list[dict[str, str]]:
    return [{"check": each.check, "status": each.status.lower(), "message": each.message} for each in findings]


def report(findings: list[Finding], as_json: bool) -> int:
    """Print the findings, and return the exit status."""
    faults, warned = _checks_with(FAULT, findings), _checks_with(WARNING, findings)
    rows = as_rows(findings)
    if as_json:
        print_json({"passed": not faults, "faults": faults, "warnings": warned, "findings": rows})
    else:
        print(format_table(["check", "status", "finding"], ([*row.values()] for row in rows)))
        print(f"\nFault: {', '.join(faults)}" if faults else "\nPasses, with warnings" if warned else "\nPasses")
    return 1 if faults else 0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=user_path, metavar="FOLDER", help="holds submission.json, the logs, train_gpt.py and README.md"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    return report(verify(args.folder), args.json)
