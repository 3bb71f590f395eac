"""LoRA against its definition: a document at a time, adapters in hooks on the plain model, and AdamW by hand."""

import itertools
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import CONTENDER, FRONTIER, local_job, random_model, tiny_config

import train_gpt as gpt

SETTINGS = {
    "VOCAB_SIZE": 12, "NUM_LAYERS": 2, "LOOP_END": 0, "PARALLEL_START_LAYER": 1, "VE_LAYERS": 1, "EVAL_SEQ_LEN": 8,
    "EVAL_STRIDE": 3, "MIXER_ENABLED": 0, "TTT_CHUNK_SIZE": 3, "TTT_BATCH_SIZE": 3, "TTT_LORA_RANK": 4,
    "TTT_LORA_ALPHA": 6, "TTT_LORA_LR": 0.01, "TTT_BETA2": 0.8, "TTT_WEIGHT_DECAY": 5, "SEED": 3,
}  # fmt: skip
ROUTE = (0, 0, 1)  # The first layer runs twice, and has adapters for each time.
EDGES = (0, 5, 6, 30, 44)  # Of the documents: one has a single target, and two outgrow the context.


class Adapter:
    def __init__(self, cfg, module, width, scale, generator):
        self.module = module
        self.gain = scale * cfg.ttt_lora_alpha / cfg.ttt_lora_rank
        uniform = torch.rand(cfg.model_dim, cfg.ttt_lora_rank, generator=generator)
        self.down = ((2 * uniform - 1) / cfg.model_dim**0.5).requires_grad_()
        self.up = torch.zeros(cfg.ttt_lora_rank, width, requires_grad=True)


def fresh_adapters(cfg, model):
    """In the order in which a pass meets them, which is also that of their random draws."""
    sites = []
    for block in (model.blocks[layer] for layer in ROUTE):
        projections = [getattr(block.attn, name) for name in ("qkv" if cfg.ttt_k_lora else "qv")]
        sites += [(projection, len(projection.weight), 1) for projection in projections]
        sites += [(block.attn, cfg.model_dim, block.attn_scale), (block.mlp, cfg.model_dim, block.mlp_scale)]
    sites.append((model.head, cfg.vocab_size, 1))
    generator = torch.Generator().manual_seed(cfg.seed)
    return [Adapter(cfg, *site, generator) for site in sites]


def adapted_losses(model, adapters, tokens):
    waiting = iter(adapters)

    def correct(module, inputs, output):
        adapter = next(waiting)
        assert adapter.module is module
        return output + adapter.gain * (inputs[0] @ adapter.down @ adapter.up)

    with ExitStack() as hooks:
        for module in {adapter.module for adapter in adapters}:
            hooks.enter_context(module.register_forward_hook(correct))
        logits = model(tokens[None, :-1])[0]
    return F.cross_entropy(30 * torch.tanh(logits / 30), tokens[1:], reduction="none")


@torch.no_grad()
def adamw_step(cfg, weight, gradient, mean_square, step):
    """With no momentum."""
    mean_square += (1 - cfg.ttt_beta2) * (gradient**2 - mean_square)
    size = (mean_square / (1 - cfg.ttt_beta2**step)).sqrt()
    weight -= cfg.ttt_lora_lr * (cfg.ttt_weight_decay * weight + gradient / (size + 1e-10))


def document_losses(cfg, model, tokens):
    adapters = fresh_adapters(cfg, model)
    weights = [weight for adapter in adapters for weight in (adapter.down, adapter.up)]
    mean_squares = [torch.zeros_like(weight) for weight in weights]
    scored = []
    for step, first in enumerate(range(0, len(tokens) - 1, cfg.ttt_chunk_size), 1):
        end = first + cfg.ttt_chunk_size
        start = max(0, end - cfg.eval_seq_len)
        losses = adapted_losses(model, adapters, tokens[start : end + 1])[first - start :]
        scored.append(losses.detach())
        for state in zip(weights, torch.autograd.grad(losses.mean(), weights), mean_squares):
            adamw_step(cfg, *state, step)
    return torch.cat(scored)


@pytest.mark.parametrize(
    "recipe", [FRONTIER, CONTENDER | {"DENSE_SOURCES": 0, "TTT_K_LORA": 1}], ids=["frontier", "contender with keys"]
)
def test_lora_scores_each_chunk_and_then_takes_a_step_of_adamw_on_it(recipe):
    cfg = tiny_config(**recipe | SETTINGS)
    tokens = np.random.default_rng(0).integers(2, cfg.vocab_size, EDGES[-1] + 1)
    tokens[list(EDGES[:-1])] = 1
    documents = [torch.from_numpy(tokens[start : end + 1]) for start, end in itertools.pairwise(EDGES)]
    plain = random_model(cfg).eval().requires_grad_(False)
    expected = torch.cat([document_losses(cfg, plain, document) for document in documents])

    losses = gpt.target_losses(local_job(cfg), random_model(cfg), tokens, "lora")
    torch.testing.assert_close(losses, expected, atol=2e-4, rtol=0)
