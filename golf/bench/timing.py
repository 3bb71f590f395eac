"""What the benchmarks share: the device, timing rivals in turn, peak memory, and the report."""

import argparse
import contextlib
import dataclasses
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from golf import inside as gpt
from golf.console import add_json_flag, format_table, positive, print_json

# Dense bfloat16 FLOP/s from the makers' data sheets; the first key found in the device's name counts.
PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "RTX 4090": 165e12,
}


def add_timing_arguments(parser: argparse.ArgumentParser, repeats: int) -> None:
    parser.add_argument("--repeats", type=positive, default=repeats, help=f"timed turns for each (default: {repeats})")
    add_json_flag(parser)


def local_job(env: Mapping[str, str]) -> gpt.Job:
    """One silent process on this machine's first device."""
    return gpt.Job(gpt.Config.from_env(env), gpt.World.join({}, 0), gpt.Log(silent=True))


def usual_vocabulary(cfg: gpt.Config) -> int:
    """Benchmarks read no data, so there is no tokenizer to ask."""
    return cfg.vocab_size or (8192 if gpt.RECIPE_DATA[cfg.recipe] == (gpt.CASEOPS,) else 1024)


def recipe_job() -> gpt.Job:
    """The job that the user's variables describe, fitted to this machine as a run would be."""
    job = local_job(os.environ)
    gpt.keep_compile_cache(job.cfg)
    job = gpt.fit_machine(
        dataclasses.replace(job, cfg=dataclasses.replace(job.cfg, vocab_size=usual_vocabulary(job.cfg)))
    )
    if job.cfg.compile:
        torch._dynamo.config.recompile_limit = 64  # A benchmark sees the shapes of every rank, and the peer's.
    return job


def peak_flops(world: gpt.World) -> float | None:
    name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else ""
    return next((flops for key, flops in PEAK_FLOPS.items() if key in name), None)


def peak_bytes(world: gpt.World, work: Callable[[], object]) -> int:
    """The most tensor memory that `work` holds at once, beyond what was held before it."""
    if world.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with _quiet_stderr(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


@contextlib.contextmanager
def _quiet_stderr() -> Iterator[None]:
    """The profiler's C++ side announces each start and stop."""
    saved = os.dup(2)
    with Path(os.devnull).open("w") as sink:
        os.dup2(sink.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def time_in_turn(world: gpt.World, rivals: Sequence[Callable[[], object]], repeats: int) -> list[list[float]]:
    """Seconds for each rival, after one untimed turn. They alternate, so that a busy moment hurts all alike."""
    seconds: list[list[float]] = [[] for _ in rivals]
    for _ in range(repeats + 1):
        for rival, times in zip(rivals, seconds):
            start = world.now()
            rival()
            times.append(world.now() - start)
    return [times[1:] for times in seconds]


def summarise(world: gpt.World, seconds: Sequence[float], flops: float = 0, memory: int | None = None) -> gpt.Json:
    median, peak = statistics.median(seconds), peak_flops(world)
    return {
        "median_ms": round(1000 * median, 3),
        "spread_ms": round(1000 * (max(seconds) - min(seconds)), 3),
        "peak_mb": None if memory is None else round(memory / 1e6, 1),
        "share_of_peak": round(flops / median / peak, 3) if peak and flops and median else None,
    }


def report(args: argparse.Namespace, world: gpt.World, rows: list[gpt.Json], **figures: object) -> None:
    machine = gpt.describe_machine(world, Path(gpt.script_path()).read_bytes())
    if args.json:
        print_json({"machine": machine, "rows": rows, **figures})
        return
    print("{device}, {processes} process(es) of {threads} thread(s), torch {torch}".format(**machine))
    columns = [key for key in rows[0] if any(row.get(key) is not None for row in rows)]
    print(format_table(columns, ([row.get(key) for key in columns] for row in rows)))
    for name, figure in figures.items():
        print(f"{name}: {figure}")
