"""The bytes and FLOPs of an operator: torch's, FlashAttention's, or one of the script's own kernels."""

import itertools

import cost
import torch
from cost import Launch
from torch.utils._pytree import tree_leaves

PRODUCTS = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}  # The place of the left factor.
ATTENTION = {  # The name of the bounds, the name of the window, and the speed over FlashAttention 3's.
    "fa3::forward": ("bounds", "window", 1),
    "fa3::backward": ("bounds", "window", 1),
    "aten::_flash_attention_forward": ("cum_seq_q", "window_size_left", cost.FA2_OVER_FA3),
    "aten::_flash_attention_backward": ("cum_seq_q", "window_size_left", cost.FA2_OVER_FA3),
}
NO_LAUNCH = {"aten::_unsafe_view", "aten::set_", "aten::resize_", "inductor::_reinterpret_tensor"}
FIRST_IS_NOT_READ = {"aten::copy_", "aten::fill_", "aten::zero_", "aten::zeros_like", "aten::new_zeros"}


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def size_of(*values):
    """The bytes of each tensor's own elements; of a broadcast one, at most its storage."""
    return sum(min(x.numel() * x.element_size(), x.untyped_storage().nbytes()) for x in tensors_in(values))


def shape_of(tensor):
    return "x".join(map(str, tensor.shape))


def describe(operator, args, kwargs, result, values_of):
    """The Launch of a call, or None if it launches nothing. `values_of` reads a tensor of bounds."""
    name = operator._schema.name
    if operator.is_view or operator.namespace == "prim" or name in NO_LAUNCH or "empty" in name.split("::")[1]:
        return None
    arguments = dict(zip((argument.name for argument in operator._schema.arguments), args)) | kwargs
    size = bytes_moved(operator, arguments, result)
    if name in ATTENTION:
        return describe_attention(name, arguments, size, values_of)
    if name in PRODUCTS:
        left, right = args[PRODUCTS[name] :][:2]
        return describe_product(name, left, right.size(-1), size)
    if operator.namespace == "golf" and name.endswith("_product"):
        left, right = tensors_in(args)[:2]
        return describe_product(name, left, right.size(0), size)  # Its right factor is [columns, depth].
    if not size:
        return None
    largest = max(tensors_in(args, result), key=torch.numel)
    return Launch("memory", f"{name} {shape_of(largest)}", size)


def bytes_moved(operator, arguments, result):
    inputs = [value for name, value in arguments.items() if name != "out" or operator.namespace != "aten"]
    if operator._schema.name in FIRST_IS_NOT_READ:
        return size_of(inputs[1:], result)
    if operator.namespace == "aten" and result is None:  # It works in place on lists, and returns none of them.
        result = [arguments.get(argument.name) for argument in operator._schema.arguments if argument.is_write]
    return size_of(inputs, result)


def describe_product(name, left, columns, size):
    depth = left.size(-1)
    rows = left.numel() // depth
    return Launch("product", f"{name} {rows}x{columns}x{depth}", size, 2 * rows * columns * depth)


def describe_attention(name, arguments, size, values_of):
    bounds_name, window_name, speed = ATTENTION[name]
    query, bounds = arguments["query"], arguments.get(bounds_name)
    window = max(0, arguments.get(window_name) or 0)
    if bounds is None:
        lengths = [query.size(1)] * query.size(0)
    else:
        lengths = [end - start for start, end in itertools.pairwise(values_of(bounds))]
    label = f"{name} {shape_of(query)}" + (f" window {window}" if window else "")
    width = query.size(-2) * query.size(-1)
    return cost.attention_launch(label, size, lengths, width, window, speed, backward="backward" in name)
