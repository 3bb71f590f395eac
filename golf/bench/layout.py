"""Time the forward and backward pass of each kind of rank under MIX_LAYOUT=ranks and balanced, on one device.

Each kind of microbatch is timed, a rank takes the sum of its microbatches, and a step lasts as long as its slowest
rank. It reads the script's variables.
"""

import argparse
import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence

from golf.bench.timing import add_timing_arguments, recipe_job, report, summarise, time_in_turn
from golf.bench.workload import Workload, sequences_in
from golf.console import positive
from golf.inside import Json, plan_microbatches

LAYOUTS = ("ranks", "balanced")
Work = tuple[tuple[int, int], ...]  # A microbatch, as (length, count) for each kind of sequence.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, default=8, help="GPUs that share the step (default: 8)")
    add_timing_arguments(parser, repeats=5)


def describe(microbatches: Sequence[Work]) -> str:
    lengths = collections.Counter[int]()
    for work in microbatches:
        lengths.update(dict(work))
    return " + ".join(f"{count} x {length}" for length, count in sorted(lengths.items())) or "nothing"


def run(args: argparse.Namespace) -> int:
    workload = Workload(recipe_job())
    world = workload.job.world
    passes: dict[tuple[str, Work], Callable[[], None]] = {}
    kinds = collections.Counter[tuple[str, tuple[Work, ...]]]()
    for layout, rank in itertools.product(LAYOUTS, range(args.ranks)):
        cfg = dataclasses.replace(workload.job.cfg, mix_layout=layout)
        microbatches = plan_microbatches(cfg, rank, args.ranks)
        for at in microbatches:
            passes[layout, sequences_in(cfg, at)] = functools.partial(workload.compute, [workload.batch(at, layout)])
        kinds[layout, tuple(sequences_in(cfg, at) for at in microbatches)] += 1
    seconds, rows = dict(zip(passes, time_in_turn(world, list(passes.values()), args.repeats))), list[Json]()
    for (layout, works), ranks in kinds.items():
        totals = [sum(seconds[layout, work][turn] for work in works) for turn in range(args.repeats)]
        rows.append({"layout": layout, "work": describe(works), "ranks": ranks} | summarise(world, totals))
    slowest = {layout: max(row["median_ms"] for row in rows if row["layout"] == layout) for layout in LAYOUTS}
    report(args, world, rows, step_ms=slowest, balanced_speedup=round(slowest["ranks"] / slowest["balanced"], 3))
    return 0
