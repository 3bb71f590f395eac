"""Check an entry's folder against the challenge's rules, without running its code.

Each check ends as ok, a warning, a fault, or unchecked when the folder does not say.
The exit status is 1 if there is a fault.
"""

import argparse
import ast
import hashlib
import json
import math
import re
import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from golf.console import FAULT, OK, UNCHECKED, WARNING, Finding, add_json_flag, format_table, print_json
from golf.errors import UserError
from golf.files import read_text
from golf.runs import rules
from golf.runs.logs import RunLog, differing_settings, logs_in, repeated_seeds

# The stock loop tests the clock after a step, and reviewers let that step pass. They did not let 1.2 s pass.
OVERRUN_SECONDS = 0.5
Outcomes = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Entry:
    folder: Path
    claims: dict[str, Any]  # submission.json
    logs: list[RunLog]  # The finished ones.

    @property
    def non_record(self) -> bool:
        track = self.claims.get("track") or self.folder.resolve().parent.name
        return bool(re.search("non.?record", str(track), re.IGNORECASE))

    @property
    def scores(self) -> list[float]:
        return [log.val_bpb for log in self.logs if log.val_bpb]

    def worst(self, figure: str) -> tuple[Any, RunLog] | None:
        stated = [(getattr(log, figure), log) for log in self.logs if getattr(log, figure) is not None]
        return max(stated, key=lambda pair: pair[0], default=None)

    def names(self, logs: list[RunLog]) -> str:
        return "the logs" if len(logs) == len(self.logs) else ", ".join(log.path.name for log in logs)

    def unstated(self, figure: str, words: str) -> Outcomes:
        if silent := [log for log in self.logs if getattr(log, figure) is None]:
            yield UNCHECKED, f"{words} is not in {self.names(silent)}"


def check_size(entry: Entry) -> Outcomes:
    if worst := entry.worst("bytes_total"):
        size, log = worst
        if size > rules.ARTIFACT_BYTES:
            yield FAULT, f"{log.label} takes {size:,} bytes, {size - rules.ARTIFACT_BYTES:,} over the limit"
        else:
            yield OK, f"at most {size:,} of {rules.ARTIFACT_BYTES:,} bytes"
    if (worst := entry.worst("bytes_source")) and worst[0] > (counted := worst[1].bytes_code or worst[0]):
        yield WARNING, f"the total counts {counted:,} bytes of code for a script of {worst[0]:,}"
    yield from entry.unstated("bytes_total", "the artifact's size")


def _script_against_logs(entry: Entry, source: bytes) -> Outcomes:
    # A checkout on Windows may have changed the line ends.
    forms = [source, source.replace(b"\r\n", b"\n")]
    hashes = {str(launch["code_sha256"]) for log in entry.logs for launch in log.launches}
    sizes = {log.bytes_code for log in entry.logs if log.bytes_code}
    model = max(
        (log.bytes_total - log.bytes_code for log in entry.logs if log.bytes_total and log.bytes_code), default=0
    )
    if hashes and not hashes <= {hashlib.sha256(form).hexdigest() for form in forms}:
        yield FAULT, "train_gpt.py is not the file that ran, or not the only one: the logs give another SHA-256"
    elif not sizes:
        yield UNCHECKED, "no log gives the size of the code"
    elif sizes <= set(map(len, forms)):
        yield OK, f"train_gpt.py has the {'SHA-256 and the ' if hashes else ''}size that the logs give"
    else:
        total = model + len(forms[1])
        status = FAULT if total > rules.ARTIFACT_BYTES and max(sizes) < len(forms[1]) else WARNING
        yield status, f"train_gpt.py has {len(forms[1]):,} bytes, not the logs' {max(sizes):,}: that makes {total:,}"


def check_script(entry: Entry) -> Outcomes:
    script = entry.folder / "train_gpt.py"
    if not script.is_file():
        yield UNCHECKED, "there is no train_gpt.py, so its size could not be checked"
        return
    yield from _script_against_logs(entry, script.read_bytes())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(script.read_bytes(), feature_version=(3, 10))
    except (SyntaxError, ValueError) as error:
        yield WARNING, f"train_gpt.py does not parse as Python 3.10, which import checks use: {error}"
    if others := [path.name for path in sorted(entry.folder.glob("*.py")) if path != script]:
        yield WARNING, f"code outside train_gpt.py is not counted: {', '.join(others)}"


def _against_clock(entry: Entry, figure: str, limit: int, grace: float) -> Outcomes:
    if worst := entry.worst(figure):
        seconds, log = worst
        if seconds <= limit:
            yield OK, f"at most {seconds:.1f} of {limit} s"
        else:
            status = WARNING if entry.non_record or seconds <= limit + grace else FAULT
            yield status, f"{log.label} takes {seconds:.3f} s, {seconds - limit:.3f} over the limit of {limit}"


def check_training_time(entry: Entry) -> Outcomes:
    yield from _against_clock(entry, "train_seconds", rules.TRAIN_SECONDS, OVERRUN_SECONDS)
    spent = [(log.train_seconds, log.calibration_seconds) for log in entry.logs]
    loop, calibration = max(((a, b) for a, b in spent if a and b), key=sum, default=(0, 0))
    if loop + calibration > rules.TRAIN_SECONDS:
        yield WARNING, f"{loop:.1f} s of training and then {calibration:.1f} s of calibration pass the limit together"
    yield from entry.unstated("train_seconds", "the training time")
    yield from entry.unstated("calibration_seconds", "the time of any calibration on training data")


def check_evaluation_time(entry: Entry) -> Outcomes:
    yield from _against_clock(entry, "eval_seconds", rules.EVAL_SECONDS, 0)
    yield from entry.unstated("eval_seconds", "the evaluation time")


def check_hardware(entry: Entry) -> Outcomes:
    status = WARNING if entry.non_record else FAULT
    if (most := entry.worst("processes")) and most[0] > rules.GPUS:
        yield status, f"{most[1].label} ran on {most[0]} processes; records run on {rules.GPUS} x {rules.GPU_NAME}"
    elif other := [log.hardware for log in entry.logs if log.device and rules.GPU_NAME not in log.device]:
        yield status, f"ran on {other[0]}; records run on {rules.GPUS} x {rules.GPU_NAME}"
    elif named := [log.hardware for log in entry.logs if log.hardware]:
        yield OK, named[0]
    yield from entry.unstated("device", "the GPU's name")


def check_seeds(entry: Entry) -> Outcomes:
    scores = entry.scores
    if repeated := repeated_seeds(entry.logs):
        yield FAULT, f"seed {', '.join(map(str, repeated))} has more than one log"
    elif len(scores) < rules.SEEDS:
        yield WARNING, f"only {len(scores)} of the {rules.SEEDS} seeds that a record needs"
    else:
        yield OK, f"{len(scores)} seeds, mean {statistics.mean(scores):.5f}, deviation {statistics.stdev(scores):.5f}"
    if mixed := differing_settings(entry.logs):
        yield FAULT, f"the seeds differ in {', '.join(mixed)}"
    yield from entry.unstated("seed", "the seed")


def check_bytes(entry: Entry) -> Outcomes:
    """A non-record may declare another text. A record's score must imply the official one."""
    declared = _number(entry.claims.get("val_bytes")) if entry.non_record else None
    true = declared if declared and not rules.same_text(declared) else rules.VAL_BYTES
    if true != rules.VAL_BYTES:
        yield WARNING, f"scored on {true:,.0f} bytes of other text, so not comparable with the leaderboard"
    if counts := [log.implied_bytes for log in entry.logs if log.implied_bytes]:
        implied, bpb = max(counts, key=lambda count: abs(count - true)), statistics.mean(entry.scores)
        text = f"loss and score imply {implied:,.0f} bytes, {implied / true - 1:+.2%} from {true:,.0f}"
        if rules.same_text(implied, true):
            yield OK, text
        else:
            corrected = f"its {bpb:.4f} is {bpb * implied / true:.4f}"
            yield FAULT, f"{text}: either this is another text, or bytes are miscounted and {corrected}"
    yield from entry.unstated("implied_bytes", "the number of validation tokens")


def _number(value: object) -> float | None:
    try:
        number = float(str(value).replace(",", ""))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _rounds_to(claimed: object, true: float) -> bool:
    """Allows for the claim's rounding, down to three decimals, and for a mean taken of rounded scores."""
    number = _number(claimed)
    decimals = max(3, len(f"{number or 0:.8f}".rstrip("0").partition(".")[2]))
    return number is not None and abs(number - true) <= 0.5 * 10**-decimals + 5e-5


def _claimed_means(entry: Entry) -> Outcomes:
    if not {"val_bpb", "mean_val_bpb"} & entry.claims.keys():
        yield FAULT, "it has no val_bpb"
    for figure in ("val_bpb", "val_loss"):
        mean = statistics.mean(getattr(log, figure) for log in entry.logs)
        for key in (figure, f"mean_{figure}"):
            if entry.claims.get(key) is not None and not _rounds_to(entry.claims[key], mean):
                yield FAULT, f"{key} is {entry.claims[key]}, but the logs' mean is {mean:.8f}"
    if entry.claims.get("val_bpb", 0) is None:
        yield FAULT, "val_bpb is null"


def _claimed_deviation(entry: Entry) -> Outcomes:
    scores = entry.scores
    claimed = entry.claims.get("val_bpb_std", entry.claims.get("std_val_bpb"))
    if claimed is not None and len(scores) > 1:
        sample, population = statistics.stdev(scores), statistics.pstdev(scores)
        if not (_rounds_to(claimed, sample) or _rounds_to(claimed, population)):
            yield WARNING, f"the deviation is given as {claimed}, but the logs' is {sample:.8f}"


def _claimed_sizes(entry: Entry) -> Outcomes:
    for key in ("bytes_total", "bytes_code"):
        sizes = [getattr(log, key) for log in entry.logs if getattr(log, key)]
        if sizes and entry.claims.get(key) is not None and (claimed := _number(entry.claims[key])) != max(sizes):
            status = FAULT if key == "bytes_total" and not min(sizes) <= (claimed or 0) <= max(sizes) else WARNING
            yield status, f"{key} is {entry.claims[key]}, but the logs' largest is {max(sizes)}"


def _seed_claims(claims: dict[str, Any]) -> dict[str, Any]:
    """Entries list their seeds as numbers, as objects, or as an object keyed by "42" or "seed_42"."""
    found: dict[str, Any] = {}
    for listed in (claims.get("seeds"), claims.get("seed_results")):
        if isinstance(listed, list):
            listed = {str(item.get("seed") if isinstance(item, dict) else item): item for item in listed}
        for name, figures in listed.items() if isinstance(listed, dict) else ():
            if seed := re.fullmatch(r"(?:seed_?)?(-?\d+)", str(name)):
                found[seed[1]] = figures if isinstance(figures, dict) else {}
    return found


def _claimed_seeds(entry: Entry) -> Outcomes:
    logs = {str(log.seed): log for log in entry.logs}
    for seed, figures in _seed_claims(entry.claims).items():
        if seed not in logs:
            yield UNCHECKED if "None" in logs else FAULT, f"it lists seed {seed}, which has no finished log"
            continue
        log = logs[seed]
        logged = {"val_bpb": log.val_bpb, "val_loss": log.val_loss, "steps": log.steps}
        for key, true in {**logged, "artifact_bytes": log.bytes_total, "bytes_total": log.bytes_total}.items():
            if true is not None and figures.get(key) is not None and not _rounds_to(figures[key], true):
                yield FAULT, f"seed {seed} has {key} {figures[key]}, but its log says {true}"


def check_submission(entry: Entry) -> Outcomes:
    parts = (_claimed_means, _claimed_deviation, _claimed_sizes, _claimed_seeds)
    yield from [outcome for part in parts for outcome in part(entry)] or [(OK, "its figures are those of the logs")]
    if missing := [key for key in ("author", "github_id", "name", "date") if not entry.claims.get(key)]:
        yield WARNING, f"it has no {', '.join(missing)}"


def check_readme(entry: Entry) -> Outcomes:
    readme = entry.folder / "README.md"
    mean = statistics.mean(entry.scores)
    if not readme.is_file():
        yield UNCHECKED, "there is no README.md"
    elif any(_rounds_to(number, mean) for number in re.findall(r"\d+\.\d{3,}", read_text(readme, "replace"))):
        yield OK, "it gives the logs' mean score"
    else:
        yield WARNING, f"it does not give the logs' mean score, {mean:.5f}"


def check_causality(entry: Entry) -> Outcomes:
    """The script probes its own model before it runs. One that fails never scores, so no log can show a fault."""
    if unprobed := [log for log in entry.logs if log.probes.get("causality") != "ok"]:
        yield UNCHECKED, f"not checked: there is no `causality:ok` from the script's probes in {entry.names(unprobed)}"
        return
    outcomes = dict.fromkeys(f"{probe}:{outcome}" for log in entry.logs for probe, outcome in log.probes.items())
    yield OK, f"each run's probe found no logit that depends on a later token ({' '.join(outcomes)})"


def check_method(entry: Entry) -> Outcomes:
    yield UNCHECKED, "causality, scoring before adapting and validation leaks need a reading of the code and data"


CHECKS: dict[str, Callable[[Entry], Outcomes]] = {
    "size": check_size,
    "script": check_script,
    "train_time": check_training_time,
    "eval_time": check_evaluation_time,
    "hardware": check_hardware,
    "seeds": check_seeds,
    "bytes": check_bytes,
    "submission": check_submission,
    "readme": check_readme,
    "causality": check_causality,
    "method": check_method,
}


def _read_claims(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError("there is no submission.json")
    try:
        claims = json.loads(read_text(path))
    except ValueError as error:
        raise UserError(f"submission.json is not JSON: {error}") from None
    if not isinstance(claims, dict):
        raise UserError("submission.json must hold one object, {...}")
    return claims


def _check_logs(folder: Path, logs: list[RunLog]) -> Outcomes:
    for path in sorted(set(folder.glob("*.log")) - {log.path for log in logs}):
        yield WARNING, f"{path.name} is not a training log and is left out"
    if not any(log.finished for log in logs):
        yield FAULT, "no log ends in a score of the exported model"
    for log in logs:
        if not log.finished:
            yield WARNING, f"{log.path.name} has no final score and is left out"
        elif log.result and (edited := [key for key in ("val_bpb", "bytes_total") if not _agrees(log, key)]):
            yield FAULT, f"{log.path.name} gives two values for {' and '.join(edited)}"


def _agrees(log: RunLog, key: str) -> bool:
    return _rounds_to(log.result.get(key), getattr(log, key) or 0)


def verify(folder: Path) -> list[Finding]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name the one that holds submission.json and the logs.")
    logs = logs_in(folder)
    if not logs and not (folder / "submission.json").exists():
        raise UserError(f"{folder} holds neither submission.json nor a log. Name one entry's folder.")
    findings, checks = [Finding("logs", *outcome) for outcome in _check_logs(folder, logs)], dict(CHECKS)
    try:
        claims = _read_claims(folder / "submission.json")
    except UserError as error:
        findings.append(Finding("submission", FAULT, str(error)))
        claims = {}
        del checks["submission"]
    entry = Entry(folder, claims, [log for log in logs if log.finished])
    if entry.logs:
        findings += [Finding(name, *outcome) for name, check in checks.items() for outcome in check(entry)]
    return findings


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
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="holds submission.json, the logs and train_gpt.py")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    return report(verify(args.folder), args.json)
