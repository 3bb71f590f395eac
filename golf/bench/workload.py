"""Our real training step on random tokens, for the benchmarks and the doctor."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch

from golf import inside as gpt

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
        self.microbatches = gpt.plan_microbatches(cfg, job.world.rank, job.world.size)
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
        """A whole step, as a run takes it. Appends the seconds of its parts to `parts`, without stalling the device."""
        world, start = self.job.world, time.perf_counter()
        batches = [self.batch(at, self.job.cfg.mix_layout) for at in self.microbatches]
        data = time.perf_counter() - start
        starts, turns = list[Any](), list[Any]()  # Of each forward pass, and of each backward pass.
        backward = torch.Tensor.backward

        def marked_batches() -> Iterator[gpt.Batch]:
            for batch in batches:
                starts.append(world.stamp())
                yield batch

        def marked_backward(loss: torch.Tensor) -> None:
            turns.append(world.stamp())
            backward(loss)

        began = world.stamp()
        with mock.patch.object(torch.Tensor, "backward", marked_backward):
            self.trainer.backward(marked_batches(), self.plan)
        computed = world.stamp()
        self.trainer.update(self.plan)
        updated = world.stamp()
        world.now()
        forward = sum(map(gpt.seconds_between, starts, turns))
        self.parts.append(
            {
                "forward": forward,
                "backward": gpt.seconds_between(began, computed) - forward,
                "optimiser": gpt.seconds_between(computed, updated),
                "data": data,
            }
        )
