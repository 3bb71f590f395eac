"""Our real training step on random tokens, for the benchmarks and the doctor."""

import dataclasses
import math
import time
from collections.abc import Sequence

import numpy as np

import train_gpt as gpt

BOS_ID, DOCUMENT_TOKENS = 1, 900  # FineWeb's documents are about this long.


def with_batch(job: gpt.Job, tokens: int | None) -> gpt.Job:
    """The same mix of lengths in a smaller step: by default a share of it on a GPU, and the least on a CPU."""
    cfg = job.cfg
    unit = cfg.virtual_gpus * math.lcm(*cfg._share_lengths)
    share = max(1, cfg.train_batch_tokens // cfg.virtual_gpus // unit) * unit
    tokens = tokens or (share if job.world.device.type == "cuda" else unit)
    return dataclasses.replace(job, cfg=dataclasses.replace(cfg, train_batch_tokens=tokens))


def sequences_in(cfg: gpt.Config, positions: np.ndarray) -> tuple[tuple[int, int], ...]:
    """(length, count) for each kind of sequence in a microbatch."""
    lengths, tokens = np.unique(gpt.sequence_lengths(cfg, positions), return_counts=True)
    return tuple(zip(lengths.tolist(), (tokens // lengths).tolist()))


class Workload:
    def __init__(self, job: gpt.Job) -> None:
        self.job, cfg = job, job.cfg
        model = gpt.build_model(job, BOS_ID)
        gpt.set_weights(gpt.weights_of(model), gpt.initial_weights(cfg))
        self.trainer = gpt.Trainer(job, model)
        self.plan = gpt.plan_step(cfg, 0, 0)._replace(looped=cfg.num_loops > 0)
        tokens = cfg.train_batch_tokens
        self.blocks = gpt.random_tokens(cfg, BOS_ID, tokens + 1, tokens // DOCUMENT_TOKENS)[None]
        self.parts: list[dict[str, float]] = []

    def flops(self, microbatches: Sequence[np.ndarray], looped: bool = True) -> float:
        cfg = self.job.cfg
        sequences = [item for at in microbatches for item in sequences_in(cfg, at)]
        return sum(count * gpt.sequence_flops(cfg, length, looped) for length, count in sequences)

    def batch(self, positions: np.ndarray, layout: str) -> gpt.Batch:
        job = dataclasses.replace(self.job, cfg=dataclasses.replace(self.job.cfg, mix_layout=layout))
        return gpt.cut_batch(job, self.blocks, positions, self.trainer.model.mask_id)

    def unpacked_batches(self) -> list[gpt.Batch]:
        """The whole step with one sequence a row."""
        cfg = dataclasses.replace(self.job.cfg, mix_layout="ranks")
        return [self.batch(at, "ranks") for at in gpt.plan_microbatches(cfg, 0, 1)]

    def compute(self, batches: Sequence[gpt.Batch]) -> None:
        """Forward and backward, with no update."""
        self.trainer.backward(batches, self.plan)
        self.trainer.model.zero_grad()

    def step(self) -> None:
        """A whole step. Appends the seconds of its parts to `parts`, from marks that do not stall the device."""
        cfg, world, start = self.job.cfg, self.job.world, time.perf_counter()
        batches, forward = self.trainer.batches(self.blocks), []
        data, began = time.perf_counter() - start, world.stamp()
        for batch in batches:
            before = world.stamp()
            losses = gpt.compiled(gpt.token_losses, cfg.compile)(self.trainer.model, batch, self.plan.looped)
            forward.append((before, world.stamp()))
            (losses.sum() / cfg.train_batch_tokens).backward()
        computed = world.stamp()
        self.trainer.update(self.plan)
        updated = world.stamp()
        world.now()
        ahead = sum(gpt.seconds_between(*pair) for pair in forward)
        back, optimiser = gpt.seconds_between(began, computed) - ahead, gpt.seconds_between(computed, updated)
        self.parts.append({"forward": ahead, "backward": back, "optimiser": optimiser, "data": data})
