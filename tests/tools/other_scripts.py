"""Checkpoints and logs as the starter and the record write them, and their losses, with no code of the product."""

from pathlib import Path

import torch
from support import VOCAB

# Random weights in each script's layout, with 1,024 ids. Then what the tensors cannot tell, and that script's own mean
# loss in float32 on the first 128 targets of FineWeb's validation text.
CHECKPOINTS = Path(__file__).with_name("checkpoints")
OWN_LOSSES = {"starter": ([], 7.1167998), "record": (["ROPE_DIMS=8"], 7.1102633)}

STARTER = {"slope": 0.0, "rotated": 16, "route": [0, 1, 2]}
RECORD = {
    "slope": 0.5, "rotated": 16, "route": [0, 1, 2, 3, 4, 5, 3, 4, 5, 3, 4, 5, 6, 7, 8, 9, 10], "xsa_from": 0,
    "parallel_from": 8, "depth_scaled": True, "by_document": True,
}  # fmt: skip


def checkpoint(name):
    """With the vocabulary of the tests' data."""
    state = torch.load(CHECKPOINTS / f"{name}.pt", weights_only=True)
    return state | {"tok_emb.weight": state["tok_emb.weight"][:VOCAB].clone()}


def record_log(**settings):
    usual = {"caseops_enabled": False, "mlp_mult": 2.0, "model_dim": 32, "num_layers": 11, "ttt_lora_rank": 80}
    block = "".join(f"  {name}: {value}\n" for name, value in sorted((usual | settings).items()))
    return (
        f"Hyperparameters:\n{block}train_shards: 80\n"
        "10/20000 val_loss: 2.3480 val_bpb: 1.0729\n"
        "diagnostic pre-quantization post-ema val_loss:2.32218526 val_bpb:1.06105556 eval_time:9310ms\n"
        "Total submission size quantized+pergroup: 15942822 bytes\n"
        "diagnostic quantized val_loss:2.34043377 val_bpb:1.06939370 eval_time:10881ms\n"
    )


def unit(x):
    return x / x.square().mean(-1, keepdim=True).sqrt()


def turned(x, dims, base):
    """x [heads, T, E], with each pair (i, i + dims / 2) as a complex number."""
    half = dims // 2
    angles = torch.arange(x.size(1))[:, None] * base ** (-torch.arange(half).double() / half)
    pairs = torch.complex(x[..., :half], x[..., half:dims]) * torch.exp(-1j * angles)
    return torch.cat([pairs.real, pairs.imag, x[..., dims:]], -1)


def matrices(w, i):
    if "qo_bank" not in w:
        names = ["attn.c_q", "attn.c_k", "attn.c_v", "attn.proj", "mlp.fc", "mlp.proj"]
        return [w[f"blocks.{i}.{name}.weight"] for name in names]
    q, out = w["qo_bank"].chunk(2)
    k, v = w["kv_bank"].chunk(2)
    return [bank[i] for bank in (q, k, v, out, w["mlp_up_bank"], w["mlp_down_bank"])]


def attention(w, i, n, visible, how):
    gain = w[f"blocks.{i}.attn.q_gain"]
    *inward, out = matrices(w, i)[:4]
    q, k, v = ((n @ matrix.T).view(len(n), -1, n.size(1) // len(gain)).transpose(0, 1) for matrix in inward)
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    q, k = (turned(unit(x), how["rotated"], how.get("base", 10000)) for x in (q, k))
    scores = gain[:, None, None] * q @ k.mT / q.size(-1) ** 0.5
    y = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v
    if i >= how.get("xsa_from", 99):
        y = y - v * (y * v).sum(-1, keepdim=True) / v.square().sum(-1, keepdim=True)
    if (gate := w.get(f"blocks.{i}.attn.attn_gate_w")) is not None:
        y = y * torch.sigmoid(how.get("gate_scale", 0.5) * gate @ n[:, : gate.size(1)].T)[..., None]
    return w[f"blocks.{i}.attn_scale"] * (y.transpose(0, 1).flatten(1) @ out.T)


def mlp(w, i, n, how):
    up, down = matrices(w, i)[4:]
    z = n @ up.T
    return w[f"blocks.{i}.mlp_scale"] * (torch.where(z > 0, z, how["slope"] * z).square() @ down.T)


def their_losses(state, tokens, how):
    w = {name: tensor.double() for name, tensor in state.items()}
    inputs = tokens[:-1]
    documents = (inputs == 1).cumsum(0) * how.get("by_document", False)
    visible = (documents[:, None] == documents).tril()
    x = w["tok_emb.weight"][inputs]
    if "smear_lambda" in w:
        gate = w["smear_lambda"] * torch.sigmoid(x[1:, :12] @ w["smear_gate.weight"].T) * (inputs[1:, None] != 1)
        x = torch.cat([x[:1], x[1:] + gate * x[:-1]])
    x = x0 = unit(x)
    skips, second, encoders = [], None, len(how["route"]) // 2
    for depth, i in enumerate(how["route"]):
        if i == how.get("parallel_from"):
            second = x
        if depth >= encoders and skips:
            skip = w["skip_weights"][depth - encoders] * skips.pop()
            gate = w["skip_gates"][depth - encoders].sigmoid() if "skip_gates" in w else None
            x = x + skip if gate is None else gate * x + (1 - gate) * skip
        scale = (i + 1) ** -0.5 if how.get("depth_scaled") else 1
        mixed = w[f"blocks.{i}.resid_mix"][0] * x + w[f"blocks.{i}.resid_mix"][1] * x0
        a = attention(w, i, scale * unit(mixed), visible, how)
        m = mlp(w, i, scale * unit(mixed + a if second is None else second), how)
        if second is None:
            x = mixed + a + m
        else:
            r, p = w["parallel_resid_lambdas"][i], w["parallel_post_lambdas"][i]
            x, second = r[0] * x + p[0, 0] * a + p[1, 0] * m, r[1] * second + p[0, 1] * a + p[1, 1] * m
        if depth < encoders:
            skips.append(x)
    x = x if second is None else (x + second) / 2
    cap = how.get("cap", 30)
    logits = cap * torch.tanh(unit(x) @ w.get("lm_head.weight", w["tok_emb.weight"]).T / cap)
    return -logits.log_softmax(-1)[torch.arange(len(inputs)), tokens[1:]]
