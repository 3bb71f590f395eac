"""The bytes that a kernel written by Inductor must move: every element that it touches, once."""

import math
from collections import defaultdict

import numpy as np
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Identity

LARGE = 2e7  # Elements from which a buffer's addresses are worth sampling.
PERIOD = 1024  # Elements after which the pattern of a slice is taken to repeat.
SAMPLES = 16384


def concrete(size):
    """A size, at the value that it had when the graph was compiled if it is symbolic."""
    return int(V.graph.sizevars.shape_env.size_hint(size) if getattr(size, "free_symbols", None) else size)


def reads_and_writes(nodes, kernel):
    """The bytes read from each buffer and written to each. What a kernel makes and uses up stays in registers."""
    made = {access.name for node in nodes for access in node.read_writes.writes}
    unstored = V.graph.removed_buffers | kernel.removed_buffers
    reads = [access for node in nodes for access in node.read_writes.reads if access.name not in made]
    writes = [access for node in nodes for access in node.read_writes.writes if access.name not in unstored]
    return bytes_by_buffer(reads), bytes_by_buffer(writes)


def bytes_by_buffer(accesses):
    buffers = defaultdict(list)
    for access in dict.fromkeys(accesses):
        if isinstance(access, MemoryDep):
            buffers[access.name].append(access)
    sizes = [elements_touched(name, uses) * V.graph.get_dtype(name).itemsize for name, uses in buffers.items()]
    return sorted(sizes, reverse=True)


def elements_touched(name, accesses):
    whole = concrete(V.graph.get_numel(name))
    touched = min(whole, sum(map(elements_of, accesses)))
    if whole < LARGE or whole % PERIOD or any(access.is_indirect() or is_symbolic(access) for access in accesses):
        return touched
    return min(touched, distinct_elements(accesses))


def elements_of(access):
    """Inductor takes a gather or a scatter to touch its whole buffer, but each of its steps touches one element."""
    return concrete(math.prod(access.size) if access.is_indirect() else access.get_numel())


def is_symbolic(access):
    return not access.index.free_symbols <= set(access.var_names)


def distinct_elements(accesses):
    """Several reads of one slice of a wide activation cost that slice once."""
    generator = np.random.default_rng(0)
    addresses = np.concatenate([sample_addresses(access, generator) for access in accesses])
    return int(np.ptp(addresses) * len(np.unique(addresses % PERIOD)) / PERIOD)


def sample_addresses(access, generator):
    names = {str(name): generator.integers(concrete(size), size=SAMPLES) for name, size in access.ranges.items()}
    names["ModularIndexing"] = lambda x, step, count: x // step % count
    # An index prints as Python, which sympy's lambdify does not manage for Inductor's functions.
    return np.ravel(eval(str(access.index.replace(Identity, lambda x: x)), names))
