"""FlashAttention 3's two calls, over the build that a kit has beside this file. See ../fa3_kit.py."""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

HERE = Path(__file__).parent
ctypes.CDLL(str(HERE / "libcudart.so.12"))
torch.ops.load_library(str(HERE / "fa3.so"))


def geometry(q, bounds, longest, window):
    options = {"softmax_scale": q.size(-1) ** -0.5, "is_causal": True}
    options |= {"window_size_left": window, "window_size_right": 0 if window >= 0 else -1}
    if bounds is not None:
        options |= {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return options


@torch.library.custom_op("fa3_kit::forward", mutates_args=())
def forward(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor | None, longest: int, window: int) -> tuple[Tensor, Tensor]:
    out, sums, *_ = torch.ops.flash_attn_3.fwd(q, k, v, num_splits=1, **geometry(q, bounds, longest, window))
    return out, sums


@torch.library.custom_op("fa3_kit::backward", mutates_args=())
def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor, bounds: Tensor | None, longest: int,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    grads = allocate_gradients(grad, q, k, v)
    torch.ops.flash_attn_3.bwd(grad.contiguous(), q, k, v, out, sums, *grads, **geometry(q, bounds, longest, window))
    return grads


def allocate_output(q, *_):
    return q.new_empty(q.shape), q.new_empty(*q.shape[:-3], q.size(-2), q.size(-3), dtype=torch.float32)


def allocate_gradients(grad, q, k, v, *_):
    return tuple(x.new_empty(x.shape) for x in (q, k, v))


def keep(ctx, inputs, output):
    q, k, v, bounds, *ctx.numbers = inputs
    ctx.save_for_backward(q, k, v, *output, bounds)


def gradients(ctx, grad, _):
    return *backward(grad, *ctx.saved_tensors, *ctx.numbers), None, None, None


forward.register_fake(allocate_output)
backward.register_fake(allocate_gradients)
forward.register_autograd(gradients, setup_context=keep)


def flash_attn_func(q, k, v, *, causal, window_size=(-1, -1)):
    assert causal
    return forward(q, k, v, None, 0, window_size[0])[0]


def flash_attn_varlen_func(q, k, v, bounds_q, bounds_k, longest_q, longest_k, *, causal, window_size=(-1, -1)):
    assert causal
    return forward(q, k, v, bounds_q, longest_q, window_size[0])[0]
