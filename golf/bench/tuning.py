"""`golf doctor --tune`: each setting runs in a process of its own, so a kernel that crashes costs only its turn."""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

import torch

from golf import inside as gpt
from golf.errors import UserError
from golf.launch.start import launcher


def bench_in_subprocess(
    words: Sequence[str], env: Mapping[str, str], processes: int = 1, timeout: float = 900
) -> gpt.Json:
    command = [*launcher({}, processes), "-m", "golf", "bench", *words, "--json"]
    with subprocess.Popen(
        command, env={**os.environ, **env}, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # Not a kill: torchrun must get the chance to end its workers.
            raise UserError(f"`golf bench {words[0]}` did not finish in {timeout:.0f} s") from None
    if process.returncode:
        raise UserError((errors.strip() or f"exit status {process.returncode}").splitlines()[-1])
    return json.loads(output[output.index("{\n") :])  # NCCL may print its version first.


def candidates(job: gpt.Job) -> list[dict[str, str]]:
    """The fastest back end with and without the fused MLP, then each other GPU back end."""
    cfg, device = dataclasses.replace(job.cfg, compile=False), job.world.device
    working = [name for name in gpt.BACKENDS if not gpt.probe_backend(name, cfg, device)]
    backends = [name for name in working if name != "chunked"] or working
    fused = [{"ATTENTION": backends[0], "FUSED_MLP": "1"}] if device.type == "cuda" else []
    return [{"ATTENTION": name, "FUSED_MLP": "0"} for name in backends] + fused


def tune(job: gpt.Job) -> gpt.Json:
    ranks, trials = torch.cuda.device_count() or 1, list[gpt.Json]()
    for env in candidates(job):
        settings = " ".join(f"{name}={value}" for name, value in env.items())
        print(f"timing {settings}", file=sys.stderr)
        try:
            times = bench_in_subprocess(["layout", "--ranks", str(ranks)], env)["step_ms"]
            trials += [
                {"settings": f"{settings} MIX_LAYOUT={name}", "step_ms": ms, "error": None}
                for name, ms in times.items()
            ]
        except UserError as error:
            trials.append({"settings": settings, "step_ms": None, "error": str(error)})
    timed = sorted((trial for trial in trials if not trial["error"]), key=lambda trial: trial["step_ms"])
    return {"trials": trials, "fastest": timed[0]["settings"] if timed else None}
