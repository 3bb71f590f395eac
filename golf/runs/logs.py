"""The one reader of training logs: those of train_gpt.py, and the forms that other entries to the challenge print."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from golf.errors import UserError
from golf.files import read_text

RESULT_VERSION = 1
NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)"
SECONDS_PER = {"ms": 0.001, "s": 1, "m": 60}
SEPARATOR = re.compile(r"^={100}$", re.MULTILINE)
SOURCE = re.compile(r"^(?:import \w|from [\w.]+ import |def \w+\(|class \w+[(:])", re.MULTILINE)
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
STEP = re.compile(r"^ *(?:step: *)?(\d+)/\d+ +((?:train|val)_loss:.*)", re.MULTILINE)
SCORE = re.compile(rf"^ *(?!step:)([a-z][^\n:]*?) +val_loss: *({NUMBER}) +val_bpb: *({NUMBER})(.*)", re.M | re.I)
TOTAL_SIZE = re.compile(r"^ *Total submission size[^:\n]*: *(\d[\d,]*) +bytes", re.MULTILINE | re.IGNORECASE)
TRAINING_STARTS = re.compile(r"^ *(?:warmup_step|step:|\d+/\d+ )", re.MULTILINE)
UNQUANTISED = re.compile(r"pre.?quant|post.?ema|float", re.IGNORECASE)

# These name a run, place it or say how often it reports. Two runs that differ only here are one experiment.
BOOKKEEPING = re.compile(
    r"seed|run_id|logfile|resume|(local_)?rank|is_main_process|pattern|\w+_(path|dir|files)"
    r"|train_log_every|val_loss_every|checkpoint_every_seconds|exit_after_seconds|dist_timeout_seconds"
)


@dataclass(frozen=True)
class RunLog:
    """What one log says. None means that it does not say."""

    path: Path
    config: dict[str, Any]
    launches: list[
        dict[str, Any]
    ]  # The machine and code of each start. Empty in other scripts' logs, like the next two.
    data: dict[str, Any]
    result: dict[str, Any]
    curve: list[dict[str, Any]]  # The step lines, in the form of metrics.jsonl's events.
    probes: dict[str, str]  # How the script's tests of its own model ended, as in {"causality": "ok"}.
    val_loss: float | None
    val_bpb: float | None
    val_tokens: int | None
    steps: int | None
    train_seconds: float | None
    calibration_seconds: float | None  # Reading of training data that train_seconds leaves out.
    eval_seconds: float | None
    bytes_total: int | None
    bytes_code: int | None  # What bytes_total counts for the script.
    bytes_source: int | None  # The script's own size, where the log gives that as well.
    device: str | None
    processes: int | None

    @property
    def environment(self) -> dict[str, Any]:
        return self.launches[-1] if self.launches else {}

    @property
    def seed(self) -> int | None:
        in_name = re.search(r"seed_?(\d+)", self.path.name)
        logged = str(self.config.get("seed"))
        return int(logged) if re.fullmatch(r"-?\d+", logged) else int(in_name[1]) if in_name else None

    @property
    def label(self) -> str:
        return self.path.name if self.seed is None else f"seed {self.seed}"

    @property
    def folder(self) -> Path:
        """Where train_gpt.py keeps the run's other files."""
        return self.path.with_suffix("")

    @property
    def finished(self) -> bool:
        scored = all(score is not None and 0 < score < math.inf for score in (self.val_loss, self.val_bpb))
        return scored and bool(self.result or not self.environment)

    @property
    def implied_bytes(self) -> float | None:
        """The size of the validation text that the score was divided by."""
        if not (self.finished and self.val_tokens and self.val_loss and self.val_bpb):
            return None
        return self.val_tokens * self.val_loss / math.log(2) / self.val_bpb

    @property
    def hardware(self) -> str | None:
        return self.device and describe_hardware(self.device, self.processes)

    @property
    def settings(self) -> dict[str, Any]:
        """All that could move the score but the seed: the knobs, the code, the data and, on a clock, the hardware."""
        knobs = {name.upper(): value for name, value in self.config.items() if not BOOKKEEPING.fullmatch(name)}
        tokenizer = re.split(r"[/\\]", str(self.config.get("tokenizer_path")))[-1]
        data = self.data.get("fingerprint") or f"{tokenizer}, {self.val_tokens} tokens"
        code = str(self.environment.get("code_sha256", ""))[:12] or f"{self.bytes_code} bytes"
        on_clock = self.config.get("max_wallclock_seconds") != 0
        return {**knobs, "code": code, "data": data, "hardware": self.hardware if on_clock else None}


def describe_hardware(device: str, processes: int | None) -> str:
    return f"{device} ({processes} process{'es' * (processes != 1)})" if processes else device


def differing_settings(logs: Sequence[RunLog]) -> list[str]:
    tables = [log.settings for log in logs]
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if any(table.get(name) != tables[0].get(name) for table in tables)]


def repeated_seeds(logs: Sequence[RunLog]) -> list[int]:
    seeds = [log.seed for log in logs if log.seed is not None]
    return sorted({seed for seed in seeds if seeds.count(seed) > 1})


def _tidied(text: str) -> str:
    """Undoes what terminals, editors and pasting do."""
    text = COLOUR.sub("", text).replace("\xa0", " ").replace("\t", " ")
    return "\n".join(line.rstrip() for line in text.split("\n"))


def _without_source(text: str) -> str:
    """Scripts log their own source, closed by a rule. Its comments and strings can look like results."""
    *closed, last = SEPARATOR.split(text)
    return "".join([*(part for part in closed if not SOURCE.search(part)), last])


def _json_lines(text: str, key: str) -> list[dict[str, Any]]:
    """The whole `key:{...}` lines. A kill can cut one short."""
    found = []
    for line in re.findall(rf"^ *{key}:(\{{.*)", text, re.MULTILINE):
        with suppress(ValueError):
            found.append(json.loads(line))
    return found


def _typed(word: str) -> object:
    if word in ("True", "False"):
        return word == "True"
    if re.fullmatch(r"-?\d+", word):
        return int(word)
    return float(word) if re.fullmatch(NUMBER, word) and math.isfinite(float(word)) else word


def _printed_config(text: str) -> dict[str, Any]:
    """Other scripts print an indented block of settings, or lines of `name:value` pairs, before they train."""
    head = TRAINING_STARTS.split(text, maxsplit=1)[0]
    if block := re.search(r"^ *Hyperparameters:\n+((?: +\w+:.*\n+)+)", head, re.MULTILINE):
        pairs = re.findall(r"(\w+): *(.*)", block[1])
    else:
        lines = "\n".join(re.findall(r"^ *\w+:\S.*|^ *seed: *\d+$", head, re.MULTILINE)).replace("seed: ", "seed:")
        pairs = re.findall(r"(?<!\S)([a-z]\w*)[:=](\[.*?\]|\S+)", lines)
    return {name: _typed(value) for name, value in pairs}


def _last(pattern: str, text: str) -> str | None:
    found = re.findall(pattern, text, re.MULTILINE | re.IGNORECASE)
    return found[-1] if found else None


def _last_count(pattern: str, text: str) -> int | None:
    found = _last(pattern + r" *(\d[\d,]*)", text)
    return None if found is None else int(found.replace(",", ""))


def _durations(label: str, text: str) -> list[float]:
    found = re.findall(rf"{label} *(\d+\.?\d*) ?(ms|s|m)\b", text, re.MULTILINE | re.IGNORECASE)
    return [round(float(amount) * SECONDS_PER[unit.lower()], 6) for amount, unit in found]


def _curve(text: str) -> list[dict[str, Any]]:
    events = []
    for step, rest in STEP.findall(text):
        figures = {name: float(value) for name, value in re.findall(rf"(\w+_loss|val_bpb): *({NUMBER})", rest)}
        clock = {"train_seconds": seconds[0]} if (seconds := _durations("train_time:", rest)) else {}
        events.append({"event": "val" if rest.startswith("val") else "step", "step": int(step), **clock, **figures})
    return events


def _probes(text: str) -> dict[str, str]:
    line = _last(r"^ *probes: (.*)", text) or ""
    return dict(re.findall(r"(\w+):(\w+)", line))


def _train_seconds(text: str, result: dict[str, Any]) -> float | None:
    # Step lines can be rounded to tenths of a minute, so the line that ends training comes first.
    logged = _durations(r"^ *stopping_early:.*train_time:", text) or _durations(r"\btrain_time:", text)
    counted = result.get("train_seconds")
    return max([*logged[-1:], *([counted] if isinstance(counted, int | float) else [])], default=None)


def _final_score(text: str) -> tuple[float | None, float | None, float | None]:
    """Loss, bits per byte and seconds of the last evaluation of the exported model."""
    after_export = TOTAL_SIZE.split(text)[-1]
    scores = [score for score in SCORE.findall(after_export) if not UNQUANTISED.search(score[0])]
    if not scores:
        return None, None, None
    timed = [seconds for score in scores for seconds in _durations("eval_time:", score[3])]
    seconds = max([*timed[-1:], *_durations("total_eval_time:", after_export)[-1:]], default=None)
    return float(scores[-1][1]), float(scores[-1][2]), seconds


def _own_lines(text: str, path: Path) -> list[dict[str, Any]]:
    """The settings, data and result that train_gpt.py logs as JSON."""
    config, data, result = ([{}, *_json_lines(text, key)][-1] for key in ("config", "data", "result"))
    if result.get("format_version", RESULT_VERSION) != RESULT_VERSION:
        raise UserError(f"{path}: its result has format {result['format_version']}. Update golf to read it.")
    if result and not (config and isinstance(data.get("val_tokens"), int)):
        raise UserError(f"{path}: its config: or data: line is missing or damaged. Get the log as it was written.")
    return [config, data, result]


def parse_log(text: str, path: Path) -> RunLog:
    text = _tidied(text)
    # Read before the source is dropped, which would take with it all before a resume with an edited script.
    launches = [launch for launch in _json_lines(text, "environment") if "code_sha256" in launch]
    text, environment = _without_source(text), launches[-1] if launches else {}
    config, data, result = _own_lines(text if launches else "", path)  # Others may use these labels differently.
    curve = _curve(text)
    val_loss, val_bpb, eval_seconds = _final_score(text)
    totals = TOTAL_SIZE.findall(text)  # The starter logs the float model's size first.
    calibration = [0.0] if result else _durations(r"collected \d+ Hessians in", text)
    return RunLog(
        path=path,
        config=config or _printed_config(text),
        launches=launches,
        data=data,
        result=result,
        curve=curve,
        probes=_probes(text),
        val_loss=val_loss,
        val_bpb=val_bpb,
        val_tokens=data.get("val_tokens") or _last_count(r"^ *(?:val_tokens|val_loader:.*\btokens):", text),
        steps=result.get("steps", curve[-1]["step"] if curve else None),
        train_seconds=_train_seconds(text, result),
        calibration_seconds=calibration[-1] if calibration else None,
        eval_seconds=eval_seconds,
        bytes_total=int(totals[-1].replace(",", "")) if totals else None,
        bytes_code=_last_count(r"^ *Code size(?: \((?!uncompressed)[^)]*\))?:", text),
        bytes_source=_last_count(r"^ *Code size \(uncompressed\):", text),
        device=environment.get("device") or _last(r"^\| +\d+ +(NVIDIA \w+(?: \w+)*)", text),
        processes=environment.get("processes") or _last_count(r"\bworld_size:", text),
    )


def read_log(path: Path) -> RunLog:
    return parse_log(read_text(path, errors="replace"), path)


def _is_training_log(log: RunLog) -> bool:
    return bool(log.environment or log.curve or log.val_bpb is not None)


def logs_in(folder: Path) -> list[RunLog]:
    """The training logs among a folder's files, and among those of its `logs` folder if it has none itself."""
    for place in (folder, folder / "logs"):
        files = [path for path in sorted(place.glob("*")) if path.suffix.lower() in (".log", ".txt", ".out")]
        if logs := [log for log in (read_log(path) for path in files if path.is_file()) if _is_training_log(log)]:
            return logs
    return []


def _logs_at(path: Path) -> list[RunLog]:
    if path.name in ("result.json", "metrics.jsonl"):
        path = path.parent
    if path.name in ("", ".."):
        path = path.resolve()
    beside = path.with_name(path.name + ".txt") if path.name else path
    if not path.is_file() and beside.is_file():
        path = beside
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a run (OUT_DIR/RUN_ID), a log, or a folder of logs.")
    logs = logs_in(path) if path.is_dir() else list(filter(_is_training_log, [read_log(path)]))
    if not logs:
        raise UserError(f"{path} holds no training log. Name a run (OUT_DIR/RUN_ID), a log, or a folder of logs.")
    return logs


def find_logs(paths: Iterable[Path]) -> list[RunLog]:
    """The logs of these runs, log files and folders of logs. `logs/a*` names each run twice, and gets it once."""
    return list({log.path.resolve(): log for path in paths for log in _logs_at(path)}.values())
