"""A run shrunk to a share of its length, with its whole schedule.

A shorter clock alone would leave the momentum half warmed, the warmdown as long as the run and the moving average
full of early weights, and would favour the settings that suit that.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from golf.errors import UserError
from golf.script.frozen import Script
from golf.sweep.spec import Variant

STEP_KNOBS = ("ITERATIONS", "WARMDOWN_ITERS", "MUON_MOMENTUM_WARMUP_STEPS", "SWA_EVERY")
# The other gates bound a score or a length, and are meant for the full run.
GATES_AT_ANY_LENGTH = (
    "tokens_per_second",
    "step_avg_ms",
    "eval_seconds",
    "bytes_total",
    "bytes_model",
    "bytes_code",
    "model_params",
)


def _clock(config: Any, share: float) -> float:
    """Calibration takes as long after a short run, so its reserve stays whole and only the loop's time shrinks."""
    calibrates = getattr(config, "use_gptq", False) and config.gptq_calibration_batches
    reserve = config.gptq_reserve_ms / 1000 if calibrates else 0
    return reserve + share * (config.max_wallclock_seconds - reserve)


def _scaled(config: Any, name: str, share: float) -> float:
    value = getattr(config, name.lower(), None)
    if type(value) is int:
        return value and max(1, round(value * share))  # 0 would turn the part off.
    if type(value) is float:
        return value * share
    raise UserError(f"search.also_scale names {name}, which is not one of the script's knobs that hold a number.")


def shortened_settings(config: Any, share: float, also_scale: Sequence[str]) -> dict[str, str]:
    """An edited script may lack any of these knobs."""
    counts = [name for name in STEP_KNOBS if getattr(config, name.lower(), 0)]
    values = {name: _scaled(config, name, share) for name in (*counts, *map(str.upper, also_scale))}
    if getattr(config, "warmdown_frac", 0):
        values.pop("WARMDOWN_ITERS", None)  # It is not in use, and to set it would unset the share.
    if getattr(config, "max_wallclock_seconds", 0):
        values["MAX_WALLCLOCK_SECONDS"] = _clock(config, share)
    if getattr(config, "ema_decay", 0):
        values["EMA_DECAY"] = config.ema_decay ** (1 / share)  # It forgets as much over the same share of the run.
    return {name: str(round(value, 9)) for name, value in values.items()}


def shortened(variant: Variant, script: Script, share: float, also_scale: Sequence[str]) -> Variant:
    settings = shortened_settings(script.config(variant.settings), share, also_scale)
    if not settings:
        raise UserError(f"{script.path} has no knob known to set a run's length. Name its own in search.also_scale.")
    gates = {figure: gate for figure, gate in variant.gates.items() if figure in GATES_AT_ANY_LENGTH}
    return replace(variant, settings=variant.settings | settings, gates=gates)
