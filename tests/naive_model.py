"""The recipes' formulas written out a position and a head at a time, sharing no code with the script."""

import torch


def unit(x):
    return x / x.square().mean().sqrt()


def rotated(cfg, x, position):
    half, out = (cfg.rope_dims or len(x)) // 2, x.clone()
    for i in range(half):
        angle = torch.tensor(position * cfg.rope_base ** (-i / half))
        out[i], out[i + half] = (
            x[i] * angle.cos() + x[i + half] * angle.sin(),
            x[i + half] * angle.cos() - x[i] * angle.sin(),
        )
    return out


def inputs(cfg, w, tokens, starts):
    rows, out = [], []
    table = w["embed.table.weight"] * (w["embed.scale"] if cfg.embed_scale_enabled else 1)
    for t, token in enumerate(tokens):
        e = table[token]
        if cfg.smear_gate_enabled and t and token != 1:
            gain, gate = w["embed.smear_gate"][0], w["embed.smear_gate"][1:]
            e = e + gain * torch.sigmoid(gate @ e[: cfg.gate_window]) * table[tokens[t - 1]]
        if cfg.bigram_vocab_size:
            last = cfg.bigram_vocab_size - 1
            h = last if starts[t] == t else ((36313 * token) ^ (27191 * tokens[t - 1])) % last
            e = e + w["embed.bigram.scale"] * (w["embed.bigram.project.weight"] @ w["embed.bigram.table.weight"][h])
        rows.append(unit(e))
        g = w["embed.smear"].sigmoid() if cfg.smear_enabled else 0
        out.append((1 - g) * rows[t] + g * (rows[t - 1] if starts[t] < t else 0))
    return torch.stack(out)


def attention(cfg, w, layer, n, tokens, starts):
    p, width = f"blocks.{layer}.attn.", cfg.model_dim // cfg.num_heads
    q, k, v = (n @ w[f"{p}{name}.weight"].T for name in "qkv")
    if cfg.ve_enabled and layer in cfg.ve_layers:
        extra = w["value_embed.table.weight"][tokens] @ w["value_embed.project.weight"].T
        v = v + w[p + "value_scale"] * w["value_embed.scale"] * extra
    q, k, v = (x.view(len(n), -1, width) for x in (q, k, v))
    keys = torch.stack([torch.stack([rotated(cfg, unit(head), t) for head in k[t]]) for t in range(len(n))])
    out = torch.zeros_like(q)
    for t in range(len(n)):
        first = max(starts[t], t - cfg.window_attn_size if layer in cfg.window_attn_layers else 0)
        for head in range(cfg.num_heads):
            group = head // (cfg.num_heads // cfg.num_kv_heads)
            query, turned = rotated(cfg, unit(q[t, head]), t), cfg.rope_dims or width
            query[:turned] *= w[p + "q_gain"][head, 0]
            query[turned:] *= w[p + "q_gain"][head, 1 if cfg.split_q_gain else 0]
            y = (keys[first : t + 1, group] @ query / width**0.5).softmax(0) @ v[first : t + 1, group]
            if layer >= cfg.num_layers - cfg.xsa_last_n:
                own = v[t, group] / v[t, group].norm()
                y = y - (y @ own) * own
            if cfg.sparse_attn_gate_enabled:
                y = y * torch.sigmoid(cfg.sparse_attn_gate_scale * w[p + "gate"][head] @ n[t, : cfg.gate_window])
            out[t, head] = y
    return out.flatten(1) @ w[p + "out.weight"].T


def dense(w, p, streams):
    """`streams` [sources, T, D] has the present one first."""
    out = []
    for here in streams.unbind(1):
        z = w[p + "read.weight"] @ unit(here[0])
        c = w[p + "choose"] @ (z * (1 + torch.erf(z / 2**0.5)) / 2) + w[p + "bias"]
        out.append(here[0] + w[p + "scale"] * unit(c @ here))
    return torch.stack(out)


def naive_logits(cfg, w, tokens, looped):
    starts = [max(s for s in range(t + 1) if s == 0 or (cfg.doc_mask and tokens[s] == 1)) for t in range(len(tokens))]
    segment = list(range(cfg.loop_start, cfg.loop_end + 1))
    order = list(range(cfg.num_layers))
    if looped and cfg.num_loops:
        order = order[: cfg.loop_start] + segment * (cfg.num_loops + 1) + order[cfg.loop_end + 1 :]
    x = x0 = inputs(cfg, w, tokens, starts)
    stack, second, encoders = [], None, len(order) // 2
    outputs = {}
    for j, layer in enumerate(order):
        p, c = f"blocks.{layer}.", (layer + 1) ** -0.5 if cfg.ln_scale else 1
        if cfg.loop_input_scaled and layer in segment:
            c /= (cfg.num_loops + 1) ** 0.5
        if cfg.parallel_start_layer and layer == cfg.parallel_start_layer:
            second = x
        if j >= encoders and stack:
            skip = w["skip_weights"][j - encoders] * stack.pop()
            g = w["skip_gates"][j - encoders].sigmoid() if cfg.skip_gates_enabled else None
            x = x + skip if g is None else g * x + (1 - g) * skip
        if cfg.loop_vectors_enabled and cfg.num_loops and layer == cfg.loop_start:
            x = x + w["loop_vectors"][order[:j].count(layer)]
        if cfg.dense_sources and j == len(order) - 1:
            x = dense(w, "dense_last.", torch.stack([x, x0, *(outputs[i] for i in sorted(cfg.dense_sources))]))
        u = w[p + "keep"] * x + w[p + "inject"] * x0
        a = w[p + "attn_scale"] * attention(cfg, w, layer, c * torch.vmap(unit)(u), tokens, starts)
        hidden = c * torch.vmap(unit)(u + a if second is None else second) @ w[p + "mlp.up.weight"].T
        silu, leaky = hidden / (1 + torch.exp(-hidden)), torch.maximum(hidden, cfg.negative_slope * hidden)
        m = w[p + "mlp_scale"] * ((silu if cfg.mlp_activation == "silu" else leaky) ** 2 @ w[p + "mlp.down.weight"].T)
        if second is None:
            x = u + a + m
        else:
            rho_a, p00, p10, rho_m, p01, p11 = w[p + "lanes"]
            x, second = rho_a * x + p00 * a + p10 * m, rho_m * second + p01 * a + p11 * m
        outputs[layer] = x
        if j < encoders:
            stack.append(x)
    x = x if second is None else (x + second) / 2
    if cfg.dense_sources:
        x = dense(w, "dense_head.", torch.stack([x, x0, *(outputs[i] for i in sorted(cfg.dense_sources))]))
    return 30 * torch.tanh(torch.vmap(unit)(x) @ w.get("head.weight", w["embed.table.weight"]).T / 30)
