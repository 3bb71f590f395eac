"""A run's minutes from launch to exit, by stage, and what each figure rests on."""

from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

from golf.launch.data_shape import Data
from golf.launch.pace import PREDICTED_STEP_MS
from golf.launch.plan.machine import Machine
from golf.launch.prices import is_emulated

Json = dict[str, Any]
SETUP = ("install", "fetch", "prices")  # The next run on the machine is spared these.

# Measured. docs/performance.md and docs/export.md say where.
GRAPH_SECONDS, LOOPED_GRAPH_SECONDS = 73, 96
TRELLIS_SECONDS, TRELLIS_PARAMS = 13, 27_022_172
# Predicted. docs/estimate.md gives the first two, for 8 H100s and 44 million targets.
LORA_SECONDS, MIXER_SECONDS, PRICED_TARGETS = 300, 50, 44e6
FORWARD_SHARE = 1 / 3  # Of a training step's arithmetic.
TARGETS_OF_1024_IDS = 62e6
# Guessed.
INSTALL_SECONDS, ESTIMATOR_SECONDS, CHECK_SECONDS, INT6_SECONDS = 180, 120, 120, 15
BLOCKS_SHARE = 0.5
SHARD_SECONDS = 2


class Stage(NamedTuple):
    stage: str
    seconds: float | None
    basis: str  # "set" by the variables, "predicted", "guess" or "unknown".
    source: str


def _unknown(stage: str, why: str = "nothing is known of this machine's speed") -> Stage:
    return Stage(stage, None, "unknown", why)


@dataclass(frozen=True)
class Launch:
    script: ModuleType
    cfg: Any
    data: Data
    machine: Machine
    compiles: bool
    params: int
    shards: int  # To fetch.
    training: Json | None
    step_ms: float | None  # On this machine.
    exports: bool

    def _setup(self) -> Iterator[Stage]:
        cfg = self.cfg
        yield Stage("install", INSTALL_SECONDS, "guess", "on a machine that lacks the libraries")
        if self.shards:
            yield Stage("fetch", SHARD_SECONDS * self.shards, "guess", f"{self.shards} shards of 200 MB at 100 MB/s")
        if is_emulated(cfg) and not cfg.emulate_step_ms and not (self.machine.card == "H100" and self.compiles):
            yield Stage("prices", ESTIMATOR_SECONDS, "guess", "tests/h100/estimate, once it is installed")

    def _compiling(self) -> Iterator[Stage]:
        phases = self.script.schedule_phases(self.cfg)
        each = GRAPH_SECONDS if self.cfg.recipe == "window" else LOOPED_GRAPH_SECONDS
        if self.compiles:
            source = f"{len(phases)} graph(s), at the {each} s measured for one on an H200"
            yield Stage("compile", each * len(phases), "predicted", source)
        elif getattr(self.cfg, "compile_blocks", False):
            yield Stage("compile", BLOCKS_SHARE * each, "guess", "the blocks alone, at half of one graph")

    def _training(self, training: Json) -> Stage:
        clock = training["clock_seconds"]
        is_timed = clock and not is_emulated(self.cfg)
        if self.step_ms and (training["basis"] != "at most" or not clock):
            seconds = training["steps"] * self.step_ms / 1000
            if not is_timed or training["steps"] == training["iterations"]:
                return Stage("training", seconds, "predicted", f"{training['steps']:,} steps of {self.step_ms:.4g} ms")
        if is_timed:
            return Stage("training", clock, "set", "MAX_WALLCLOCK_SECONDS, at most")
        if clock and self.machine.is_predicted:
            times = self.cfg.emulate_gpus / self.machine.gpus
            return Stage("training", times * clock, "predicted", f"{times:.3g} times the emulated clock")
        return _unknown("training", "it needs --step-ms, and under EMULATE_GPUS also EMULATE_STEP_MS")

    def _export(self) -> Stage:
        if self.cfg.export != "trellis":
            return Stage("export", INT6_SECONDS, "guess", "no full-size int6 export has been timed")
        source = f"by weights, from the {TRELLIS_SECONDS} s measured for window on two CPU threads"
        return Stage("export", TRELLIS_SECONDS * self.params / TRELLIS_PARAMS, "predicted", source)

    def _reading_seconds(self, targets: float, step_ms: float) -> float:
        """A plain pass before the export, one after it, and the final one unless LoRA makes that."""
        cfg = self.cfg
        mode = self.script.model_mode(cfg)
        windows = cfg.eval_seq_len / cfg.eval_stride
        passes = 2 + {"plain": 0, "lora": 0, "sliding": windows, "sgd": windows}.get(mode, 1)
        passes += cfg.ttt_epochs / FORWARD_SHARE if mode == "sgd" else 0
        return passes * targets / cfg.train_batch_tokens * FORWARD_SHARE * step_ms / 1000

    def _evaluation(self) -> Stage:
        cfg = self.cfg
        usual_ms = PREDICTED_STEP_MS.get(cfg.recipe, 0) * self.machine.shares
        step_ms = self.step_ms or usual_ms * self.machine.is_predicted
        if not (step_ms and usual_ms and self.machine.gpus):
            return _unknown("evaluation")
        targets = TARGETS_OF_1024_IDS if self.data.vocab_size <= 1024 else PRICED_TARGETS
        targets = min(targets, getattr(cfg, "val_max_tokens", 0) or targets)
        adapting = LORA_SECONDS * (self.script.model_mode(cfg) == "lora") + MIXER_SECONDS * cfg.mixer_enabled
        adapting *= targets / PRICED_TARGETS * self.machine.shares * step_ms / usual_ms
        source = "a forward pass at a third of a step"
        if adapting:
            source += ", and the estimator's slower figure for adapting"
        if not is_emulated(cfg) and adapting > cfg.max_eval_seconds > 0:
            adapting = cfg.max_eval_seconds
            source = "MAX_EVAL_SECONDS will stop the adapting early"
        basis = "predicted" if self.machine.is_predicted else "guess"
        return Stage("evaluation", self._reading_seconds(targets, step_ms) + adapting, basis, source)

    def stages(self) -> Iterator[Stage]:
        yield from self._setup()
        if self.training:
            yield from self._compiling()
        checks = Stage("checks", CHECK_SECONDS, "guess", "the probes, the rehearsal and the warm-up")
        yield checks if self.machine.gpus else _unknown("checks")
        if self.training:
            yield self._training(self.training)
        if getattr(self.cfg, "stop_after", "") != "train":
            if self.exports:
                yield self._export() if self.machine.gpus else _unknown("export")
            yield self._evaluation()


def time_plan(launch: Launch, price: float) -> Json:
    """The sums leave out any stage that is unknown."""

    def figures(seconds: float | None) -> Json:
        minutes = None if seconds is None else seconds / 60
        return {"minutes": minutes, "cost": minutes / 60 * price if price and minutes is not None else None}

    stages = list(launch.stages())
    rows = [
        {"stage": each.stage, **figures(each.seconds), "basis": each.basis, "source": each.source} for each in stages
    ]
    return {
        "machine": str(launch.machine),
        "price_per_hour": price or None,
        "stages": rows,
        "complete": all(each.seconds is not None for each in stages),
        "first_run": figures(sum(each.seconds or 0 for each in stages)),
        "next_run": figures(sum(each.seconds or 0 for each in stages if each.stage not in SETUP)),
    }
