"""How many training shards a run needs, told before any is here.

The first limit that the run will reach decides: ITERATIONS, or else the clock at the recipe's predicted pace. With no
prediction, the pace is the most that the cards' arithmetic allows, up to the challenge's default number of shards.
"""

import math
from dataclasses import replace
from types import ModuleType
from typing import Any

from golf.data.hosted import DEFAULT_TRAIN_SHARDS
from golf.launch import pace
from golf.launch.data_shape import Data

EXACT_MARGIN = 1.03  # For calibration's text, and for the share of tokens that fusing leaves.
PREDICTED_MARGIN = 1.2  # An H200 beat the prediction for an H100 by 9%, and an edit may gain as much again.
H100_FLOPS = 700e12  # No matrix product is faster.
FLOPS_PER_WEIGHT = 6  # For each token, forward and backward.


def _tokens_a_second(script: ModuleType, cfg: Any, data: Data) -> float | None:
    """On one H100, if the recipe's prediction holds."""
    if cfg.recipe not in pace.PREDICTED_STEP_MS or pace.departures(script, cfg, data.vocab_size, pace.WORK_KNOBS):
        return None
    return 1000 * cfg.train_batch_tokens / pace.PREDICTED_STEP_MS[cfg.recipe] / pace.PREDICTED_GPUS


def _most_tokens_a_second(script: ModuleType, cfg: Any, data: Data) -> float:
    model = script.outline(replace(cfg, vocab_size=data.vocab_size))
    return H100_FLOPS / FLOPS_PER_WEIGHT / sum(weight.numel() for weight in model.blocks.parameters())


def _tokens_in_time(script: ModuleType, cfg: Any, data: Data, h100s: float | None) -> float:
    """The most that the clock should allow. Where that is in much doubt, no more than the challenge's default."""
    seconds = cfg.max_wallclock_seconds
    if not seconds:
        return math.inf
    if cfg.emulate_gpus and cfg.emulate_step_ms:
        steps = 1000 * seconds / pace.mean_step_ms(script, cfg, cfg.emulate_step_ms)
        return EXACT_MARGIN * steps * cfg.train_batch_tokens
    usual = DEFAULT_TRAIN_SHARDS * data.shard_tokens
    if not (h100s := cfg.emulate_gpus or h100s):
        return usual
    if rate := _tokens_a_second(script, cfg, data):
        return PREDICTED_MARGIN * rate * h100s * seconds
    return min(usual, _most_tokens_a_second(script, cfg, data) * h100s * seconds)


def shards_needed(script: ModuleType, cfg: Any, data: Data, h100s: float | None) -> int:
    """`h100s` is the most that the machine is worth in such cards, or None if that is not known.

    The count makes whole groups of SHUFFLE_SHARDS, so that the text is mixed as well as in a larger set.
    """
    tokens = min(EXACT_MARGIN * cfg.iterations * cfg.train_batch_tokens, _tokens_in_time(script, cfg, data, h100s))
    groups = math.ceil(round(tokens / data.shard_tokens, 6) / cfg.shuffle_shards)
    return max(1, groups) * cfg.shuffle_shards
