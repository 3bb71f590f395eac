"""The one reader of training logs. A file holds runs, and a run holds labelled scores."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from golf.errors import UserError
from golf.files import read_text
from golf.runs import printed
from golf.runs.lines import Line, read_lines
from golf.runs.run import RunLog
from golf.runs.scores import read_export, read_scores

RESULT_VERSION = 1
# In our own logs, no other line is a score or a size, whatever figures it quotes.
OWN_OUTCOME = re.compile(r" *(final_\w+ val_loss:|Code size:|Total submission size)")


def _printed_run(lines: Sequence[Line], outcome: Sequence[Line], path: Path) -> RunLog:
    """What anyone's lines tell. Scores and sizes are taken from `outcome`."""
    others = [line for line in lines if line.step is None]
    config = printed.settings(lines)
    outcome = [line for line in outcome if line.step is None]
    outcome = [line for line in outcome if not printed.is_of_another_seed(line, config.get("seed"))]
    export = read_export(outcome)
    scores = read_scores(outcome, export.totals)
    curve = printed.curve(printed.training(lines))
    log = RunLog(
        path=path,
        config=config,
        launches=[],
        data={},
        result={},
        curve=curve,
        probes=printed.probes(others),
        val_loss=None,
        val_bpb=None,
        val_tokens=printed.val_tokens(others),
        steps=curve[-1]["step"] if curve else None,
        train_seconds=printed.train_seconds(lines, curve),
        calibration_seconds=printed.calibration_seconds(others),
        eval_seconds=None,
        bytes_total=export.totals[-1].bytes if export.totals else None,
        bytes_code=export.code,
        bytes_source=export.source,
        device=printed.device(others),
        processes=printed.last_count(others, "world_size", "ws"),
        scores=tuple(scores),
        sizes={size.label: size.bytes for size in export.totals},
        train_shards=printed.last_count(others, "train_shards"),
    )
    exported = [score for score in scores if score.exported]
    return log.at(exported[-1]) if exported else log


def _json_line(lines: Sequence[Line], key: str) -> dict[str, Any]:
    """The last whole `key:{...}` line. A kill can cut one short."""
    for line in reversed(lines):
        if line.text.lstrip().startswith(key + ":{"):
            with suppress(ValueError):
                return json.loads(line.text.partition(":")[2])
    return {}


def _own_launches(lines: Sequence[Line]) -> list[Sequence[Line]]:
    """Each start of train_gpt.py logs its machine. Other scripts may use the same labels differently."""
    starts = [at for at, line in enumerate(lines) if "code_sha256" in _json_line([line], "environment")]
    return [lines[start:end] for start, end in zip([0, *starts[1:]], [*starts[1:], len(lines)])] if starts else []


def _own_runs(launches: Sequence[Sequence[Line]]) -> Iterator[list[Sequence[Line]]]:
    """A log is one run, however often it was resumed or evaluated, unless somebody has joined two."""
    run: list[Sequence[Line]] = []
    for launch in launches:
        seeds = {str(_json_line(part, "config").get("seed")) for part in (*run, launch)} - {"None"}
        trains_again = any(_json_line(part, "result") for part in run) and _trains(launch)
        if len(seeds) > 1 or trains_again:
            yield run
            run = []
        run.append(launch)
    yield run


def _trains(launch: Sequence[Line]) -> bool:
    return any(
        line.text.startswith("trained:") or (line.step is not None and "train_loss" in line.text) for line in launch
    )


def _builds(launch: Sequence[Line]) -> bool:
    """Whether it had a part in the model, as one that only scored it has not. TRAIN_LOG_EVERY=0 hides steps."""
    return not any(line.text.startswith("evaluation_attempt:") for line in launch) or any(
        line.text.startswith(("trained:", "export_pass:")) for line in launch
    )


def _checked_result(lines: Sequence[Line], path: Path) -> dict[str, Any]:
    result = _json_line(lines, "result")
    if result.get("format_version", RESULT_VERSION) != RESULT_VERSION:
        raise UserError(f"{path}: its result has format {result['format_version']}. Update golf to read it.")
    if result and not (_json_line(lines, "config") and isinstance(_json_line(lines, "data").get("val_tokens"), int)):
        raise UserError(f"{path}: its config: or data: line is missing or damaged. Get the log as it was written.")
    return result


def _own_run(launches: Sequence[Sequence[Line]], path: Path) -> RunLog:
    """The last evaluation that finished is the run's. A later one that did not only adds to the count of attempts."""
    attempts = printed.last_count([line for launch in launches for line in launch], "evaluation_attempt")
    finished = [at for at, launch in enumerate(launches, 1) if _json_line(launch, "result")]
    launches = launches[: max(finished, default=len(launches))]
    lines = [line for launch in launches for line in launch]
    log = _printed_run(lines, [line for line in launches[-1] if OWN_OUTCOME.match(line.text)], path)
    result, data = _checked_result(lines, path), _json_line(lines, "data")
    training = [launches[-1], *filter(_trains, launches)][-1]
    trained_on = _json_line(training, "environment")
    clocks = [
        seconds for seconds in (log.train_seconds, result.get("train_seconds")) if isinstance(seconds, int | float)
    ]
    return replace(
        log,
        config=_json_line(lines, "config") or log.config,
        launches=[_json_line(launch, "environment") for launch in (*filter(_builds, launches[:-1]), launches[-1])],
        data=data,
        result=result,
        val_tokens=data.get("val_tokens") or log.val_tokens,
        steps=result.get("steps", log.steps),
        train_seconds=max(clocks, default=None),
        calibration_seconds=0.0 if result else None,
        device=trained_on.get("device"),
        processes=trained_on.get("processes"),
        trained_on=trained_on,
        trained_with=_json_line(training, "config"),
        train_shards=data.get("train_shards"),
        attempts=attempts or 1,
        shows_training=any(line.text.startswith("trained:") for line in lines),
    )


def parse_runs(text: str, path: Path) -> list[RunLog]:
    lines = read_lines(text)
    if launches := _own_launches(lines):
        runs = [_own_run(run, path) for run in _own_runs(launches)]
    else:
        runs = [_printed_run(run, run, path) for run in printed.split_runs(lines)]
    runs = [run for run in runs if is_training_log(run)] or runs[:1]
    return [replace(run, part=part) for part, run in enumerate(runs, 1)] if len(runs) > 1 else runs


def is_training_log(log: RunLog) -> bool:
    return bool(log.environment or log.curve or log.scores)


def read_runs(path: Path) -> list[RunLog]:
    """Empty if the file is no training log."""
    return list(filter(is_training_log, parse_runs(read_text(path, errors="replace"), path)))
