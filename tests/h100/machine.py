"""Answer the questions that torch, Triton and the script ask of a machine with eight H100s."""

import contextlib
import ctypes
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
import triton
from torch._dynamo.device_interface import CudaInterface
from triton.backends.compiler import GPUTarget

RANKS = 8
TARGET = GPUTarget("cuda", 90, 32)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    total_memory=85_029_158_912,
    L2_cache_size=50 * 2**20,
    regs_per_multiprocessor=65536,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232_448,
    shared_memory_per_multiprocessor=233_472,
)
ANSWERS = {
    "get_device_properties": H100,
    "get_device_capability": (H100.major, H100.minor),
    "get_device_name": H100.name,
    "is_bf16_supported": True,
    "current_device": 0,
    "set_device": None,
    "synchronize": None,
}
COLLECTIVES = ("all_reduce", "reduce_scatter_tensor", "all_gather_into_tensor", "broadcast", "barrier")


def returning(value):
    return lambda *_, **__: value


def pretend():
    disarm_device_guard()
    describe_device()
    silence_network()


def disarm_device_guard():
    """Every operator enters a device guard, which calls the driver. CUDA gets the idle guard of "meta"."""
    cuda, meta = 1, 14  # In c10::DeviceType.
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libc10.so"))
    guards = (ctypes.c_void_p * (meta + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[cuda] = guards[meta]
    torch.autograd.set_multithreading_enabled(False)


def describe_device():
    for name, answer in ANSWERS.items():
        setattr(torch.cuda, name, returning(answer))
        setattr(CudaInterface, name, staticmethod(returning(answer)))
    CudaInterface.Worker.get_device_properties = staticmethod(returning(H100))
    CudaInterface.is_available = staticmethod(returning(True))
    torch.cuda._lazy_init = returning(None)
    torch.cuda._DeviceGuard = returning(contextlib.nullcontext())
    torch.cuda.get_rng_state = returning(torch.zeros(16, dtype=torch.uint8))
    torch.cuda.Event.record = torch.cuda.Event.synchronize = returning(None)
    torch.cuda.Event.elapsed_time = returning(1.0)
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.utils._triton.has_triton.cache_clear()
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=returning(TARGET)))


def silence_network():
    """Collectives move nothing, and every other rank sends the object that this one does."""

    def all_gather_object(objects, mine):
        objects[:] = [mine] * len(objects)

    for name in COLLECTIVES:
        setattr(dist, name, returning(SimpleNamespace(wait=returning(True))))
    dist.init_process_group = dist.broadcast_object_list = returning(None)
    dist.all_gather_object = all_gather_object


@contextlib.contextmanager
def as_rank(rank):
    """Yield the variables that torchrun gives a rank. Only in here is CUDA available: the compiler would call it."""
    with (
        mock.patch.multiple(torch.cuda, is_available=returning(True), device_count=returning(RANKS)),
        mock.patch.object(dist, "get_rank", returning(rank)),
    ):
        # Every rank gets device 0, so that they share their graphs.
        place = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(RANKS)}
        yield place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
