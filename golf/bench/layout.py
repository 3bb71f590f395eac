"""Time the forward and backward pass of each kind of rank under MIX_LAYOUT=ranks and balanced, on one device.

A step lasts as long as its slowest rank. It reads the script's variables; TRAIN_BATCH_TOKENS shrinks it for a CPU.
"""

import argparse
import functools

from golf.bench.timing import add_timing_arguments, positive, recipe_job, report, summarise, time_in_turn
from golf.bench.workload import Workload
from train_gpt import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=positive, default=8, help="GPUs that share the step (default: 8)")
    add_timing_arguments(parser, repeats=5)


def run(args: argparse.Namespace) -> int:
    workload = Workload(recipe_job())
    world, kinds = workload.job.world, {}
    rows: dict[tuple[str, str], Json] = {}
    for layout in ("ranks", "balanced"):
        for rank in range(args.ranks):
            batches = workload.batches(rank, args.ranks, layout)
            lengths = [batch.inputs.size(1) for batch in batches for _ in batch.inputs]
            work = " + ".join(f"{lengths.count(n)} x {n}" for n in sorted(set(lengths))) or "nothing"
            kinds[layout, work] = functools.partial(workload.compute, batches)
            row = rows.setdefault((layout, work), {"layout": layout, "work": work, "ranks": 0})
            row["ranks"] += 1
    for row, seconds in zip(rows.values(), time_in_turn(world, list(kinds.values()), args.repeats)):
        row |= summarise(world, seconds)
    slowest = {name: max(r["median_ms"] for r in rows.values() if r["layout"] == name) for name, _ in rows}
    speedup = round(slowest["ranks"] / slowest["balanced"], 3)
    report(args, world, list(rows.values()), step_ms=slowest, balanced_speedup=speedup)
    return 0
