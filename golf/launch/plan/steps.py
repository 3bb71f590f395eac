"""The steps, tokens and shards of a run. Under a clock they are estimates, from a step time."""

import math
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from golf.launch.plan.data import Data

Json = dict[str, Any]

# Over a whole run on 8 H100s with FlashAttention 3, from `tests/h100/estimate`. docs/performance.md has the same.
PREDICTED_STEP_MS = {"window": 80.4, "frontier": 102.3, "contender": 113.9}
PREDICTED_VOCAB_SIZES = {"window": (998, 1024), "frontier": (8192,), "contender": (8192,)}
PREDICTED_MACHINE = {"NPROC_PER_NODE": "8", "NNODES": "1"}
# With the model's own knobs, these decide the work in a step.
STEP_KNOBS = (
    "train_batch_tokens train_seq_* train_row_len virtual_gpus num_gpus_long enable_looping_at muon_backend_steps "
    "attention compile compute_dtype mix_layout micro_batch_tokens recompute kernels fused_mlp"
)


def _departures(script: ModuleType, cfg: Any, data: Data, env: Mapping[str, str]) -> list[str]:
    """The variables that make this another step than the one that was priced."""
    priced = script.Config.from_env({"RECIPE": cfg.recipe})
    knobs = script.knob_names("model") + script.matching(vars(cfg), STEP_KNOBS)
    changed = [name.upper() for name in knobs if name != "vocab_size" and getattr(cfg, name) != getattr(priced, name)]
    changed += ["VOCAB_SIZE"] if data.vocab_size not in PREDICTED_VOCAB_SIZES[cfg.recipe] else []
    return changed + [name for name, value in PREDICTED_MACHINE.items() if (env.get(name) or value) != value]


def why_unpredicted(script: ModuleType, cfg: Any, data: Data, env: Mapping[str, str]) -> str:
    """ "" if the recipe's predicted step time holds for this run."""
    if cfg.recipe not in PREDICTED_STEP_MS:
        return f"no step time is predicted for RECIPE={cfg.recipe}"
    if script.__name__ != "train_gpt":
        return "the predicted step time is for golf's own script"
    changed = _departures(script, cfg, data, env)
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
