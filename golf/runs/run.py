"""One run, as its log tells it."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from golf.runs.scores import Score

# These name a run, place it or say how often it reports. Two runs that differ only here are one experiment.
BOOKKEEPING = re.compile(
    r"seed|run_id|logfile|resume|(local_)?rank|is_main_process|pattern|\w+_(path|dir|files)"
    r"|train_log_every|val_loss_every|checkpoint_every_seconds|exit_after_seconds|dist_timeout_seconds"
    r"|stop_after|price_per_hour"
)
# These fit a run to its machine. They change its speed, which an emulated clock with given prices does not see.
SPEED_SETTINGS = re.compile(r"ATTENTION|COMPILE(_BLOCKS)?|KERNELS|FUSED_MLP|MICRO_BATCH_TOKENS|RECOMPUTE|USE_MPS")
# Other scripts print settings among much else. These are settings in anyone's log, and all move the score.
CORE_SETTINGS = re.compile(
    r"(\w+_)?(LR|WD)|(NUM_)?LAYERS|DEPTH|MODEL_DIM|MLP_MULT|(MODEL_)?PARAMS|VOCAB_SIZE|TRAIN_(SEQ_LEN|BATCH_TOKENS)"
)


@dataclass(frozen=True)
class RunLog:
    """What a log says of one run. None means that it does not say."""

    path: Path
    config: dict[str, Any]
    launches: list[dict[str, Any]]  # Of each start that led to the score. Like the next two, only in our logs.
    data: dict[str, Any]
    result: dict[str, Any]
    curve: list[dict[str, Any]]  # The step lines, in the form of metrics.jsonl's events.
    probes: dict[str, str]  # How the script's tests of its own model ended, as in {"causality": "ok"}.
    val_loss: float | None  # This, val_bpb, eval_seconds and bytes_total are of the score that counts.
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
    scores: tuple[Score, ...] = ()  # Every evaluation after training, in order.
    score: Score | None = None  # The one that counts: the exported model's last, unless an entry claims another.
    sizes: dict[str, int] = field(default_factory=dict)  # Each total that it gives, by label.
    train_shards: int | None = None
    attempts: int = 1  # How often the final evaluation was begun.
    part: int = 0  # Its place, from 1, in a file that holds several runs.
    shows_training: bool = True  # False if ours lacks the end of its training.
    inner: Path | None = None  # The log in the run's folder, if that was read.
    varying: frozenset[str] = frozenset()  # What differs between the seeds of its entry without making two entries.
    trained_on: dict[str, Any] = field(default_factory=dict)  # The environment of the launch that ended the training,
    trained_with: dict[str, Any] = field(default_factory=dict)  # and its config. Another launch may have scored it.

    @property
    def environment(self) -> dict[str, Any]:
        return self.launches[-1] if self.launches else {}

    @property
    def seed(self) -> int | None:
        if re.fullmatch(r"-?\d+", logged := str(self.config.get("seed"))):
            return int(logged)
        found = re.search(r"seed[-_]?(\d+)", self.path.name) or re.search(r"(?:^|[-_])s(\d+)\.", self.path.name)
        found = found or re.fullmatch(r"seed[-_]?(\d+)", self.path.parent.name)
        return int(found[1]) if found and not self.part else None

    @property
    def name(self) -> str:
        return f"{self.path.name} (run {self.part})" if self.part else self.path.name

    @property
    def place(self) -> Path:
        return self.path.with_name(self.name)

    @property
    def label(self) -> str:
        return self.name if self.seed is None else f"seed {self.seed}"

    @property
    def folder(self) -> Path:
        """Where train_gpt.py keeps the run's other files."""
        return self.path.with_suffix("")

    @property
    def file(self) -> Path:
        """What was read. `path` is the log's name beside its run's folder, and the folder has it too."""
        return self.inner or self.path

    @property
    def finished(self) -> bool:
        scored = self.val_bpb is not None and 0 < self.val_bpb < math.inf and math.isfinite(self.val_loss or 0)
        return scored and bool(self.result or not self.environment)

    @property
    def nats_per_bpb(self) -> float | None:
        """It depends on the text and the tokenizer alone, so any evaluation can stand in for one that gives no loss."""
        pairs = [(event.get("val_loss"), event.get("val_bpb")) for event in self.curve]
        pairs += [*((score.loss, score.bpb) for score in self.scores), (self.val_loss, self.val_bpb)]
        whole = (loss / bpb for loss, bpb in reversed(pairs) if loss and bpb and 0 < min(loss, bpb) < math.inf)
        return next((rate for rate in whole if 0 < rate < math.inf), None)

    @property
    def implied_bytes(self) -> float | None:
        """The size of the validation text that the score was divided by."""
        if not (self.finished and self.val_tokens and self.nats_per_bpb):
            return None
        return self.val_tokens * self.nats_per_bpb / math.log(2)

    @property
    def hardware(self) -> str | None:
        return self.device and describe_hardware(self.device, self.processes)

    @property
    def emulated_gpus(self) -> int:
        """How many H100s' clock it kept; 0 if it kept its own."""
        if not self.launches or self.config.get("start_from"):
            return 0
        return self.config.get("emulate_gpus") or (self.result.get("emulated") or {}).get("gpus", 0)

    @property
    def val_max_tokens(self) -> int | None:
        """None unless that cut the validation text."""
        return self.result.get("val_max_tokens")

    @property
    def scored_on(self) -> str | None:
        """None if that is the hardware that trained it."""
        device = self.environment.get("device")
        scorer = device and describe_hardware(device, self.environment.get("processes"))
        return None if scorer == self.hardware else scorer

    @property
    def settings(self) -> dict[str, Any]:
        """All that could move the score but the seed: the knobs, the code, the data and, on its clock, the hardware."""
        knobs = {name.upper(): value for name, value in self.config.items() if not BOOKKEEPING.fullmatch(name)}
        if self.emulated_gpus and self.config.get("emulate_step_ms"):
            knobs = {name: value for name, value in knobs.items() if not SPEED_SETTINGS.fullmatch(name)}
        tokenizer = re.split(r"[/\\]", str(self.config.get("tokenizer_path")))[-1]
        data = self.data.get("fingerprint") or f"{tokenizer}, {self.val_tokens} tokens"
        code = str(self.environment.get("code_sha256", ""))[:12] or f"{self.bytes_code} bytes"
        on_clock = self.config.get("max_wallclock_seconds") != 0 and not self.emulated_gpus
        table = {**knobs, "code": code, "data": data, "hardware": self.hardware if on_clock else None}
        return table | dict.fromkeys(self.varying, "varies")

    def at(self, score: Score) -> "RunLog":
        """The same run, with this as the score that counts."""
        size = score.bytes_total or self.bytes_total
        figures: dict[str, Any] = {"val_loss": score.loss, "val_bpb": score.bpb, "eval_seconds": score.seconds}
        return replace(self, score=score, bytes_total=size, **figures)


def describe_hardware(device: str, processes: int | None) -> str:
    return f"{device} ({processes} process{'es' * (processes != 1)})" if processes else device


def differing_settings(logs: Sequence[RunLog]) -> list[str]:
    tables = [log.settings for log in logs]
    names = dict.fromkeys(name for table in tables for name in table)
    return [name for name in names if any(table.get(name) != tables[0].get(name) for table in tables)]


def conflicting_settings(logs: Sequence[RunLog]) -> list[str]:
    """The differences that surely make these runs two experiments. In our own logs, any does."""
    if all(log.launches for log in logs):
        return differing_settings(logs)
    core = filter(CORE_SETTINGS.fullmatch, differing_settings(logs))
    return [name for name in core if len({repr(log.settings.get(name)) for log in logs} - {"None"}) > 1]


def repeated_seeds(logs: Sequence[RunLog]) -> list[int]:
    seeds = [log.seed for log in logs if log.seed is not None]
    return sorted({seed for seed in seeds if seeds.count(seed) > 1})
