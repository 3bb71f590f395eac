"""The runs that a user names: by run, by log, by a folder of logs or by an entry's folder."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from golf.errors import UserError
from golf.files import read_text
from golf.paths import user_path
from golf.runs.claims import read_claims, submission_file
from golf.runs.entry import LOG_SUFFIXES, read_entry
from golf.runs.reader import parse_runs, read_runs
from golf.runs.run import (
    BOOKKEEPING,
    RunLog,
    conflicting_settings,
    describe_hardware,
    differing_settings,
    repeated_seeds,
)

__all__ = [
    "BOOKKEEPING",
    "RunLog",
    "describe_hardware",
    "differing_settings",
    "find_logs",
    "logs_in",
    "parse_log",
    "read_log",
    "repeated_seeds",
]

INNER_LOG = "log.txt"  # In a run's folder. RUN_ID.txt is its copy.


def parse_log(text: str, path: Path) -> RunLog:
    """Of a file that holds several runs, the last that finished."""
    runs = parse_runs(text, path)
    return ([run for run in runs if run.finished] or runs)[-1]


def read_log(path: Path) -> RunLog:
    return parse_log(read_text(path, errors="replace"), path)


def _entry_runs(folder: Path) -> list[RunLog]:
    """Those that its submission.json is about come first, at the scores that it claims, and make one group."""
    if not (submission := submission_file(folder)):
        return []
    claims = {}
    with suppress(UserError):  # That is for `golf verify` to report. The logs can be read without it.
        claims = read_claims(submission)
    entry = read_entry(folder, claims)
    varying = frozenset(differing_settings(entry.logs)) - frozenset(conflicting_settings(entry.logs))
    return [replace(log, varying=varying) for log in entry.logs] + entry.others


def _runs_in(path: Path) -> list[RunLog]:
    """A run whose disk filled up leaves a link named `moved` in its folder, and goes on where that points."""
    moved = path.with_suffix("") / "moved"
    rescued = moved.resolve().with_name(path.name) if moved.is_dir() else path
    path = rescued if rescued.is_file() else path
    beside = read_runs(path) if path.is_file() else []
    inner = path.with_suffix("") / INNER_LOG
    if path.suffix != ".txt" or not inner.is_file():
        return beside
    own = [replace(run, inner=inner) for run in parse_runs(read_text(inner, errors="replace"), path) if run.launches]
    return max(beside, own, key=lambda runs: _fitness(runs, inner.parent))


def stored_result(folder: Path) -> dict[str, Any]:
    """Its result.json, unchecked; empty if that cannot be read."""
    with suppress(OSError, ValueError, TypeError, UserError):
        return dict(json.loads(read_text(folder / "result.json")))
    return {}


def _fitness(runs: list[RunLog], folder: Path) -> tuple[bool, bool, bool]:
    """Either of a run's two logs may be lost, cut or replaced. The better one has the result that the folder has."""
    result = stored_result(folder)
    is_own = any(
        run.shows_training and run.finished and run.result.get("val_bpb") == result.get("val_bpb") for run in runs
    )
    return is_own, any(run.finished for run in runs) and bool(result), bool(runs)


def _is_run(folder: Path) -> bool:
    return (folder / INNER_LOG).is_file() and any((folder / name).is_file() for name in ("run.json", "result.json"))


def _log_beside(folder: Path) -> Path:
    return folder.with_name(folder.name + ".txt")


def logs_in(folder: Path) -> list[RunLog]:
    """The runs of an entry. Of any other folder, those in its files, or in its `logs` folder if it has none itself."""
    if runs := _entry_runs(folder):
        return runs
    for place in (folder, folder / "logs"):
        files = [path for path in sorted(place.glob("*")) if path.suffix.lower() in LOG_SUFFIXES and path.is_file()]
        files += [_log_beside(inner.parent) for inner in place.glob(f"*/{INNER_LOG}") if _is_run(inner.parent)]
        if runs := [run for path in sorted(set(files)) for run in _runs_in(path)]:
            return runs
    return []


def _logs_at(path: Path) -> list[RunLog]:
    if path.name in ("result.json", "metrics.jsonl") or (path.name == INNER_LOG and _is_run(path.parent)):
        path = path.parent
    if path.name in ("", ".."):
        path = path.resolve()
    beside = _log_beside(path) if path.name else path
    if not path.is_file() and (beside.is_file() or _is_run(path)):
        path = beside
    if not (path.exists() or _is_run(path.with_suffix(""))):
        raise UserError(f"{path} does not exist. Name a run (OUT_DIR/RUN_ID), a log, or a folder of logs.")
    if path.is_dir():
        logs = logs_in(path)
    else:
        logs = [run for run in _entry_runs(path.parent) if run.path == path] or _runs_in(path)
    if not logs:
        raise UserError(f"{path} holds no training log. Name a run (OUT_DIR/RUN_ID), a log, or a folder of logs.")
    return logs


def find_logs(paths: Iterable[Path]) -> list[RunLog]:
    """The runs in these runs' logs, log files and folders. `logs/a*` names each run twice, and gets it once."""
    return list({(log.path.resolve(), log.part): log for path in paths for log in _logs_at(user_path(path))}.values())
