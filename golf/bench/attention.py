"""Time every attention back end that works here against dense-mask SDPA, forward and backward.

Head counts, head width and the window come from the script's variables. Documents are about 900 tokens long.
"""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Iterator

import torch

from golf import inside as gpt
from golf.bench.timing import add_timing_arguments, peak_bytes, recipe_job, report, summarise, time_in_turn
from golf.bench.workload import BOS_ID, DOCUMENT_TOKENS
from golf.console import positive

LONGEST_DENSE = 16384  # Past this, the mask alone takes gigabytes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--lengths", type=positive, nargs="+", default=[2048, 6144], help="default: 2048 6144")
    parser.add_argument("--window-only", action="store_true", help="time only a window without documents")
    add_timing_arguments(parser, repeats=5)


def forward_and_backward(
    attend: gpt.Attend, inputs: list[torch.Tensor], window: int, bounds: torch.Tensor | None
) -> None:
    q, k, v = inputs
    out = attend(q, k, v, window, bounds)
    torch.autograd.grad(out, inputs, torch.ones_like(out))


def time_case(job: gpt.Job, backends: dict[str, gpt.Attend], case: gpt.Json, repeats: int) -> Iterator[gpt.Json]:
    cfg, world, length, window = job.cfg, job.world, case["length"], case["window"]
    rows = max(1, 24576 // length) if world.device.type == "cuda" else 1  # Enough to fill a GPU.
    shapes = [(rows, length, heads, cfg._head_dim) for heads in (cfg.num_heads, cfg.num_kv_heads, cfg.num_kv_heads)]
    dtype = getattr(torch, cfg.compute_dtype)
    inputs = [torch.randn(shape, dtype=dtype, device=world.device, requires_grad=True) for shape in shapes]
    tokens = torch.from_numpy(gpt.random_tokens(cfg, BOS_ID, rows * length, rows * length // DOCUMENT_TOKENS))
    bounds = gpt.document_bounds(tokens.view(rows, length), BOS_ID).to(world.device) if case["documents"] else None
    backends = ({"dense": gpt.attend_dense} if length <= LONGEST_DENSE else {}) | backends
    rivals = [functools.partial(forward_and_backward, attend, inputs, window, bounds) for attend in backends.values()]
    reach = min(window or length, length)
    flops = 0 if case["documents"] else 12 * rows * length * reach * (1 - reach / (2 * length)) * cfg.model_dim
    timed = {
        name: summarise(world, seconds, flops, peak_bytes(world, rival))
        for name, rival, seconds in zip(backends, rivals, time_in_turn(world, rivals, repeats))
    }
    for name, figures in timed.items():
        speedup = round(timed["dense"]["median_ms"] / figures["median_ms"], 2) if "dense" in timed else None
        yield case | {"backend": name} | figures | {"speedup": speedup}


def run(args: argparse.Namespace) -> int:
    job = recipe_job()
    probed = dataclasses.replace(job.cfg, doc_mask=True, compile=False)
    backends = {
        name: load() for name, load in gpt.BACKENDS.items() if not gpt.probe_backend(name, probed, job.world.device)
    }
    size = job.cfg.window_attn_size
    kinds = [(size, False)] if args.window_only else list(itertools.product((0, size), (False, True)))
    cases = [{"length": n, "window": window, "documents": masked} for n in args.lengths for window, masked in kinds]
    report(args, job.world, [row for case in cases for row in time_case(job, backends, case, args.repeats)])
    return 0
