"""Let Inductor lower graphs for the pretend device.

Dynamo, AOTAutograd and Inductor run for real, and so does the Python wrapper that Inductor writes. Only its Triton
kernels are not built: launching one is noted instead.
"""

import functools
import re
import types
from dataclasses import dataclass

import torch
import torch._dynamo.repro.after_aot
import torch._functorch.aot_autograd
import torch._inductor.compile_fx
import traffic
from cost import Launch
from device import DEVICE
from machine import returning
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering

KERNELS = {}  # By name, those of the graph that is being lowered.


@dataclass
class Kernel:
    """A Triton kernel that Inductor wrote."""

    label: str
    bytes: int
    name: str = ""
    source: str = ""
    dynamic: bool = False  # Then `bytes` holds for the shapes that it was compiled at, which are its first launch's.
    first_size: int = 0

    def run(self, *arguments, **_):
        moved = self.bytes
        if self.dynamic:
            size = sum(tensor.nbytes for tensor in arguments if isinstance(tensor, torch.Tensor))
            self.first_size = self.first_size or size
            moved = self.bytes * size // self.first_size
        DEVICE.launches.append(Launch("memory", self.label, moved, kernel=self))


def install():
    avoid_the_device()
    skip_descriptions()
    wrap(torch._inductor.compile_fx, "compile_fx", compile_with_own_fakes)
    wrap(torch._functorch.aot_autograd, "prepare_aot_module_simplified", lower_backward_at_once)
    wrap(UniformValueConstantFolder, "run", fold_on_the_host)
    wrap(TritonScheduling, "define_kernel", define_and_measure)
    AsyncCompile.triton = load_kernel
    GraphLowering.compile_to_module = load_wrapper


def wrap(owner, name, wrapper):
    """Replace a function by `wrapper`, which gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def avoid_the_device():
    config.compile_threads = 1
    config.fx_graph_cache = False
    config.shape_padding = False  # It decides by timing products.
    torch._functorch.config.enable_autograd_cache = False
    torch._functorch.config.graphsafe_rng_functionalization = False  # It copies the device's generator.
    torch._inductor.output_code.align_inputs_from_check_idxs = lambda call, *_, **__: call  # It reads addresses.
    torch._inductor.compile_fx._warn_tf32_disabled = returning(None)


def skip_descriptions():
    """These only describe a graph for logs, and slowly."""
    GraphLowering.count_bytes = returning((0, [], []))
    torch.fx.GraphModule.print_readable = returning("")
    torch._dynamo.repro.after_aot.save_graph_repro = returning(None)


def compile_with_own_fakes(compile_fx, graph, inputs, *args, **kwargs):
    """The compiler expects real example inputs, and refuses fake ones of another mode than its own."""
    context = torch._guards.TracingContext.get()

    def convert(tensor):
        shapes = context.tensor_to_context[tensor]
        return context.fake_mode.from_tensor(tensor, symbolic_context=shapes, source=shapes.tensor_source)

    return compile_fx(graph, [convert(x) if DEVICE.owns(x) else x for x in inputs], *args, **kwargs)


def lower_backward_at_once(prepare, *args, **kwargs):
    """While the device has stepped aside. torch 2.9.1 has no setting for this."""
    return prepare(*args, **kwargs | {"force_non_lazy_backward_lowering": True})


class OnHost(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = [torch.device("cpu") if isinstance(arg, torch.device) else arg for arg in args]
        kwargs = {key: "cpu" if key == "device" else value for key, value in (kwargs or {}).items()}
        return function(*args, **kwargs)


def fold_on_the_host(run, folder):
    """Constant folding makes real tensors of one element. They may as well be on the CPU."""
    with OnHost():
        return run(folder)


def define_and_measure(define_kernel, scheduling, source, schedule, kernel):
    name = define_kernel(scheduling, source, schedule, kernel)
    nodes = [node for node in schedule if hasattr(node, "read_writes")]
    reads, writes = traffic.reads_and_writes(nodes, kernel)
    extent = "x".join(str(traffic.concrete(size)) for size in kernel.numels.values())
    label = f"{name[:10]} {extent} [{megabytes(reads)}] -> [{megabytes(writes)}] {functions_behind(nodes)}"
    dynamic = any(getattr(size, "free_symbols", None) for size in kernel.numels.values())
    KERNELS[name] = Kernel(label, sum(reads) + sum(writes), name, dynamic=dynamic)
    return name


def megabytes(sizes):
    return ",".join(f"{size / 1e6:.0f}" for size in sizes if size > 2e6)


def functions_behind(nodes):
    """The innermost Python function of each operation that was fused into a kernel."""
    stacks = {origin.meta.get("stack_trace") or "" for node in nodes for origin in node.node.get_origins()}
    return ",".join(sorted({name for stack in stacks for name in re.findall(r", in (\w+)", stack)[-1:]}))


def load_kernel(_, name, source, device_str="cuda"):
    if name not in KERNELS:
        raise NotImplementedError(f"cannot count the bytes of {name}; make it a torch.library.custom_op")
    KERNELS[name].source = source
    return KERNELS[name]


def load_wrapper(graph):
    """The module that Inductor writes for a graph, with the helpers that would touch the device replaced."""
    KERNELS.clear()
    code = graph.codegen()[0].value
    graph.cache_key, graph.cache_path, graph.cache_linemap = "", "", []
    module = types.ModuleType("wrapper")
    vars(module).update(graph.constants)
    exec(code, vars(module))
    module.get_raw_stream = returning(0)
    module.assert_alignment = returning(None)
    module.empty_strided_cuda = allocate
    module.reinterpret_tensor = reinterpret
    return module


def allocate(shape, strides, dtype):
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda:0")


def reinterpret(tensor, shape, strides, offset=0):
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
