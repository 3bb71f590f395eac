"""Predict what the mixer adds to an evaluation on one of 8 H100s, from its launches at their real shapes."""

import collections
import functools
import math

import cost
import numpy as np
import torch
from device import DEVICE

TF32_RATE = 350e12  # FLOPs a second: the mixer's products are in float32, at half the rate of bfloat16's.
ROUNDING = 512  # A tile is priced as the next multiple of so many targets.


def price(launches, times=1):
    device = sum(launch._replace(rate=TF32_RATE).seconds for launch in launches)
    return collections.Counter(launches=times * len(launches), device=times * device)


def frozen_batches(evaluator, card):
    """The targets of each of this rank's batches, and the positions that get a distribution."""
    windows = evaluator.windows(card.tokens)
    for stage in card.stages.ranges:
        share = card.stages.share(windows, stage)
        for at in range(0, len(share), evaluator.rows):
            targets = sum(window.end - window.first for window in share[at : at + evaluator.rows])
            yield targets, evaluator.rows * evaluator.length


def lora_batches(evaluator, documents):
    """The same for each of LoRA's steps on these documents."""
    size = evaluator.cfg.ttt_chunk_size
    for batch in evaluator.batches(documents):
        lengths = np.array([span.end - span.start for span in batch])
        for done in range(0, lengths[0], size):
            left = (lengths - done).clip(0, size)
            yield int(left.sum()), size * np.count_nonzero(left)


def tile_launches(card, size, side_by_side=64):
    """The second tile of some documents, which has sums to carry in and out, and targets to keep."""
    mixer = card.stages.corrections[0]
    starts = mixer.edges[:-1][np.diff(mixer.edges) > 2 * size // side_by_side][:side_by_side]
    log_probs = torch.empty(size, mixer.cfg.vocab_size, device=mixer.world.device)
    for positions in np.split(starts[:, None] + np.arange(2 * size // side_by_side), 2, axis=1):
        with DEVICE.recording() as launches:
            card.add_distributions(log_probs, np.arange(size), positions.ravel())
    return launches


class MixingPrices:
    def __init__(self, gpt, card):
        card.stages.in_time = lambda reserve: True
        self.tile = gpt.tile_size(card.world.device)
        self.vocab_size = card.stages.corrections[0].cfg.vocab_size
        self.of_tile = functools.cache(lambda size: price(tile_launches(card, size)))

    def of_batches(self, batches):
        figures = collections.Counter()
        for targets, positions in batches:
            for at in range(0, targets, self.tile):
                figures.update(self.of_tile(ROUNDING * math.ceil(min(self.tile, targets - at) / ROUNDING)))
            # The scoring graph reads its logits twice more, and writes them out in float32.
            figures["device"] += 8 * self.vocab_size * positions / cost.BANDWIDTH
        return figures


def price_learning(card):
    mixer = card.stages.corrections[0]
    steps = mixer.learn(card.stages.ranges[0], card.tokens[1:])
    next(steps)
    with DEVICE.recording() as launches:
        next(steps)
    return price(launches, sum(mixer.steps.values()))
