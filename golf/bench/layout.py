"""Time the forward and backward pass of each kind of rank under MIX_LAYOUT=ranks and balanced, on one device.

Each shape of microbatch is timed, a rank takes the sum of its microbatches, and a step lasts as long as its slowest
rank. It reads the script's variables.
"""

import argparse
import collections
import functools
import itertools
from collections.abc import Callable, Sequence

import torch

from golf.bench.timing import add_timing_arguments, positive, recipe_job, report, summarise, time_in_turn
from golf.bench.workload import Workload
from train_gpt import Json

LAYOUTS = ("ranks", "balanced")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, default=8, help="GPUs that share the step (default: 8)")
    add_timing_arguments(parser, repeats=5)


def describe(shapes: Sequence[torch.Size]) -> str:
    lengths = collections.Counter(length for rows, length in shapes for _ in range(rows))
    return " + ".join(f"{count} x {length}" for length, count in lengths.items()) or "nothing"


def run(args: argparse.Namespace) -> int:
    workload = Workload(recipe_job())
    passes: dict[torch.Size, Callable[[], None]] = {}
    world, kinds = workload.job.world, collections.Counter[tuple[str, tuple[torch.Size, ...]]]()
    for layout, rank in itertools.product(LAYOUTS, range(args.ranks)):
        batches = workload.batches(rank, args.ranks, layout)
        passes |= {batch.inputs.shape: functools.partial(workload.compute, [batch]) for batch in batches}
        kinds[layout, tuple(batch.inputs.shape for batch in batches)] += 1
    seconds, rows = dict(zip(passes, time_in_turn(world, list(passes.values()), args.repeats))), list[Json]()
    for (layout, shapes), ranks in kinds.items():
        totals = [sum(seconds[shape][turn] for shape in shapes) for turn in range(args.repeats)]
        rows.append({"layout": layout, "work": describe(shapes), "ranks": ranks} | summarise(world, totals))
    slowest = {layout: max(row["median_ms"] for row in rows if row["layout"] == layout) for layout in LAYOUTS}
    report(args, world, rows, step_ms=slowest, balanced_speedup=round(slowest["ranks"] / slowest["balanced"], 3))
    return 0
