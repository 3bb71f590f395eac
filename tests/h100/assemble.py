"""Assemble kernels that Inductor wrote to sm_90 machine code, and read their use of registers."""

import collections
import re
import subprocess
import tempfile
from typing import NamedTuple

import triton
from machine import returning
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers


class Usage(NamedTuple):
    stack_bytes: int  # A thread's. Registers that spill go there.
    registers: int


def heaviest(launches, count):
    """The kernels that take the most time in these launches. Graphs repeat a kernel under one label."""
    kernels = {launch.label: launch.kernel for launch in launches if launch.kernel}
    seconds = collections.Counter()
    for launch in launches:
        if launch.kernel:
            seconds[launch.label] += launch.seconds
    return [kernels[label] for label, _ in seconds.most_common(count)]


def usage_of(kernel):
    """That of the worst tile that Inductor would try, since only a device can tell which it would choose."""
    triton_helpers.set_driver_to_gpu = returning(None)
    with config.patch(use_static_cuda_launcher=False):
        tuner = getattr(PyCodeCache.load(kernel.source), kernel.name)
        return max(read_usage(tuner._precompile_config(tile).kernel.asm["cubin"]) for tile in tuner.configs)


def read_usage(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack_bytes = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()
    return Usage(int(stack_bytes), int(registers))
