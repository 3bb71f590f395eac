"""Which runs make the entry, and whether they are seeds of one experiment."""

import statistics

from golf.console import FAULT, OK, UNCHECKED, WARNING
from golf.runs import rules
from golf.runs.entry import Entry, log_files
from golf.runs.reader import read_runs
from golf.runs.run import RunLog, conflicting_settings, differing_settings, repeated_seeds
from golf.submit.checks.outcomes import Outcomes, names, unstated


def _left_out(log: RunLog) -> str:
    if not log.finished:
        return f"{log.name} has no final score and is left out"
    over = f", {log.bytes_total:,} bytes" if (log.bytes_total or 0) > rules.ARTIFACT_BYTES else ""
    return f"{log.name} ({log.val_bpb:.5f}{over}) is not among the runs that are claimed and is left out"


def _contradictions(log: RunLog) -> list[str]:
    """Our own logs give these twice: in words, and in the result."""
    printed = {"val_bpb": (log.val_bpb, 1e-7), "bytes_total": (log.bytes_total, 0)}
    return [key for key, (value, slack) in printed.items() if not _is_near(log.result.get(key), value, slack)]


def _is_near(stated: object, printed: float | None, slack: float) -> bool:
    return isinstance(stated, int | float) and printed is not None and abs(stated - printed) <= slack


def check_logs(entry: Entry) -> Outcomes:
    read = {log.path for log in (*entry.logs, *entry.others)}
    for path in log_files(entry.folder):
        if path.suffix == ".log" and path not in read and not read_runs(path):
            yield WARNING, f"{path.name} is not a training log and is left out"
    for log in entry.others:
        yield WARNING, _left_out(log)
    for log in entry.logs:
        if log.result and (edited := _contradictions(log)):
            yield FAULT, f"{log.name} gives two values for {' and '.join(edited)}"
        if log.attempts > 1:
            yield WARNING, f"{log.name} has {log.attempts} attempts at the evaluation; the last that finished counts"


def check_seeds(entry: Entry) -> Outcomes:
    scores, repeated = entry.scores, repeated_seeds(entry.logs)
    summary = f"mean {statistics.mean(scores):.5f}"
    summary += f", deviation {statistics.stdev(scores):.5f}" if len(scores) > 1 else ""
    if repeated:
        yield WARNING, f"{len(scores)} runs, {summary}, but seed {', '.join(map(str, repeated))} is used more than once"
    elif len(scores) < rules.SEEDS:
        yield WARNING, f"only {len(scores)} of the {rules.SEEDS} seeds that a record needs, {summary}"
    else:
        yield OK, f"{len(scores)} seeds, {summary}"
    described = [log for log in entry.logs if log.curve or log.launches or log.val_tokens] or entry.logs
    if bare := [log.label for log in entry.logs if log not in described]:
        yield WARNING, f"the logs give a score for {', '.join(bare)}, but nothing of the training"
    if mixed := conflicting_settings(entry.logs):
        yield FAULT, f"the seeds differ in {', '.join(mixed)}, so their mean is the score of no one setting"
    elif mixed := differing_settings(described):
        yield WARNING, f"the seeds' logs differ in {', '.join(mixed)}"
    yield from unstated(entry, "seed", "the seed")


def check_causality(entry: Entry) -> Outcomes:
    """The script probes its own model before it runs. One that fails never scores, so no log can show a fault."""
    if unprobed := [log for log in entry.logs if log.probes.get("causality") != "ok"]:
        yield UNCHECKED, f"not checked: there is no `causality:ok` from the script's probes in {names(entry, unprobed)}"
        return
    outcomes = dict.fromkeys(f"{probe}:{outcome}" for log in entry.logs for probe, outcome in log.probes.items())
    yield OK, f"each run's probe found no logit that depends on a later token ({' '.join(outcomes)})"
