"""Measure the collectives of a training step at their real sizes. Run it under torchrun:

  torchrun --standalone --nproc_per_node=8 -m golf bench comm

Bus bandwidth is what each rank's link carries, so that figures for different numbers of ranks can be compared.
"""

import argparse
import collections
import dataclasses
import functools
import math
import os
import statistics
from collections.abc import Callable, Iterator

import torch

from golf import inside as gpt
from golf.bench.timing import add_timing_arguments, report, summarise, time_in_turn, usual_vocabulary
from golf.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timing_arguments(parser, repeats=10)


def messages(cfg: gpt.Config, world: gpt.World) -> Iterator[tuple[str, torch.Tensor, Callable[[], gpt.Wait]]]:
    """Each collective of a step: its name, its whole tensor, and the call."""
    dtype, roles = getattr(torch, cfg.compute_dtype), gpt.roles(cfg)
    declared = gpt.declarations(gpt.outline(cfg), cfg).values()
    replicated = sum(d.weight.numel() for d in declared if roles[d.role].optimizer != "muon")
    flat = torch.zeros(replicated, dtype=dtype, device=world.device)
    yield "all_reduce", flat, functools.partial(world.start_sum, flat)
    stacks = collections.Counter((d.weight.shape, d.role) for d in declared if roles[d.role].optimizer == "muon")
    for size in sorted({-(-count // world.size) * math.prod(shape) for (shape, _), count in stacks.items()}):
        part, whole = flat.new_zeros(size), flat.new_zeros(size * world.size)
        yield "reduce_scatter", whole, functools.partial(world.start_scatter_sum, part, whole)
        yield "all_gather", whole, functools.partial(world.start_gather, whole, part)


def complete(start: Callable[[], gpt.Wait]) -> None:
    start()()


def measure(cfg: gpt.Config, world: gpt.World, repeats: int) -> Iterator[gpt.Json]:
    for name, whole, start in messages(cfg, world):
        seconds = time_in_turn(world, [functools.partial(complete, start)], repeats)[0]
        carried = whole.nbytes * (world.size - 1) / world.size * (2 if name == "all_reduce" else 1)
        bandwidth = round(carried / statistics.median(seconds) / 1e9, 3)
        yield {
            "collective": name,
            "mb": round(whole.nbytes / 1e6, 3),
            **summarise(world, seconds),
            "bus_gb_s": bandwidth,
        }


def run(args: argparse.Namespace) -> int:
    if gpt.launch_place(os.environ)[2] < 2:
        raise UserError("this needs several ranks: torchrun --standalone --nproc_per_node=8 -m golf bench comm")
    cfg = gpt.Config.from_env(os.environ)
    world = gpt.World.join(os.environ, cfg.dist_timeout_seconds)
    rows = list(measure(dataclasses.replace(cfg, vocab_size=usual_vocabulary(cfg)), world, args.repeats))
    if world.rank == 0:
        report(args, world, rows)
    world.leave()
    return 0
