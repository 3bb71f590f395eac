"""The stock stack that `golf bench step` times beside ours: a transformers Qwen3 under torch.optim.Muon."""

import contextlib
from collections.abc import Sequence

import torch

from golf import inside as gpt
from golf.errors import require


class StockTrainer:
    """As many parameters and layer passes as ours, the same windows, and the same microbatches."""

    def __init__(self, job: gpt.Job) -> None:
        transformers, cfg = require("transformers", "bench"), job.cfg
        route = gpt.layer_route(cfg, looped=True)
        config = transformers.Qwen3Config(
            vocab_size=cfg.vocab_size,
            hidden_size=cfg.model_dim,
            intermediate_size=round(cfg._mlp_dim * 2 / 3 / 8) * 8,  # Its gated MLP has three matrices, ours two.
            num_hidden_layers=len(route),
            num_attention_heads=cfg.num_heads,
            num_key_value_heads=cfg.num_kv_heads,
            head_dim=cfg._head_dim,
            tie_word_embeddings=cfg.tie_embeddings,
            use_sliding_window=True,
            sliding_window=cfg.window_attn_size + 1,  # It counts keys, where we count the distance.
            layer_types=["sliding_attention" if gpt.layer_window(cfg, i) else "full_attention" for i in route],
            use_cache=False,
        )
        self.job, self.model = job, transformers.Qwen3ForCausalLM(config).to(job.world.device)
        self.forward = torch.compile(self.model, dynamic=False) if cfg.compile else self.model
        matrices = {weight for weight in self.model.model.layers.parameters() if weight.ndim == 2}
        self.optimizers = [
            torch.optim.Muon([w for w in self.model.parameters() if w in matrices], lr=cfg.matrix_lr),
            torch.optim.AdamW([w for w in self.model.parameters() if w not in matrices], fused=True),
        ]

    def step(self, batches: Sequence[gpt.Batch]) -> None:
        cfg, device = self.job.cfg, self.job.world.device
        narrow = cfg.compute_dtype == "bfloat16"
        for batch in batches:
            with torch.autocast(device.type, torch.bfloat16) if narrow else contextlib.nullcontext():
                loss = self.forward(batch.inputs, labels=batch.inputs).loss
            (loss * batch.inputs.numel() / cfg.train_batch_tokens).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), cfg.grad_clip_norm or float("inf"))
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
