"""One rank of tests/script/test_ranks.py: computes what must not depend on the number of ranks, and saves it.

usage: rank_worker.py DATA OUT
"""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from support import FRONTIER, random_model, tiny_config

import train_gpt as gpt


def training(world, data_path, drop_share=False, **settings):
    cfg = tiny_config(DATA_PATH=data_path, **settings)
    job = gpt.Job(cfg, world, gpt.Log(silent=True))
    trainer, loader = gpt.Trainer(job, random_model(cfg)), gpt.Loader(cfg, gpt.Dataset(cfg, job.log))
    gradient = None
    for step in range(3):
        blocks, trainer.cursor = loader.take(trainer.cursor, cfg.train_batch_tokens // loader.block)
        batches = trainer.batches(blocks, plan := gpt.plan_step(cfg, step + 4, 0))
        if drop_share:
            batches[-1].targets[-1] = -1
        trainer.backward(batches, plan)
        if gradient is None:
            world.sum(gradient := gpt.flat_gradient(list(trainer.model.parameters())))
        trainer.update(plan)
    return {"gradient": gradient, "weights": torch.cat([w.flatten() for w in gpt.weights_of(trainer.model).values()])}


def evaluation(world, mode, count):
    cfg = tiny_config(
        **FRONTIER | {"EVAL_SEQ_LEN": 16, "EVAL_STRIDE": 5, "EVAL_MODE": "sliding", "TTT_CHUNK_TOKENS": 128}
    )
    tokens = np.random.default_rng(0).integers(2, cfg.vocab_size, count)
    tokens[::160] = 1  # Two documents at most.
    return gpt.target_losses(gpt.Job(cfg, world, gpt.Log(silent=True)), random_model(cfg), tokens, mode)


def measure(world, data_path):
    runs = {
        "ranks": {"MIX_LAYOUT": "ranks"},
        "balanced": {"MIX_LAYOUT": "balanced", "MICRO_BATCH_TOKENS": 64},
        "frontier": FRONTIER,
    }
    results = {name: training(world, data_path, **settings) for name, settings in runs.items()}
    modes = ("plain", "sliding", "stream", "sgd", "lora")
    return results | {f"{mode} {count}": evaluation(world, mode, count) for mode in modes for count in (18, 290)}


if __name__ == "__main__":
    world = gpt.World.join(os.environ, 120)
    torch.save(measure(world, sys.argv[1]), f"{sys.argv[2]}/{world.rank}.pt")
    world.leave()
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not [name for name in threads if "gloo" in name], "the group's threads can abort the process as it exits"
