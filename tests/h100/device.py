"""A CUDA device that computes nothing. Its tensors are fake, and it keeps account of launches and memory."""

import contextlib
import warnings
import weakref

import operators
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten


class SharedFakeMode(FakeTensorMode):
    def __deepcopy__(self, memo):
        """A copy of a model stays on the same device."""
        return self


class Memory:
    """The bytes that the live tensors would take."""

    def __init__(self):
        self.storages = weakref.WeakSet()
        self.live = 0
        self.peak = 0

    def hold(self, tensor):
        storage = tensor.untyped_storage()
        if storage not in self.storages:
            self.storages.add(storage)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self.release, storage.nbytes())

    def release(self, size):
        self.live -= size

    def reset_peak(self):
        self.peak = self.live


class Device(TorchDispatchMode):
    """While it is entered, operators on the host run for real, and those on "cuda" are only noted."""

    def __init__(self):
        super().__init__()
        self.fake_mode = SharedFakeMode(allow_non_fake_inputs=True)
        self.memory = Memory()
        self.launches = []
        self.uploads = weakref.WeakKeyDictionary()  # By storage: the integers that the host sent there.

    @classmethod
    def ignore_compile_internals(cls):
        """Step aside while torch.compile compiles, and come back for the code that it wrote."""
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        destination = torch.device(kwargs.get("device") or "meta").type
        if destination != "cuda" and not any(map(self.owns, operators.tensors_in(args, kwargs))):
            return operator(*args, **kwargs)
        if operator is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()  # The host reads every value as 1.
        if operator is aten._to_copy.default and destination == "cpu":
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        uploads = operator is aten._to_copy.default and not self.owns(args[0])
        inputs = [args[0].to("meta")] if uploads else args  # torch 2.9.1 would copy real values to a real device.
        with self.fake_mode:
            result = operator(*inputs, **kwargs)
        self.note(operator, args, kwargs, result)
        return result

    def owns(self, tensor):
        return isinstance(tensor, FakeTensor) and tensor.fake_mode is self.fake_mode

    def note(self, operator, args, kwargs, result):
        for tensor in filter(self.owns, operators.tensors_in(result)):
            self.memory.hold(tensor)
        if operator is aten._to_copy.default and not self.owns(args[0]):
            if not result.is_floating_point():
                self.uploads[result.untyped_storage()] = args[0].clone()
        elif launch := operators.describe(operator, args, kwargs, result, self.values_of):
            self.launches.append(launch)

    def values_of(self, tensor):
        """The integers in a tensor that the host sent, or in a view of one."""
        sent = self.uploads.get(tensor.untyped_storage())
        if sent is None:
            raise NotImplementedError("attention can be priced only from bounds that the host sends to the device")
        return sent.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).tolist()

    @contextlib.contextmanager
    def recording(self):
        """Yield the list of what is launched inside."""
        self.launches = []
        yield self.launches
        self.launches = []


DEVICE = Device()


def move_module(module, device):
    """`Module.to`, which for fake tensors would untie tied weights."""
    moved = {id(weight): torch.nn.Parameter(weight.to(device), weight.requires_grad) for weight in module.parameters()}
    for weight in module.parameters():
        vars(moved[id(weight)]).update({"declared": weight.declared} if hasattr(weight, "declared") else {})
    moved |= {id(buffer): buffer.to(device) for buffer in module.buffers()}
    tables = [table for part in module.modules() for table in (part._parameters, part._buffers)]
    for table in tables:
        table.update({name: moved[id(tensor)] for name, tensor in table.items() if tensor is not None})
    return module


@contextlib.contextmanager
def attached():
    torch.nn.Module.to = move_module
    torch._C._set_only_lift_cpu_tensors(True)  # Else torch.tensor(..., device="cuda") goes round the mode.
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")  # `copy.deepcopy` does.
    with DEVICE:
        yield
