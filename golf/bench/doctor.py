"""Tell whether a machine is worth keeping: versions, attention, matrix and collective speed, disk, data, and the
steps that the clock will give. It reads the script's variables, and exits with 1 if it finds a fault.

On a GPU most of its time goes into compiling one training graph. COMPILE=0 skips that, and underestimates the steps.
"""

import argparse
import dataclasses
import importlib.metadata
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from golf import inside as gpt
from golf.bench.timing import local_job, peak_flops, recipe_job, time_in_turn
from golf.bench.tuning import bench_in_subprocess, tune
from golf.bench.workload import Workload
from golf.console import FAULT, OK, WARNING, Finding, add_json_flag, format_table, has_fault, print_json
from golf.errors import user_errors
from golf.launch.environment import fa3_wheel, gpu_capabilities

COLUMNS = ("check", "status", "detail")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tune", action="store_true", help="also time each layout and kernel; takes minutes")
    add_json_flag(parser)


def check_versions(job: gpt.Job) -> Iterator[Finding]:
    yield Finding(
        "torch", OK if torch.__version__ >= "2.9.1" else FAULT, f"{torch.__version__}, Python {sys.version.split()[0]}"
    )
    for name in ("sentencepiece", "numba", "constriction"):
        try:
            yield Finding(name, OK, importlib.metadata.version(name))
        except importlib.metadata.PackageNotFoundError:
            yield Finding(name, FAULT, f"missing: pip install {name}")
    if job.world.device.type != "cuda":
        listed = gpu_capabilities(os.environ)
        yield Finding("gpu", FAULT if listed else WARNING, "torch cannot use the driver's GPUs" if listed else "none")


def fa3_advice() -> str:
    if wheel := fa3_wheel(torch.version.cuda):
        return f"Run: pip install --force-reinstall --no-deps {wheel}"
    return f"No wheel is known for CUDA {torch.version.cuda} here, so build it from source."


def check_attention(job: gpt.Job) -> Iterator[Finding]:
    cfg, device = dataclasses.replace(job.cfg, doc_mask=True), job.world.device
    hopper = gpt.generation(device) == 9
    for name in gpt.BACKENDS:
        fault = gpt.probe_backend(name, cfg, device)
        if fault and hopper and name == "fa3":
            yield Finding("attention fa3", FAULT, f"{fault}. {fa3_advice()}")
        else:
            yield Finding(f"attention {name}", "absent" if fault else OK, fault or "matches the reference")


def matrix_flops(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 1024
    with torch.cuda.device(device if device.type == "cuda" else -1):
        a = torch.randn(size, size, device=device, dtype=dtype)
        return 2 * size**3 / statistics.median(time_in_turn(gpt.World(device), [lambda: a @ a], 30)[0])


def judge_speeds(speeds: dict[str, float], peak: float | None) -> Iterator[Finding]:
    """A step waits for its slowest GPU, so one that lags its neighbours, or its data sheet, is a fault."""
    for device, flops in speeds.items():
        slow = flops < 0.9 * max(speeds.values()) or flops < 0.5 * (peak or 0)
        share = f", {flops / peak:.0%} of peak" if peak else ""
        yield Finding(f"matrix {device}", FAULT if slow else OK, f"{flops / 1e12:.2f} TFLOP/s{share}")


def check_matrices(job: gpt.Job) -> Iterator[Finding]:
    devices = [torch.device("cuda", i) for i in range(torch.cuda.device_count())] or [job.world.device]
    speeds = {str(device): matrix_flops(device, getattr(torch, job.cfg.compute_dtype)) for device in devices}
    yield from judge_speeds(speeds, peak_flops(job.world))


def check_collectives(job: gpt.Job) -> Iterator[Finding]:
    if (gpus := torch.cuda.device_count()) > 1:
        rows = bench_in_subprocess(["comm"], {}, processes=gpus, timeout=120)["rows"]
        for row in {row["collective"]: row for row in rows}.values():  # The largest message of each kind.
            detail = f"{row['bus_gb_s']} GB/s at {row['mb']} MB"
            yield Finding(row["collective"], OK if row["median_ms"] < 1 else WARNING, detail)


def check_disk(job: gpt.Job) -> Iterator[Finding]:
    Path(job.cfg.out_dir).mkdir(parents=True, exist_ok=True)
    free, size = shutil.disk_usage(job.cfg.out_dir).free, 2**25
    with tempfile.TemporaryDirectory(dir=job.cfg.out_dir) as folder:
        content, start = os.urandom(size), time.perf_counter()
        gpt.write_atomically(Path(folder, "probe"), content)
        speed = size / (time.perf_counter() - start)
    yield Finding("disk", OK if free > 2e9 else WARNING, f"{free / 1e9:.1f} GB free, writes {speed / 1e6:.0f} MB/s")


def check_data(job: gpt.Job) -> Iterator[Finding]:
    if not job.cfg.data_path and not gpt.find_data(job.cfg).exists():
        yield Finding("data", WARNING, "none yet; ./run.sh or `golf data fetch` gets it")
        return
    data = gpt.Dataset(job.cfg, job.log)
    gpt.Loader(job.cfg, data)
    start = time.perf_counter()
    speed = data.training_tokens(data.train[-1]).nbytes / (time.perf_counter() - start)
    tokens = sum(data.lengths[path] for path in data.train)
    detail = f"{data.folder}: {tokens:,} training tokens, reads {speed / 1e6:.0f} MB/s"
    yield Finding("data", OK if speed > 5e7 or tokens < 1e8 else WARNING, detail)  # 8 H100s use about 20 MB/s.


def check_steps(_: gpt.Job) -> Iterator[Finding]:
    """Time one microbatch of the busiest rank and the optimiser, and scale by FLOPs to that rank's whole step."""
    workload, ranks = Workload(recipe_job()), torch.cuda.device_count() or 1
    cfg, flops = workload.job.cfg, workload.flops
    plan = max((gpt.plan_microbatches(cfg, rank, ranks) for rank in range(ranks)), key=flops)
    workload.microbatches = plan[-1:]
    time_in_turn(workload.job.world, [workload.step], 2)
    parts, clock = workload.parts[-1], min(cfg._loop_seconds, 600)
    rate = (parts["forward"] + parts["backward"]) / flops(plan[-1:])
    plain, looped = (rate * flops(plan, looped) + parts["optimiser"] for looped in (False, True))
    steps = clock * (cfg.enable_looping_at / plain + (1 - cfg.enable_looping_at) / looped)
    detail = (
        f"about {steps:.0f} of {cfg.recipe} in {clock:.0f} s on {ranks} device(s), {1000 * clock / steps:.0f} ms each"
    )
    yield Finding("steps", OK, detail)


CHECKS = (check_versions, check_attention, check_matrices, check_collectives, check_disk, check_data, check_steps)


def examine(job: gpt.Job) -> Iterator[Finding]:
    for check in CHECKS:
        try:
            yield from check(job)
        except user_errors(OSError, RuntimeError) as error:
            yield Finding(check.__name__.removeprefix("check_"), FAULT, gpt.explain(error) or str(error).split("\n")[0])


def run(args: argparse.Namespace) -> int:
    if not torch.cuda.is_available():
        os.environ.setdefault("RECIPE", "cpu")  # What run.sh would train here.
    job = local_job(os.environ)
    gpt.keep_compile_cache(job.cfg)
    findings = list(examine(job))
    keep = not has_fault(findings)
    rows = [(finding.check, finding.status, finding.message) for finding in findings]
    tuning = tune(job) if args.tune else None
    if args.json:
        print_json({"keep": keep, "findings": [dict(zip(COLUMNS, row)) for row in rows], "tuning": tuning})
        return int(not keep)
    print(format_table(COLUMNS, rows))
    if tuning:
        print("\n" + format_table(("settings", "step_ms", "error"), (trial.values() for trial in tuning["trials"])))
        print(f"fastest: {tuning['fastest']}")
    print("\nNo fault found." if keep else "\nMend the faults above, or rent another machine.")
    return int(not keep)
