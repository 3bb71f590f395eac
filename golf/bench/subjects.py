"""The models that `golf bench export` compresses, behind one interface: ours, and one that we did not train."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from golf import inside as gpt
from golf.data.tokenizers.decode import decoder_for
from golf.errors import UserError, require

DISTILGPT2 = "distilbert/distilgpt2"
MICROBATCH = 1024


@dataclasses.dataclass
class Subject:
    logits: Callable[[Tensor], Tensor]  # Final logits for tokens [B, T].
    weights: dict[str, Tensor]  # What is exported, by the names that the script gives its tensors.
    levels: gpt.Levels  # Those of each one's role.
    layers: dict[str, nn.Module]  # The projections among them.
    calibration: Tensor  # Training tokens [microbatches, B, T].
    held_out: Tensor  # Validation tokens, likewise.
    tables: Sequence[str] = ()  # The weights with a row for each token.

    def calibration_logits(self) -> Iterator[Tensor]:
        """A forward pass for each microbatch, in the type that training would use."""
        native = gpt.native_dtype() == "bfloat16"
        for tokens in self.calibration:
            with torch.autocast(tokens.device.type, torch.bfloat16, enabled=native):
                logits = self.logits(tokens)
            yield logits


def _microbatches(tokens: np.ndarray, count: int, length: int) -> Tensor:
    rows = max(1, MICROBATCH // length)
    if len(tokens) < count * rows * length:
        raise UserError(f"the data has too little text for {count} microbatches. Ask for fewer.")
    # Spread over the text, so that no few documents decide the result.
    starts = np.linspace(0, len(tokens) - length, count * rows).astype(int)
    return torch.from_numpy(tokens[starts[:, None] + np.arange(length)].astype(np.int64)).view(count, rows, length)


def _dataset(args: argparse.Namespace, stored: gpt.Json | None) -> tuple[gpt.Config, gpt.Dataset]:
    env = {"DATA_PATH": str(args.data or ""), "TOKENIZER_PATH": str(args.tokenizer or ""), "START_FROM": args.model}
    cfg = gpt.Config.from_env(env, stored)
    data = gpt.Dataset(cfg, gpt.Log(silent=True))
    if not data.train:
        raise UserError(f"{data.folder} has no training shards to calibrate on.")
    return cfg, data


def _own_model(args: argparse.Namespace, device: torch.device) -> Subject:
    model, tokenizer = gpt.load_model(args.model)
    cfg, data = _dataset(args, dataclasses.asdict(model.cfg))
    if tokenizer["sha256"] != data.tokenizer.sha256:
        raise UserError(f"{args.model} needs the tokenizer {tokenizer['name']}. Give its data with --data.")
    model.to(device)
    weights: dict[str, Tensor] = dict(model.named_parameters())
    layers = {f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, gpt.Linear)}
    if cfg.tie_embeddings:
        layers["embed.table.weight"] = layers.pop("head.weight")
    return Subject(
        lambda tokens: gpt.softcap(model(tokens), cfg.logit_softcap),
        weights,
        gpt.export_levels(model),
        dict(layers),
        _microbatches(data.training_tokens(data.train[0]), args.calibration_batches, cfg.train_seq_len).to(device),
        _microbatches(data.val, args.held_out_batches, cfg.train_seq_len).to(device),
        gpt.table_names(model),
    )


def _as_linear(parent: nn.Module, name: str) -> nn.Linear:
    """GPT-2 stores its matrices transposed, which would give the methods with a step per row the wrong rows."""
    old = getattr(parent, name)
    new = nn.Linear(*old.weight.shape)
    new.weight, new.bias = nn.Parameter(old.weight.detach().T.contiguous()), old.bias
    setattr(parent, name, new)
    return new


def _distilgpt2(args: argparse.Namespace, device: torch.device) -> Subject:
    transformers = require("transformers", "bench")
    _, data = _dataset(args, None)
    model = transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2).eval().requires_grad_(False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2, model_max_length=2**40)
    layers: dict[str, Any] = {}
    for i, block in enumerate(model.transformer.h):
        for part, name in (("attn", "c_attn"), ("attn", "c_proj"), ("mlp", "c_fc"), ("mlp", "c_proj")):
            layers[f"blocks.{i}.{part}.{name}.weight"] = _as_linear(getattr(block, part), name)
    model.to(device)
    decode = decoder_for(data.tokenizer_path)

    def retokenize(tokens: np.ndarray, count: int) -> Tensor:
        text = decode(tokens[: 16 * count * MICROBATCH].tolist()).decode(errors="replace")
        return _microbatches(np.array(tokenizer(text)["input_ids"]), count, MICROBATCH // 2).to(device)

    return Subject(
        lambda tokens: model(tokens, use_cache=False).logits,
        {name: layer.weight for name, layer in layers.items()},
        dict.fromkeys(layers, gpt.INT6_LEVELS),
        layers,
        retokenize(data.training_tokens(data.train[0]), args.calibration_batches),
        retokenize(data.val, args.held_out_batches),
    )


def load_subject(args: argparse.Namespace, device: torch.device) -> Subject:
    subject = (_distilgpt2 if args.model == "distilgpt2" else _own_model)(args, device)
    if args.blocks_only:
        subject.weights = {
            name: weight for name, weight in subject.weights.items() if subject.levels[name] == gpt.INT6_LEVELS
        }
        subject.layers = {name: layer for name, layer in subject.layers.items() if name in subject.weights}
    return subject
