"""Time our training step beside a stock stack of equal size, on random tokens in the recipe's mix of lengths.

It reads the script's variables:  RECIPE=frontier KERNELS=none golf bench step
The stock stack is a transformers Qwen3 with the same windows, under torch.optim.Muon. A looped recipe is timed with
its loop on. `data` is the host's time to cut and send the batches; a run's log has the wait for the disk.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from golf.bench.stock import StockTrainer
from golf.bench.timing import add_timing_arguments, peak_bytes, recipe_job, report, summarise, time_in_turn
from golf.bench.workload import Workload, with_batch
from golf.console import positive
from golf.inside import Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokens", type=positive, help="in a step (default: one GPU's share; on a CPU, the least)")
    parser.add_argument("--no-stock", action="store_true", help="time our step alone")
    parser.add_argument("--profile", type=Path, metavar="TRACE.json", help="also write a trace of our step")
    add_timing_arguments(parser, repeats=5)


def write_trace(step: Callable[[], None], path: Path, facts: Json) -> None:
    """A Chrome trace of one step, with `facts` under the key "golf"."""
    path.parent.mkdir(parents=True, exist_ok=True)
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)  # Tracing is slow to start.
    with torch.profiler.profile(schedule=schedule) as profile:
        step()
        profile.step()
        profile.add_metadata_json("golf", json.dumps(facts))
        step()
    profile.export_chrome_trace(str(path))


def run(args: argparse.Namespace) -> int:
    job = with_batch(recipe_job(), args.tokens)
    world, ours = job.world, Workload(job)
    rivals: dict[str, tuple[Callable[[], None], torch.nn.Module]] = {"ours": (ours.step, ours.trainer.model)}
    if not args.no_stock:
        stock = StockTrainer(job)
        rivals["stock"] = (lambda: stock.step(ours.unpacked_batches()), stock.model)
    seconds = time_in_turn(world, [step for step, _ in rivals.values()], args.repeats)
    flops = ours.flops(ours.microbatches)
    timed, rows = ours.parts[1:], list[Json]()
    for (name, (step, model)), times in zip(rivals.items(), seconds):
        size = sum(weight.numel() for weight in model.parameters())
        rows.append({"stack": name, "params": size} | summarise(world, times, flops, peak_bytes(world, step)))
    parts = {part: round(1000 * statistics.median(times[part] for times in timed), 2) for part in timed[0]}
    speedup = None if args.no_stock else round(rows[1]["median_ms"] / rows[0]["median_ms"], 2)
    chosen = {"attention": job.cfg.attention, "kernels": job.cfg.kernels}
    report(args, world, rows, tokens=job.cfg.train_batch_tokens, parts_ms=parts, speedup=speedup, **chosen)
    if args.profile:  # Last, so that a profiler which fails takes no timing with it.
        write_trace(ours.step, args.profile, chosen | {"median_ms": rows[0]["median_ms"]})
    return 0
