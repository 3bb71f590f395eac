"""Predict what the mixer adds to a full-size evaluation on one of 8 H100s, from its launches at their real shapes."""

import argparse
import collections
import math
import os

import cost
import documents
import driver
import numpy as np
import torch
from device import DEVICE

TARGETS = 44_000_000
LONGEST = 130_000  # One document has this many tokens.
TF32_RATE = 350e12  # FLOPs a second: the mixer's products are in float32, at half the rate of bfloat16's.
HOST_SECONDS = 20e-6  # To issue a launch. None is taken to overlap the device's work.
ROUNDING = 512  # A tile is priced as the next multiple of so many targets.


def price(launches):
    device = sum(launch._replace(rate=TF32_RATE).seconds for launch in launches)
    figures = {"launches": len(launches), "terabytes": sum(launch.bytes for launch in launches) / 1e12}
    return collections.Counter(figures, seconds=device + HOST_SECONDS * len(launches))


def total(priced):
    """From pairs of a price and how often it is paid."""
    return {key: sum(figures[key] * times for figures, times in priced) for key in ("launches", "terabytes", "seconds")}


def validation_tokens():
    tokens = documents.typical_tokens(TARGETS + 1).astype(np.uint16)
    tokens[TARGETS // 2 : TARGETS // 2 + LONGEST] = documents.FILLER_ID
    return tokens


def frozen_batches(evaluator, card):
    """The targets of each of this rank's batches, and the positions that get a distribution."""
    windows = evaluator.windows(card.tokens)
    for stage in card.stages:
        share = card.share(windows, stage)
        for at in range(0, len(share), evaluator.rows):
            targets = sum(window.end - window.first for window in share[at : at + evaluator.rows])
            yield targets, evaluator.rows * evaluator.length


def lora_batches(evaluator, card, stages=()):
    size = evaluator.cfg.ttt_chunk_size
    lengths = np.diff(card.mixer.edges)
    for stage in stages or card.stages:
        inside = lengths[slice(*card.mixer.edges.searchsorted([stage.start, stage.stop]))]
        share = np.sort(inside)[::-1][:: card.world.size]
        for at in range(0, len(share), evaluator.rows):
            for done in range(0, share[at], size):
                left = (share[at : at + evaluator.rows] - done).clip(0, size)
                yield int(left.sum()), size * np.count_nonzero(left)


def price_tile(mixer, size, side_by_side):
    """The second tile of some documents, which has sums to carry in and out, and targets to keep."""
    starts = mixer.edges[:-1][np.diff(mixer.edges) > 2 * size // side_by_side][:side_by_side]
    log_probs = torch.empty(size, mixer.cfg.vocab_size, device=mixer.world.device)
    for positions in np.split(starts[:, None] + np.arange(2 * size // side_by_side), 2, axis=1):
        with DEVICE.recording() as launches:
            mixer.score(log_probs, np.arange(size), positions.ravel())
    return price(launches)


def price_mixing(mixer, batches):
    tiles = collections.Counter(
        ROUNDING * math.ceil(min(mixer.tile, targets - at) / ROUNDING)
        for targets, _ in batches
        for at in range(0, targets, mixer.tile)
    )
    return total([(price_tile(mixer, size, side_by_side=64), count) for size, count in tiles.items()])


def price_learning(mixer):
    steps = mixer.learn(mixer.stages[0])
    next(steps)
    with DEVICE.recording() as launches:
        next(steps)
    return total([(price(launches), sum(mixer.steps.values()))])


def predict(gpt, run):
    job = run.jobs[0]
    inner = gpt.Mixed(job, run.build_model(training=False)).inner
    inner.budget = None  # It would run the model.
    before = DEVICE.memory.live
    DEVICE.memory.reset_peak()
    with DEVICE.recording() as setup:
        card = gpt.MixedScorecard(inner, validation_tokens())
    batches = list((lora_batches if job.cfg.ttt_enabled else frozen_batches)(inner, card))
    # The scoring graph reads its logits twice more, and writes them out in float32.
    written = 8 * job.cfg.vocab_size * sum(positions for _, positions in batches)
    # LoRA too may fall back on frozen batches, so the distributions of one are held throughout.
    held = torch.empty(inner.frozen.rows * inner.frozen.length, job.cfg.vocab_size, device=job.world.device)
    parts = {
        "index": price(setup),
        "distributions": {"launches": 0, "terabytes": written / 1e12, "seconds": written / cost.BANDWIDTH},
        "mixing": price_mixing(card.mixer, batches),
        "learning": price_learning(card.mixer),
    }
    del held
    if job.cfg.ttt_enabled:
        unstaged = sum(1 for _ in lora_batches(inner, card, [range(TARGETS)]))
        print(f"LoRA takes {len(batches)} steps on this rank, and would take {unstaged} with no stages.")
    return parts | {"all": total([(figures, 1) for figures in parts.values()])}, DEVICE.memory.peak - before


def main():
    argparse.ArgumentParser(prog="tests/h100/mixer-cost", description=__doc__).parse_args()
    with driver.opened(driver.SCRIPT) as gpt:
        run = driver.Run(gpt, {"RECIPE": "frontier", **os.environ, "MIXER_ENABLED": "1"})
        parts, peak = predict(gpt, run)
    print(f"A prediction for {gpt.model_mode(run.cfg)} evaluation of {TARGETS} targets at {run.cfg.vocab_size} ids.")
    for name, figures in parts.items():
        print("{:14} {launches:9.0f} launches {terabytes:6.1f} TB {seconds:6.1f} s".format(name, **figures))
    print(f"{'peak':14} {peak / 1e9:9.1f} GB")


if __name__ == "__main__":
    main()
