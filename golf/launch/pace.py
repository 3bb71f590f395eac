"""How long a step should take on 8 H100s, as far as the settings alone tell."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

# Over a whole run on 8 H100s with FlashAttention 3, from `tests/h100/estimate`. docs/performance.md has the same.
PREDICTED_STEP_MS = {"window": 74.7, "frontier": 95.5, "contender": 105.9}
PREDICTED_VOCAB_SIZES = {"window": (998, 1024), "frontier": (8192,), "contender": (8192,)}
PREDICTED_GPUS = 8
# With the model's own knobs, these decide the work in a step,
WORK_KNOBS = "train_batch_tokens train_seq_* train_row_len virtual_gpus num_gpus_long enable_looping_at"
# and these how fast it is done.
SPEED_KNOBS = (
    "muon_backend_steps attention compile compute_dtype mix_layout micro_batch_tokens recompute kernels fused_mlp"
)


def departures(script: ModuleType, cfg: Any, vocab_size: int, knobs: str) -> list[str]:
    """The variables, of the model's and of `knobs`, that make this another step than the recipe's predicted one."""
    priced = script.Config.from_env({"RECIPE": cfg.recipe})
    names = script.knob_names("model") + script.matching(vars(cfg), knobs)
    changed = [name.upper() for name in names if name != "vocab_size" and getattr(cfg, name) != getattr(priced, name)]
    return changed + ["VOCAB_SIZE"] * (vocab_size not in PREDICTED_VOCAB_SIZES[cfg.recipe])


def mean_step_ms(script: ModuleType, cfg: Any, prices: Sequence[float]) -> float:
    """The clock over the steps taken in it, given a step's time in each phase."""
    shares = script.schedule_phases(cfg).values()
    return 1 / sum(share / price for share, price in zip(shares, prices))
