"""CPU stand-ins for GPU attention kernels, with the real signatures, return types and refusals.

The maths is written out from the kernels' documented contract and shares nothing with the script.
"""

import contextlib
import itertools
import types

import torch


def naive(q, k, v, causal, left, right, starts):
    """On [tokens, heads, width]; `starts` is cu_seqlens. A window's ends are inclusive, and -1 is unbounded."""
    out, groups = [], q.size(1) // k.size(1)
    for a, b in itertools.pairwise(starts):
        ahead = torch.arange(b - a) - torch.arange(b - a)[:, None]
        hidden = (causal & (ahead > 0)) | ((left >= 0) & (-ahead > left)) | ((right >= 0) & (ahead > right))
        keys, values = (x[a:b].float().repeat_interleave(groups, 1) for x in (k, v))
        scores = torch.einsum("ihe,jhe->hij", q[a:b].float(), keys) / q.size(-1) ** 0.5
        out.append(torch.einsum("hij,jhe->ihe", scores.masked_fill(hidden, -torch.inf).softmax(-1), values))
    return torch.cat(out).to(q.dtype).contiguous()


def make_kernel(q, k, v, cu_seqlens, longest, causal, left, right):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.bfloat16, torch.float16), "only fp16 and bf16"
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    if cu_seqlens is None:
        starts = range(0, q.size(0) * q.size(1) + 1, q.size(1))
        return lambda *qkv: naive(*(x.flatten(0, 1) for x in qkv), causal, left, right, starts).view(q.shape)
    assert q.ndim == 3 and cu_seqlens.dtype == torch.int32 and cu_seqlens.diff().max() <= longest
    starts = cu_seqlens.unique().tolist()
    return lambda *qkv: naive(*qkv, causal, left, right, starts)


def run_kernel(q, k, v, *rest):
    return make_kernel(q, k, v, *rest)(q, k, v)


def run_backward(grad, q, k, v, *rest):
    # Inside an operator autograd is switched off, but torch.func brings its own.
    return [x.contiguous() for x in torch.func.vjp(make_kernel(q, k, v, *rest), q, k, v)[1](grad)]


ARGUMENTS = "Tensor q, Tensor k, Tensor v, Tensor? cu, SymInt longest, bool causal, int left, int right"
forward_op = torch.library.custom_op("stand_in::fwd", run_kernel, mutates_args=(), schema=f"({ARGUMENTS}) -> Tensor")
backward_op = torch.library.custom_op(
    "stand_in::bwd", run_backward, mutates_args=(), schema=f"(Tensor grad, {ARGUMENTS}) -> Tensor[]"
)
forward_op.register_fake(lambda q, *_: q.new_empty(q.shape))
backward_op.register_fake(lambda grad, q, k, v, *_: [x.new_empty(x.shape) for x in (q, k, v)])


class Kernel(torch.autograd.Function):
    """As in the real packages: an autograd function around opaque operators, which takes both lists of bounds."""

    @staticmethod
    def forward(ctx, q, k, v, cu, cu_keys, longest, causal, left, right):
        ctx.save_for_backward(q, k, v, cu)
        ctx.rest = longest, causal, left, right
        return forward_op(q, k, v, cu, longest, causal, left, right)

    @staticmethod
    def backward(ctx, grad):
        return *backward_op(grad, *ctx.saved_tensors, *ctx.rest), None, None, None, None, None, None


def flash_attention_2():
    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0):
        assert not dropout_p and softmax_scale is None
        return Kernel.apply(q, k, v, None, None, 0, causal, *window_size)

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        assert not dropout_p and softmax_scale is None
        return Kernel.apply(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, causal, *window_size)

    return types.SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func)


def flash_attention_3(returns_pair=False, has_window=True):
    """Builds before July 2025 return (out, lse), and a build can leave the window out."""

    def call(q, k, v, cu, cu_keys, longest, causal, window_size):
        out = Kernel.apply(q, k, v, cu, cu_keys, longest, causal, *(window_size if has_window else (-1, -1)))
        return (out, out.new_zeros(1)) if returns_pair else out

    def flash_attn_func(
        q, k, v, softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None,
        window_size=(-1, -1), attention_chunk=0, softcap=0.0,
    ):  # fmt: skip
        assert softmax_scale is None and qv is None
        return call(q, k, v, None, None, 0, causal, window_size)

    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None,
        softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1),
    ):  # fmt: skip
        assert seqused_q is None and softmax_scale is None and qv is None
        return call(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, causal, window_size)

    return types.SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func)


@contextlib.contextmanager
def torch_flash_kernel():
    """Give torch's CUDA-only operator a CPU body. Its schema, shape rules and autograd formula stay the real ones."""

    def reach(options):
        return [-1 if options.get(key) is None else options[key] for key in ("window_size_left", "window_size_right")]

    def forward(q, k, v, cu, _, longest, __, dropout, causal, debug, **options):
        sums = torch.zeros((q.size(0), q.size(2), q.size(1)) if cu is None else (q.size(1), q.size(0)))
        state = torch.zeros(2, dtype=torch.uint64), torch.zeros((), dtype=torch.uint64)
        return run_kernel(q, k, v, cu, longest, causal, *reach(options)), sums, *state, q.new_zeros(0)

    def backward(grad, q, k, v, out, sums, cu, _, longest, __, dropout, causal, state, unused, **options):
        return tuple(run_backward(grad, q, k, v, cu, longest, causal, *reach(options)))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield
