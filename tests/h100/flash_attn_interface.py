"""Stands in for FlashAttention 3: two opaque operators that take, save and return what the real ones do."""

import torch

LIBRARY = torch.library.Library("fa3", "DEF")
LIBRARY.define("forward(Tensor query, Tensor key, Tensor value, Tensor? bounds, int window) -> (Tensor, Tensor)")
LIBRARY.define(
    "backward(Tensor grad, Tensor query, Tensor key, Tensor value, Tensor out, Tensor sums, Tensor? bounds, int window)"
    " -> (Tensor, Tensor, Tensor)"
)


@torch.library.register_fake("fa3::forward")
def allocate_output(query, key, value, bounds, window):
    torch._check(query.dtype == key.dtype == value.dtype != torch.float32, lambda: "FlashAttention needs 16 bits")
    torch._check(bounds is None or bounds.dtype == torch.int32, lambda: "FlashAttention needs int32 bounds")
    return query.new_empty(query.shape), query.new_empty(query.shape[:-1], dtype=torch.float32)


@torch.library.register_fake("fa3::backward")
def allocate_gradients(grad, query, key, value, *_):
    return tuple(x.new_empty(x.shape) for x in (query, key, value))


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, bounds, window):
        out, sums = torch.ops.fa3.forward(query, key, value, bounds, window)
        ctx.save_for_backward(query, key, value, out, sums, bounds)
        ctx.window = window
        return out

    @staticmethod
    def backward(ctx, grad):
        return *torch.ops.fa3.backward(grad, *ctx.saved_tensors, ctx.window), None, None


def flash_attn_func(q, k, v, *, causal, window_size):
    return Attend.apply(q, k, v, None, window_size[0])


def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, causal, window_size):
    return Attend.apply(q, k, v, cu_seqlens_q, window_size[0])
