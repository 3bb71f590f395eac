"""A small text and model for the mixer's tests, and one rank of those that take several.

usage: mixer_support.py OUT
"""

import os
import sys

import numpy as np
import torch
from support import FRONTIER, random_model, tiny_config

import train_gpt as gpt

VOCAB = 6
MARKER = 1
SETTINGS = FRONTIER | {
    "VOCAB_SIZE": VOCAB, "EVAL_SEQ_LEN": 16, "EVAL_STRIDE": 7, "TTT_CHUNK_SIZE": 12, "TTT_LORA_LR": 0.002,
    "NUM_LAYERS": 1, "VE_LAYERS": 0, "WINDOW_ATTN_LAYERS": 0, "PARALLEL_START_LAYER": 0, "NUM_LOOPS": 0,
    "MICRO_BATCH_TOKENS": 64, "MIXER_ENABLED": 1, "MIXER_STORE": 1, "MIXER_CANDIDATES": 4, "MIXER_WIDTH": 8,
    "MIXER_LEARN_AT": "20,60", "MIXER_LR": 0.3, "MIXER_RECENT_STAGES": 1,
}  # fmt: skip
MODES = {
    "plain": {"EVAL_MODE": "plain"},
    "sliding": {"EVAL_MODE": "sliding"},
    "stream": {"EVAL_MODE": "stream"},
    "lora": {"TTT_ENABLED": 1},
}
STARTS = [0, 9, 25, 26, 44, 70, 107, 118, 133]  # So the stages start at 0, 25 and 70.
CHANGES = [(40, 0), (70, 0), (100, MARKER), (125, 0)]  # A position, and a token that is not there.
SUMMED = 115  # The target whose probabilities are summed.
ALONE = gpt.World(torch.device("cpu"))


def text():
    tokens = np.random.default_rng(0).integers(2, VOCAB, 150)
    tokens[STARTS] = MARKER
    return tokens


def with_token(position, token):
    tokens = text()
    tokens[position] = token
    return tokens


def scorecard(mode, tokens, world=ALONE, log=None, **settings):
    cfg = tiny_config(**SETTINGS | MODES[mode] | settings)
    job = gpt.Job(cfg, world, log or gpt.Log(silent=True))
    return gpt.filled_scorecard(job, random_model(cfg), tokens, gpt.final_mode(cfg))


def on_random_tokens(world):
    """The mixer's losses under a uniform model, where a leak has nothing to hide behind. Markers are random too."""
    cfg = tiny_config(**SETTINGS | {"VOCAB_SIZE": 32, "MIXER_LEARN_AT": "500,2000", "MICRO_BATCH_TOKENS": 1024})
    model = random_model(cfg)
    gpt.weights_of(model)["embed.table.weight"].zero_()
    tokens = np.random.default_rng(1).integers(32, size=4000)
    return gpt.target_losses(gpt.Job(cfg, world, gpt.Log(silent=True)), model, tokens, "mixer")


def measure(world, mode):
    card = scorecard(mode, text(), world)
    world.sum(mixed := torch.tensor(card.stages.mixed))
    return {
        "losses": card.nats,
        "unmixed": card.unmixed,
        "mixed": mixed,
        "changed": [scorecard(mode, with_token(*change), world).nats for change in CHANGES],
        "other_end": scorecard(mode, np.r_[text()[:119], text()[::-1]], world).nats,
        "each_next": [scorecard(mode, with_token(SUMMED + 1, token), world).nats[SUMMED] for token in range(VOCAB)],
    }


def measure_all(world, modes=("stream", "lora")):
    return {mode: measure(world, mode) for mode in modes} | {"random": on_random_tokens(world)}


if __name__ == "__main__":
    world = gpt.World.join(os.environ, 120)
    torch.save(measure_all(world), f"{sys.argv[1]}/{world.rank}.pt")
    world.leave()
