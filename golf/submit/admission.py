"""Whether runs can be recorded together, on which track, and what a reader should be told of them."""

import hashlib
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from golf.errors import UserError
from golf.runs import rules
from golf.runs.logs import stored_result
from golf.runs.run import RunLog, describe_hardware, differing_settings, repeated_seeds
from golf.script.source import is_packed, source_beside


def _resuming(log: RunLog) -> str:
    variables = ["RESUME=1", f"RUN_ID={shlex.quote(log.folder.name)}", f"OUT_DIR={shlex.quote(str(log.folder.parent))}"]
    return f"`{' '.join(variables)}`"


def _check_run(log: RunLog) -> None:
    if not log.environment:
        raise UserError(f"{log.path} was not written by this project's train_gpt.py. Name its runs: OUT_DIR/RUN_ID.")
    if log.part:
        raise UserError(f"{log.path} holds several runs. Name each run's own log, as train_gpt.py wrote it.")
    if not log.finished:
        raise UserError(f"{log.path} has no final score. Add {_resuming(log)} to its command, or leave it out.")
    if len({launch["code_sha256"] for launch in log.launches}) > 1:
        raise UserError(f"{log.path} was resumed with an edited script, so no one file gives its score. Run it again.")
    if log.config.get("start_from"):
        raise UserError(f"{log.path} began with START_FROM, so it does not show the training. Name the run that does.")
    if not log.shows_training:
        raise UserError(f"{log.path} has lost its training. Put the run's first log back as {log.folder / 'log.txt'}.")


def _check_overlaps(log: RunLog) -> None:
    """Older results lack the key."""
    results = [log.result, stored_result(log.folder)]  # The referee reports a result.json that cannot be read.
    if overlaps := next(filter(None, (result.get("overlaps") for result in results)), None):
        found = " ".join(map(str, overlaps)).rstrip(".")
        raise UserError(
            f"{log.path} has no true score: {found}. Mend the data with `golf data audit`, and run it again."
        )


def _check_limits(log: RunLog, any_time: bool) -> None:
    """The run's own limits, which may be tighter than the challenge's. `verify` then applies the challenge's."""
    fixes = {
        "size": "Run it again",
        "eval_time": f"Score it again with {_resuming(log)} and a quicker evaluation, or file it with --non-record",
    }
    for limit, held in log.result["verdict"].items():
        if not held and (limit == "size" or not any_time):
            fix = fixes.get(limit, "Run it again, or file it with --non-record")
            raise UserError(f"{log.path} broke its {limit} limit. {fix}.")


def _check_one_experiment(logs: Sequence[RunLog]) -> None:
    first = logs[0]
    for other in logs[1:]:
        names = differing_settings([first, other])
        values = [f"{name} ({first.settings.get(name)} and {other.settings.get(name)})" for name in names]
        if first.hardware != other.hardware and not values and not first.emulated_gpus:
            values = [f"hardware ({first.hardware} and {other.hardware})"]
        if values:
            raise UserError(f"{first.path} and {other.path} differ in {', '.join(values)}. Name one setting's runs.")
    if repeated := repeated_seeds(logs):
        twins = " and ".join(str(log.path) for log in logs if log.seed == repeated[0])
        raise UserError(f"seed {repeated[0]} is repeated, in {twins}. Name one run for each seed.")


def _was_rescued(log: RunLog, logs: Sequence[RunLog]) -> bool:
    """A run that moved to a rescue folder leaves the start of its log behind, not always with a link."""
    twins = [other for other in logs if other.path.name == log.path.name and other.seed == log.seed]
    return not log.finished and any(other.finished for other in twins)


def admits(log: RunLog, any_time: bool) -> bool:
    with suppress(UserError):
        return bool(admitted([log], any_time))
    return False


def admitted(logs: Sequence[RunLog], any_time: bool) -> list[RunLog]:
    """The runs in order of seed, if they make one entry."""
    runs = sorted((log for log in logs if not _was_rescued(log, logs)), key=lambda log: log.seed or 0)
    for log in runs:
        _check_run(log)
        _check_overlaps(log)
        _check_limits(log, any_time)
    _check_one_experiment(runs)
    return runs


def non_record_reasons(logs: Sequence[RunLog]) -> Iterator[str]:
    log, machines = logs[0], {(start["processes"], start["device"]) for log in logs for start in log.launches}
    if log.emulated_gpus:
        yield f"its clock was emulated (EMULATE_GPUS={log.emulated_gpus}), so its training time is no measurement"
    for count, device in sorted(machines):
        if count != rules.GPUS or rules.GPU_NAME not in device:
            yield f"it ran on {describe_hardware(device, count)}, not {rules.GPUS} x {rules.GPU_NAME}"
    if log.val_max_tokens:
        yield f"only the start of the validation text was scored (VAL_MAX_TOKENS={log.val_max_tokens})"
    if not rules.same_text(log.data["val_bytes"]):
        yield f"it was scored on {log.data['val_bytes']:,} bytes of text, not the challenge's {rules.VAL_BYTES:,}"


def warnings_of(log: RunLog) -> list[str]:
    """Runs from before results kept their warnings only tell how often they were started again."""
    if "warnings" in log.result:
        return [str(warning) for warning in log.result["warnings"]]
    resumes = log.result["resumes"]
    return [f"the run was resumed {resumes} time(s), so it may not have trained in one go."] if resumes else []


def _copies(logs: Sequence[RunLog]) -> list[Path]:
    """Never the working copy by name alone: it has probably been edited since."""
    return [log.folder / "train_gpt.py" for log in logs] + [logs[0].path.with_name("train_gpt.py")]


def script_that_ran(logs: Sequence[RunLog]) -> Path:
    for path in _copies(logs):
        if path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest() == logs[0].environment["code_sha256"]:
            return path
    raise UserError(f"{_copies(logs)[0]} is missing or is not the file that ran. Copy the run's folder with its log.")


def source_that_ran(logs: Sequence[RunLog], script: Path) -> Path | None:
    """The readable form of a packed script, unless it is another program."""
    sources = [source for source in map(source_beside, _copies(logs)) if source.is_file()]
    if not (sources and is_packed(script.read_bytes())):
        return None
    from golf.script.match import packs_to  # It needs python-minifier, which a readable script does without.

    return next((source for source in sources if packs_to(source, script) is not False), None)
