"""The steps, tokens and shards of a run. Under a clock they are estimates, from a step time."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from golf.launch.data_shape import Data
from golf.launch.pace import PREDICTED_STEP_MS, SPEED_KNOBS, WORK_KNOBS, departures

Json = dict[str, Any]

PREDICTED_MACHINE = {"NPROC_PER_NODE": "8", "NNODES": "1"}


def why_unpredicted(script: ModuleType, cfg: Any, data: Data, env: Mapping[str, str]) -> str:
    """ "" if the recipe's predicted step time holds for this run."""
    if cfg.recipe not in PREDICTED_STEP_MS:
        return f"no step time is predicted for RECIPE={cfg.recipe}"
    if script.__name__ != "train_gpt":
        return "the predicted step time is for golf's own script"
    changed = departures(script, cfg, data.vocab_size, f"{WORK_KNOBS} {SPEED_KNOBS}")
    changed += [name for name, value in PREDICTED_MACHINE.items() if (env.get(name) or value) != value]
    return f"the predicted step time does not allow for {', '.join(changed)}" if changed else ""


def training_plan(cfg: Any, data: Data, step_ms: float | None) -> Json:
    """`basis` is "exact", "estimate" or "at most". Calibration gets its whole reserve, and in a run often less."""
    loop_ms = 1000 * cfg._loop_seconds
    steps = cfg.iterations
    basis = "at most" if cfg.max_wallclock_seconds or cfg.target_val_bpb else "exact"
    if cfg.max_wallclock_seconds and step_ms:
        steps = math.floor(min(steps, loop_ms / step_ms))
        basis = "estimate"
    tokens = steps * cfg.train_batch_tokens
    return {
        "basis": basis,
        "steps": steps,
        "batch_tokens": cfg.train_batch_tokens,
        "tokens": tokens,
        "shards": math.ceil(tokens / data.shard_tokens),
        "passes": tokens / (data.train_shards * data.shard_tokens) if data.train_shards else None,
        "iterations": cfg.iterations,
        "clock_seconds": cfg.max_wallclock_seconds or None,
        "loop_seconds": cfg._loop_seconds if cfg.max_wallclock_seconds else None,
        "step_ms": step_ms,
    }
