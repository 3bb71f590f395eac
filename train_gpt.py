"""Train a GPT against a wall clock, export it under a byte cap, and score the export.

    torchrun --standalone --nproc_per_node=8 train_gpt.py      # the challenge's setting
    RECIPE=frontier SEED=42 python train_gpt.py                # every knob is an environment variable
    python train_gpt.py --help                                 # lists them

To compete, read these five sections and stop:
    Config       the knobs and the recipes
    Model        what each weight is for, the forward pass, the loss that trains and the loss that scores
    Optimizer    sharded Muon and AdamW
    Schedule     the plan of a step, weight averaging
    Training     the step, its loop, and the outline of a run

To review a score, also read:
    Evaluation   bits per byte: plain, sliding, stream, test-time training, corrections
    Mixer        a small network that corrects the model from counts of the text so far
    Export       curvature, rounding, entropy coding, the artifact
    Attention    one contract over four back ends
    Kernels      faster forms of the model's operations, and the choice among them
    Data         shards, bytes per target, the loader, a step's microbatches
    Runtime      ranks and collectives, the log, files that survive a crash
    Clock        the training time, reports of steps
    Stages       train, export, reload, score

The rest decides no score:
    Checkpoints  signals, saving and restoring
    Settings     reading and checking the variables
    Rehearsal    all that is proved and measured before the clock starts
    Launch       the run's folder, resuming, errors

Shapes: B rows of a batch, T positions, D model width, H query heads, G key/value heads, E head width, V vocabulary.
"""

from __future__ import annotations

import abc
import ast
import bisect
import builtins
import copy
import difflib
import fcntl
import fnmatch
import functools
import gc
import hashlib
import importlib
import inspect
import io
import itertools
import json
import math
import os
import platform
import re
import shlex
import shutil
import signal
import statistics
import struct
import sys
import tempfile
import textwrap
import time
import uuid
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import Field, asdict, dataclass, field, fields, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

# The log and the record carry this text. Read after torch's slow import, it could hold an edit that never ran.
SOURCE = Path(__file__).read_bytes()

# ruff: noqa: E402
import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.checkpoint import checkpoint

# What programs may import and rely on. Everything else is yours to edit, and ours to change.
__all__ = ["Config", "UserError", "load_model", "main", "softcap"]

Json = dict[str, Any]
Weights = dict[str, Tensor]
Figures = dict[str, Tensor]  # Single numbers, by their names in the log.

# ---- Config ----------------------------------------------------------------------------------------------------------
# Each knob is declared once, with its scope, its base value and its range. The upper-cased name is its variable.
# Base values leave every optional part off. A recipe adds to them, so a plain run's value is WINDOW's if that has one.
# Give a new knob a base that changes nothing: files that were saved before it existed are read with that. A size,
# count or threshold of 0, or an empty list of layers, turns its part off.


def knob(
    scope: str, base: Any, low: float = -(2**62), high: float = 2**62, choices: Sequence[str] = (), needs: str = ""
) -> Any:
    """It has an effect if all of `needs` hold, each as `knob` (is on), `!knob` (is off), `knob=value` or `a|b`."""
    about = {"scope": scope, "base": base, "low": low, "high": high, "choices": choices, "needs": needs}
    return field(default=base, metadata=about)


def train_knob(base: Any, needs: str = "", **limits: Any) -> Any:
    """Like `maths_knob`, but only training reads it."""
    return knob("maths", base, needs=f"!start_from {needs}", **limits)


model_knob = functools.partial(knob, "model")  # Defines the network, so saved models carry it.
maths_knob = functools.partial(knob, "maths")  # Changes the result, so a resumed run must keep it.
eval_knob = functools.partial(knob, "evaluation")  # Changes only the score, so RESUME=1 can score again.
local_knob = functools.partial(knob, "local")  # Suits the run to a machine; changes rounding at most.
loop_knob = functools.partial(model_knob, needs="num_loops")
sgd_knob = functools.partial(eval_knob, needs="ttt_enabled ttt_mode=sgd")
lora_knob = functools.partial(eval_knob, needs="ttt_enabled ttt_mode=lora")
mixer_knob = functools.partial(eval_knob, needs="mixer_enabled")
WINDOWED = "!ttt_enabled|ttt_mode=sgd"  # LoRA has windows of its own.
GATED = "smear_gate_enabled|sparse_attn_gate_enabled"
MIXER_STAGES = (2048, 4096, 8192, 16384, 32768, 65536, 262144, 1048576)

# fmt: off
MODERN: Json = {  # What the leaderboard's later entries share.
    "negative_slope": 0.5, "ln_scale": True, "rope_dims": 16, "xsa_last_n": 11, "muon_wd": 0.04, "adam_wd": 0.04,
    "grad_clip_norm": 0.3, "ema_decay": 0.997,
}
WINDOW: Json = MODERN | {
    "train_seq_len_long": 6144, "num_gpus_long": 3, "window_attn_layers": (2, 4, 6, 8, 10), "ve_enabled": True,
    "bigram_vocab_size": 2816, "smear_enabled": True, "swa_enabled": True, "late_qat_threshold": 0.15,
    "iterations": 9000,
}
FRONTIER: Json = MODERN | {
    "mlp_mult": 4.0, "qk_gain_init": 5.0, "doc_mask": True, "num_loops": 2, "parallel_start_layer": 8,
    "skip_gates_enabled": True, "smear_gate_enabled": True, "sparse_attn_gate_enabled": True,
    "warmdown_frac": 0.85, "min_lr": 0.1, "ema_decay": 0.9965, "matrix_lr": 0.028, "muon_wd": 0.095,
    "muon_momentum": 0.97, "muon_row_normalize": True, "muon_polar_express": True, "tied_embed_lr": 0.03,
    "embed_wd": 0.085, "scalar_lr": 0.02, "adam_wd": 0.02, "beta2": 0.99, "export": "trellis",
    "gptq_reserve_ms": 4000, "eval_mode": "stream", "eval_seq_len": 2560, "ttt_mode": "lora",
    "train_row_len": 12288, "table_extra_bits": 2.0,
}
RECIPES: dict[str, Json] = {
    "window": WINDOW,
    "frontier": FRONTIER,
    "contender": FRONTIER | {
        "mlp_mult": 5.0, "train_seq_len": 3072, "eval_seq_len": 3072,
        "train_seq_schedule": ("1024@0.1", "2048@0.7"), "mlp_activation": "silu", "split_q_gain": True,
        "embed_scale_enabled": True, "muon_momentum": 0.99, "muon_momentum_cooled": 0.92, "loop_input_scaled": True,
        "adam_wd": 0.005, "dense_sources": (2, 5, 8), "dense_lr": 0.005, "loop_vectors_enabled": True,
        "gptq_calibration_batches": 256, "ttt_enabled": True, "mixer_enabled": True, "mixer_store": True,
        "mixer_learn_at": (*MIXER_STAGES, 4194304, 12582912), "mixer_recent_stages": 2,
    },
    "baseline": {
        "num_layers": 9, "mlp_mult": 2.0, "train_batch_tokens": 524288, "train_seq_len": 1024, "warmdown_iters": 1200,
        "matrix_lr": 0.04, "scalar_lr": 0.04, "tied_embed_lr": 0.05, "muon_momentum": 0.95,
        "muon_momentum_warmup_start": 0.85, "muon_momentum_warmup_steps": 500, "eval_mode": "plain",
        "eval_seq_len": 1024,
    },
    "cpu": WINDOW | {
        "num_layers": 4, "model_dim": 128, "num_heads": 2, "num_kv_heads": 1, "ve_layers": (2, 3), "ve_dim": 32,
        "bigram_dim": 32, "window_attn_layers": (1, 3), "window_attn_size": 64, "train_batch_tokens": 2048,
        "train_seq_len": 128, "train_seq_len_long": 256, "max_wallclock_seconds": 60.0, "warmup_steps": 1,
        "warmdown_iters": 200, "matrix_lr": 0.02, "muon_momentum": 0.95, "muon_momentum_warmup_start": 0.85,
        "muon_momentum_warmup_steps": 100, "ema_decay": 0.95, "swa_every": 10, "gptq_reserve_ms": 3000,
        "gptq_calibration_batches": 32, "eval_seq_len": 256, "train_log_every": 50,
    },
}
FIRST_EDITION: dict[str, Json] = {  # Where RECIPE_EDITION=1 differs. What was saved under it goes on with these.
    "frontier": {"train_row_len": 0, "table_extra_bits": 0.0},
    "contender": {
        "mlp_wd": 0.115, "dense_lr": 0.0, "table_extra_bits": 0.0, "mixer_learn_at": MIXER_STAGES,
        "mixer_recent_stages": 0,
    },
}
TINY: Json = {  # SIZE=tiny puts each of these in place of a recipe's, unless the recipe has that part off.
    "num_layers": 4, "model_dim": 96, "num_heads": 2, "num_kv_heads": 1, "ve_layers": (2, 3), "ve_dim": 32,
    "bigram_dim": 32, "window_attn_layers": (1, 3), "window_attn_size": 32, "loop_start": 1, "loop_end": 1,
    "parallel_start_layer": 3, "dense_sources": (0, 2), "train_batch_tokens": 1024, "train_seq_len": 64,
    "train_seq_len_long": 128, "train_row_len": 128, "train_seq_schedule": ("16@0.1", "32@0.7"), "iterations": 100,
    "max_wallclock_seconds": 20.0, "warmup_steps": 1, "warmdown_iters": 50, "muon_momentum_warmup_start": 0.85,
    "muon_momentum_warmup_steps": 300, "ema_decay": 0.9, "swa_every": 2, "gptq_reserve_ms": 3000,
    "gptq_calibration_batches": 4, "eval_seq_len": 64, "eval_stride": 32, "ttt_chunk_tokens": 1024,
    "ttt_chunk_size": 32, "ttt_lora_rank": 8, "ttt_lora_alpha": 16.0, "ttt_lora_lr": 1e-3, "mixer_candidates": 32,
    "mixer_learn_at": (512, 2048), "train_log_every": 25,
}
# fmt: on


def window_by_default(cls: Any) -> Any:
    """Make a bare Config() the default recipe, as a run with no variables is."""
    for name, value in (WINDOW | {"embed_wd": WINDOW["adam_wd"], "recipe_edition": 2}).items():
        getattr(cls, name).default = value
    return cls


@dataclass(frozen=True)
@window_by_default
class Config:
    # Run
    recipe: str = maths_knob("window", choices=tuple(RECIPES))  # The set of defaults that other variables override.
    recipe_edition: int = local_knob(1, low=1, high=2)  # 1 has its earlier values. Saved runs keep their own.
    size: str = maths_knob("full", choices=("full", "tiny"))  # `tiny` shrinks the recipe to seconds on a CPU.
    seed: int = maths_knob(1337, low=0)  # Decides the initial weights and the order of the data.
    data_seed: int = maths_knob(-1, low=-1)  # Decides the data's order in place of SEED, unless it is -1.
    init_by_name: bool = train_knob(False)  # Seed each tensor by its name too, so a new one leaves the others alone.
    run_id: str = local_knob("")  # The run's name; by default <recipe>_s<seed>. A taken name gets a suffix.
    out_dir: str = local_knob("logs")  # Holds RUN_ID.txt and the folder RUN_ID.
    start_from: str = maths_knob("")  # A weights.pt to export and score, or a model.bin to score.
    stop_after: str = local_knob("score", choices=("score", "train"))  # After `train`, RESUME=1 exports and scores.
    price_per_hour: float = local_knob(0.0, low=0)  # Of this machine, for the cost that a run gives at its end.
    train_log_every: int = local_knob(500, low=0, needs="!start_from")  # Steps between loss lines.
    # Steps between plain scores of the averages, off the clock.
    val_loss_every: int = local_knob(4000, low=0, needs="!start_from")
    target_val_bpb: float = train_knob(0.0, low=0)  # End training once such an evaluation reaches this score.

    # Data
    data_path: str = local_knob("")  # The folder of shards; by default the recipe's, under data/datasets.
    tokenizer_path: str = local_knob("")  # A SentencePiece .model or TokenMonster .vocab; by default the data set's.
    tokenizer_meta_path: str = local_knob("")  # Other scripts' .meta.npz byte table. It is never used.
    trust_tokenizer: bool = local_knob(False)  # Only warn if the shards do not look like this tokenizer's work.
    vocab_size: int = model_knob(0, low=0, high=2**16)  # By default the tokenizer's; any other value is refused.
    fuse_case_tokens: bool = model_knob(True)  # On CaseOps data, read a space and a case marker as one token.
    shuffle_shards: int = maths_knob(4, low=1)  # Shards held in memory and shuffled together.

    # Batch
    train_batch_tokens: int = train_knob(786432, low=1, high=2**28)  # In a step, on any number of processes.
    train_seq_len: int = maths_knob(2048, low=2, high=2**20)  # Sequence length in the ordinary shares.
    # Sequence length in the long shares.
    train_seq_len_long: int = train_knob(0, low=0, high=2**20, needs="num_gpus_long")
    train_seq_schedule: tuple[str, ...] = train_knob(())  # Shorter ones up to some progress, as in 1024@0.1,2048@0.7.
    train_row_len: int = train_knob(0, low=0, high=2**20)  # Read runs this long, and cut from each document's start.
    virtual_gpus: int = train_knob(8, low=1, high=2**12)  # Equal shares that a step is cut into.
    # How many of the shares, the last ones, are long.
    num_gpus_long: int = train_knob(0, low=0, needs="train_seq_len_long")

    # Model
    num_layers: int = model_knob(11, low=1, high=256)  # Blocks.
    model_dim: int = model_knob(512, low=2, high=2**16)  # Width of the residual stream.
    num_heads: int = model_knob(8, low=1)  # Query heads.
    num_kv_heads: int = model_knob(4, low=1)  # Key and value heads.
    mlp_mult: float = model_knob(3.0, low=0, high=64)  # Width of the MLP over MODEL_DIM.
    mlp_activation: str = model_knob("leaky_relu", choices=("leaky_relu", "silu"))  # What the MLP squares.
    negative_slope: float = model_knob(0.0, low=0, high=1, needs="mlp_activation=leaky_relu")  # Of the leaky ReLU.
    tie_embeddings: bool = model_knob(True)  # Use the token table as the output layer.
    embed_scale_enabled: bool = model_knob(False)  # Scale the table's rows by a learned vector, as inputs only.
    logit_softcap: float = model_knob(30.0, low=0)  # Logits pass through cap * tanh(z / cap).
    ln_scale: bool = model_knob(False)  # Scale the normalised inputs of block l by 1 / sqrt(l + 1).
    rope_dims: int = model_knob(0, low=0)  # Rotate only this many dims of a head; 0 rotates all.
    split_q_gain: bool = model_knob(False)  # Give a query's rotated dims and its others a gain each.
    rope_base: float = model_knob(10000.0, low=1)  # The rotary base, the same at every length.
    window_attn_layers: tuple[int, ...] = model_knob((), needs="window_attn_size")  # Layers, from 0, with a window.
    # Query i of such a layer sees keys i - size to i.
    window_attn_size: int = model_knob(512, low=0, high=2**30, needs="window_attn_layers")
    doc_mask: bool = model_knob(False)  # Attention, smear and bigram stop at the start of each document.
    xsa_last_n: int = model_knob(0, low=0)  # In the last n layers, take a position's own value from its output.
    ve_enabled: bool = model_knob(False)  # Add an embedding of the token to the attention values.
    ve_layers: tuple[int, ...] = model_knob((9, 10), needs="ve_enabled")  # Layers that get it.
    ve_dim: int = model_knob(128, low=0, high=2**16, needs="ve_enabled")  # Width of its table.
    bigram_vocab_size: int = model_knob(0, low=0, high=2**26)  # Rows of the table of hashed token pairs.
    bigram_dim: int = model_knob(112, low=0, high=2**16, needs="bigram_vocab_size")  # Width of that table.
    smear_enabled: bool = model_knob(False)  # Blend each input with the one before, by channel.
    smear_gate_enabled: bool = model_knob(False)  # Add the embedding before, gated by the token.
    sparse_attn_gate_enabled: bool = model_knob(False)  # Gate the output of each attention head.
    # Scale inside that gate's sigmoid.
    sparse_attn_gate_scale: float = model_knob(0.5, low=0, needs="sparse_attn_gate_enabled")
    gate_window: int = model_knob(12, low=1, needs=GATED)  # Channels that those two gates read.
    skip_gates_enabled: bool = model_knob(False)  # Gate the U-Net skips instead of adding them.
    num_loops: int = model_knob(0, low=0, high=64)  # Extra passes through the looped layers.
    loop_start: int = loop_knob(3, low=0)  # First looped layer.
    loop_end: int = loop_knob(5, low=0)  # Last looped layer.
    loop_input_scaled: bool = loop_knob(False)  # Divide looped layers' inputs by the root of their passes.
    loop_vectors_enabled: bool = loop_knob(False)  # Add a learned vector before each round of the loop.
    loops_enabled: bool = loop_knob(True)  # 0 never loops. A run that ends before it loops saves its model with 0.
    # Progress at which training starts to loop.
    enable_looping_at: float = train_knob(0.35, low=0, high=1, needs="num_loops")
    parallel_start_layer: int = model_knob(0, low=0)  # From this layer on, attention and MLP each have a lane.
    dense_sources: tuple[int, ...] = model_knob(())  # Layers whose outputs the last block and the head draw on.
    qk_gain_init: float = train_knob(1.5, low=0)  # First value of each head's query gain.
    # Spread of the tied table at the start.
    tied_embed_init_std: float = train_knob(0.005, low=0, needs="tie_embeddings")

    # Optimiser
    matrix_lr: float = train_knob(0.025, low=0)  # Muon's rate, for the block matrices.
    muon_wd: float = train_knob(0.0, low=0)  # Their weight decay.
    mlp_wd: float = train_knob(0.0, low=0)  # The MLPs' own, if they are not to follow MUON_WD.
    muon_momentum: float = train_knob(0.99, low=0, high=1)  # Muon's final momentum.
    muon_momentum_warmup_start: float = train_knob(0.92, low=0, high=1)  # Its first momentum.
    muon_momentum_warmup_steps: int = train_knob(1500, low=0)  # Steps from the one to the other.
    muon_momentum_cooled: float = train_knob(0.0, low=0, high=1)  # It moves towards this as the rate falls.
    muon_backend_steps: int = train_knob(5, low=0, high=2**10)  # Newton-Schulz iterations.
    muon_row_normalize: bool = train_knob(False)  # Give each row of an update unit length first.
    muon_polar_express: bool = train_knob(False)  # Use the Polar Express coefficients in Newton-Schulz.
    tied_embed_lr: float = train_knob(0.035, low=0, needs="tie_embeddings")  # AdamW's rate for the tables, when tied.
    embed_lr: float = train_knob(0.6, low=0, needs="!tie_embeddings")  # The same, when untied.
    head_lr: float = train_knob(0.008, low=0, needs="!tie_embeddings")  # Its rate for an untied output layer.
    scalar_lr: float = train_knob(0.025, low=0)  # Its rate for all else.
    dense_lr: float = train_knob(0.0, low=0, needs="dense_sources")  # For dense connections, if not SCALAR_LR.
    adam_wd: float = train_knob(0.0, low=0)  # Its weight decay.
    embed_wd: float = train_knob(0.0, low=0)  # Its decay for the tables; follows ADAM_WD unless the recipe sets it.
    beta1: float = train_knob(0.9, low=0, high=0.999999)  # Decay of its first moment.
    beta2: float = train_knob(0.95, low=0, high=0.999999)  # Decay of its second moment.
    adam_eps: float = train_knob(1e-8, low=1e-30)  # Floor of its denominator.
    grad_clip_norm: float = train_knob(0.0, low=0)  # Limit on the norm of the whole averaged gradient.

    # Schedule
    max_wallclock_seconds: float = maths_knob(600.0, low=0)  # Limit on training plus calibration.
    emulate_gpus: int = train_knob(0, low=0, high=2**12)  # Keep the clock that so many H100s would, on any machine.
    # Their time for a step of each phase, as in 81,119. By default it is measured, which takes an H100.
    emulate_step_ms: tuple[float, ...] = train_knob((), needs="emulate_gpus")
    iterations: int = train_knob(20000, low=0)  # Limit on steps.
    # Throwaway steps per graph; at least 2 when compiling.
    warmup_steps: int = local_knob(20, low=0, high=2**16, needs="!start_from")
    # The rate falls to 0 over so many last steps, or their time.
    warmdown_iters: int = train_knob(3500, low=0, needs="!warmdown_frac")
    warmdown_frac: float = train_knob(0.0, low=0, high=1)  # Or this share of the run; WARMDOWN_ITERS unsets it.
    min_lr: float = train_knob(0.0, low=0, high=1)  # Floor of the rate's multiplier.
    ema_decay: float = train_knob(0.0, low=0, high=0.999999)  # Of the moving average of the weights.
    swa_enabled: bool = train_knob(False)  # Also average snapshots taken once the multiplier is under 0.2.
    swa_every: int = train_knob(50, low=0, needs="swa_enabled")  # Steps between snapshots.
    # Multiplier under which QAT starts (int6 only).
    late_qat_threshold: float = train_knob(0.0, low=0, high=1, needs="export=int6")

    # Export
    export: str = maths_knob("int6", choices=("int6", "trellis"))  # How weights become bytes.
    artifact_bytes: int = maths_knob(16_000_000, low=1)  # Cap on the running script plus model.bin.
    # The most bits a weight that tables get beyond the blocks'.
    table_extra_bits: float = maths_knob(0.0, low=0, high=16, needs="export=trellis")
    use_gptq: bool = maths_knob(True)  # Round with curvature from training data; 0 reads none.
    # The most of the clock that is kept for reading it.
    gptq_reserve_ms: int = maths_knob(9000, low=0, needs="use_gptq")
    # To read, each a sequence or about 1,024 tokens.
    gptq_calibration_batches: int = maths_knob(96, low=0, needs="use_gptq")

    # Evaluation
    # How targets get their context.
    eval_mode: str = eval_knob("sliding", choices=("plain", "sliding", "stream"), needs=WINDOWED)
    eval_seq_len: int = eval_knob(6144, low=2, high=2**20)  # Most keys that a layer sees.
    eval_stride: int = eval_knob(128, low=1, needs=f"{WINDOWED} eval_mode=sliding")  # Distance between sliding windows.
    val_max_tokens: int = eval_knob(0, low=0)  # Score only so many from the start of the validation text.
    max_eval_seconds: float = eval_knob(600.0, low=0)  # Limit on the final evaluation; adapting stops in time.
    ttt_enabled: bool = eval_knob(False)  # Learn from validation targets after they are scored.
    # All weights along the stream, or adapters by document.
    ttt_mode: str = eval_knob("sgd", choices=("sgd", "lora"), needs="ttt_enabled")
    ttt_lr: float = sgd_knob(0.005, low=0)  # sgd: first rate; it falls along a cosine.
    ttt_momentum: float = sgd_knob(0.9, low=0, high=1)  # sgd: momentum.
    ttt_epochs: int = sgd_knob(3, low=0, high=2**10)  # sgd: steps on each chunk.
    ttt_chunk_tokens: int = sgd_knob(32768, low=1, high=2**26)  # sgd: targets in a chunk.
    ttt_lora_lr: float = lora_knob(8e-5, low=0)  # lora: AdamW's rate.
    ttt_lora_rank: int = lora_knob(80, low=1, high=2**12)  # lora: rank of an adapter.
    ttt_lora_alpha: float = lora_knob(144.0, low=0)  # lora: an adapter's gain is this over its rank.
    ttt_k_lora: bool = lora_knob(False)  # lora: adapt the keys too.
    ttt_beta2: float = lora_knob(0.99, low=0, high=0.999999)  # lora: decay of AdamW's second moment.
    ttt_weight_decay: float = lora_knob(2.0, low=0)  # lora: weight decay.
    ttt_chunk_size: int = lora_knob(48, low=1)  # lora: targets between steps.
    ttt_batch_size: int = lora_knob(64, low=1)  # lora: most documents side by side.
    mixer_enabled: bool = eval_knob(False)  # Correct the model's probabilities from counts of the text so far.
    mixer_store: bool = mixer_knob(False)  # Also look for the present context in earlier documents.
    mixer_candidates: int = mixer_knob(128, low=1, high=4096)  # Tokens that it corrects at each position.
    mixer_width: int = mixer_knob(48, low=1, high=1024)  # Hidden units of its network.
    mixer_learn_at: tuple[int, ...] = mixer_knob(MIXER_STAGES)  # It learns once the document at each such target ends.
    mixer_recent_stages: int = mixer_knob(0, low=0)  # It learns from only so many of the latest stages; 0 is all.
    mixer_steps: int = mixer_knob(500, low=1, high=2**16)  # Most steps that it then takes.
    mixer_lr: float = mixer_knob(0.04, low=0)  # AdamW's first rate in them.

    # Speed and memory
    attention: str = local_knob("auto", choices=("auto", "fa3", "fa2", "torch", "chunked"))  # The back end.
    compile: bool = local_knob(True)  # Use torch.compile; by default only on a GPU.
    compile_blocks: bool = local_knob(False, needs="!compile")  # Compile only training's blocks, to start sooner.
    use_mps: bool = local_knob(True)  # On a Mac, use its GPU.
    # Let code that cannot be compiled run between compiled pieces.
    graph_breaks: bool = local_knob(False, needs="compile|compile_blocks")
    compute_dtype: str = local_knob("bfloat16", choices=("bfloat16", "float32"))  # float32 where bfloat16 is emulated.
    # Deal whole shares, or sequences by cost.
    mix_layout: str = local_knob("balanced", choices=("ranks", "balanced"), needs="!start_from")
    micro_batch_tokens: int = local_knob(0, low=0, high=2**26)  # Most in a forward pass; by default what fits.
    recompute: bool = local_knob(False)  # Run each block again in the backward pass, to save memory.
    kernels: str = local_knob("auto")  # `auto` times each on a GPU; or `none`, `all`, or a list such as `heads,mlp`.
    fused_mlp: bool | None = local_knob(None)  # 1 forces the `mlp` kernel on and 0 off, whatever KERNELS says.

    # Faults
    resume: bool = local_knob(False)  # Go on with the run of this name, or start it.
    # By default 300, but 0 under a clock of up to 600 s.
    checkpoint_every_seconds: float = local_knob(0.0, low=0, needs="!start_from")
    exit_after_seconds: float = local_knob(0.0, low=0)  # Save and leave training this long after the launch.
    dist_timeout_seconds: float = local_knob(900.0, low=1, high=10**8)  # Longest wait for a rank; 300 if uncompiled.

    def __post_init__(self) -> None:
        check_config(self)

    @classmethod
    def from_env(cls, env: Mapping[str, str], stored: Json | None = None) -> Config:
        """Variables override the recipe. A saved model's settings come between the two, and its shape wins."""
        return cls(**resolve_knobs(env, stored))

    @property
    def _head_dim(self) -> int:
        return self.model_dim // self.num_heads

    @property
    def _mlp_dim(self) -> int:
        return int(self.mlp_mult * self.model_dim)

    @property
    def _value_layers(self) -> tuple[int, ...]:
        return self.ve_layers if self.ve_enabled and self.ve_dim else ()

    @property
    def _share_lengths(self) -> list[int]:
        """The length of a row in each share of a step: a sequence, unless TRAIN_ROW_LEN is set."""
        long = self.num_gpus_long if self.train_seq_len_long else 0
        return [self.train_row_len or self.train_seq_len] * (self.virtual_gpus - long) + [
            self.train_seq_len_long
        ] * long

    @property
    def _compiles(self) -> bool:
        return self.compile or self.compile_blocks

    @property
    def _late_qat(self) -> bool:
        return self.late_qat_threshold > 0 and self.export == "int6"  # The trellis has no grid until training ends.

    @property
    def _calibrates(self) -> bool:
        has_time = self.gptq_reserve_ms or not self.max_wallclock_seconds
        return bool(self.use_gptq and self.gptq_calibration_batches and has_time)

    @property
    def _loop_seconds(self) -> float:
        """The part of the clock that the training loop may use."""
        clock = self.max_wallclock_seconds or math.inf
        reserve = self.gptq_reserve_ms / 1000 if self._calibrates else 0
        return clock - reserve


# ---- Model -----------------------------------------------------------------------------------------------------------
# Every recipe is a setting of this one forward pass. Weights are float32 and are cast where they are used.

FLOAT16, INT6_LEVELS, INT8_LEVELS = 0, 31, 127
NORM_EPS = 1e-7


class Role(NamedTuple):
    """How a kind of weight is trained and stored."""

    optimizer: str  # A key of OPTIMIZERS.
    lr: float
    weight_decay: float
    levels: int  # Each side of zero, under EXPORT=int6. The trellis sets its own, for all but FLOAT16.


def roles(cfg: Config) -> dict[str, Role]:
    return {
        "matrix": Role("muon", cfg.matrix_lr, cfg.muon_wd, INT6_LEVELS),
        "mlp": Role("muon", cfg.matrix_lr, cfg.mlp_wd, INT6_LEVELS),
        "table": Role("adamw", cfg.tied_embed_lr if cfg.tie_embeddings else cfg.embed_lr, cfg.embed_wd, INT8_LEVELS),
        "head": Role("adamw", cfg.head_lr, cfg.adam_wd, INT8_LEVELS),
        "projection": Role("adamw", cfg.scalar_lr, cfg.adam_wd, INT8_LEVELS),
        "scalar": Role("adamw", cfg.scalar_lr, cfg.adam_wd, FLOAT16),
        "dense_projection": Role("adamw", cfg.dense_lr or cfg.scalar_lr, cfg.adam_wd, INT8_LEVELS),
        "dense_scalar": Role("adamw", cfg.dense_lr or cfg.scalar_lr, cfg.adam_wd, FLOAT16),
    }


def declare(part: Any, role: str = "", init: str | float | None = None, training_only: bool = False) -> Any:
    """Say what a module's weights or one parameter are, where it is made. The nearest declaration counts.

    role: a key of `roles`. By default an embedding is a "table", a linear layer or a stack of matrices a "matrix",
        and all else "scalar".
    init: "orthogonal", "zero" or the spread of a normal. By default the module's own, drawn under SEED.
    training_only: leave it out of the saved model. Use it only in `training_loss`, or under `if self.training`.
    """
    said = {"role": role or None, "init": init, "training_only": training_only or None}
    part.declared = getattr(part, "declared", {}) | {key: value for key, value in said.items() if value is not None}
    return part


def filled(value: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, float(value)))


class Scheduled(nn.Module):
    """A field of each step's `Plan` as the tensor `value`, so it needs no new graph. The last one is saved."""

    def __init__(self, field: str) -> None:
        super().__init__()
        self.field = field
        self.value = declare(filled(0).requires_grad_(False), "scalar")


def inverse_rms(x: Tensor) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + NORM_EPS)


class Norm(torch.autograd.Function):
    """RMS norm whose gradient reads its output, which the next product keeps anyway, and not its input too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: float | Tensor) -> Tensor:
        scale = gain * inverse_rms(x)
        out = (x * scale).to(x.dtype)
        ctx.save_for_backward(out, scale)
        ctx.gain = gain
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        out, scale = ctx.saved_tensors
        along = (grads[0] * out).mean(-1, keepdim=True) / ctx.gain**2
        return (grads[0] - along * out) * scale.to(out.dtype), None


def norm(x: Tensor, gain: float | Tensor = 1.0) -> Tensor:
    if x.dtype == torch.float32:  # torch's own also has second derivatives, and torch 2.11 miscompiles ours here.
        out = F.rms_norm(x, x.shape[-1:], eps=NORM_EPS)
        return gain * out if isinstance(gain, Tensor) or gain != 1 else out
    return Norm.apply(x, gain)


def row_steps(weight: Tensor, levels: float | Tensor) -> Tensor:
    """The grid of the int6 export and of late QAT: one step a row, which bfloat16 can store."""
    steps = (weight.abs().amax(1, keepdim=True) / levels).clamp_min(1e-30)
    # Round to the upper 16 bits by hand, since the compiler would drop a cast to bfloat16 and back.
    bits = steps.view(torch.int32) + 0x8000
    return (bits & ~0xFFFF).view(torch.float32)


class Linear(nn.Module):
    """x [..., d_in] to [..., d_out] in x's type, with no bias. Late QAT, curvature and adapters attach to it."""

    def __init__(self, d_in: int, d_out: int, init: str | float | None = None, role: str = "") -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(d_out, d_in))
        # How much of the rounding error to add, and the grid's levels. A tensor, so that a change needs no new graph.
        self.qat: Tensor | None = None
        declare(self, role, init)

    def cast(self, dtype: torch.dtype, scale: Tensor | None = None) -> Tensor:
        weight: Tensor = self.weight
        if self.qat is not None:
            mix, levels = self.qat.unbind()
            exact = weight.detach()
            steps = row_steps(exact, levels)
            weight = weight + mix * ((exact / steps).round() * steps - exact)
        if scale is not None:
            weight = scale[:, None] * weight
        return weight.to(dtype)

    def forward(self, x: Tensor, scale: Tensor | None = None) -> Tensor:
        """`scale` [d_out] multiplies the output. Folded into the weight, it costs no pass over the activations."""
        return F.linear(x, self.cast(x.dtype, scale))


def project_qkv(x: Tensor, q: Linear, k: Linear, v: Linear) -> Tensor:
    return torch.cat([q(x), k(x), v(x)], -1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """RoPE on the first dims of each head of x [B, T, heads, E]."""
    cos, sin = rotation.unbind()
    pairs = cos.size(-1)
    a, b, rest = x.split([pairs, pairs, x.size(-1) - 2 * pairs], -1)
    return torch.cat([(a * cos + b * sin).to(x.dtype), (b * cos - a * sin).to(x.dtype), rest], -1)


def prepare_heads(qkv: Tensor, q_gain: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split qkv [B, T, H + 2G, E]. Queries and keys are normalised and rotated, and queries get a gain [H, 1 or 2]."""
    groups = (qkv.size(2) - len(q_gain)) // 2
    q, k, v = qkv.split([len(q_gain), groups, groups], 2)
    if q_gain.size(1) == 2:  # One for the rotated dims, one for the rest.
        is_rotated = torch.arange(q.size(-1), device=q.device) < 2 * rotation.size(-1)
        q_gain = torch.where(is_rotated, q_gain[:, :1], q_gain[:, 1:])
    return rotate(norm(q), rotation) * q_gain.to(q.dtype), rotate(norm(k), rotation), v


def remove_own_value(y: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    """XSA: take from each head's output its part along the value of the same position. Then apply gate [B, T, H]."""
    grouped = y.unflatten(2, (v.size(2), -1))
    own = v[:, :, :, None]
    share = (grouped * own).sum(-1, keepdim=True) / (own.square().sum(-1, keepdim=True) + NORM_EPS * v.size(-1))
    return (grouped - share * own).flatten(2, 3) * gate[..., None]


def feed_forward(x: Tensor, up: Linear, down: Linear, activation: str, slope: float, scale: Tensor) -> Tensor:
    z = up(x)
    hidden = F.silu(z) if activation == "silu" else F.leaky_relu(z, slope)
    return down(hidden.square(), scale)


def project_heads(attn: Attention, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
    qkv = context.ops.qkv(x, attn.q, attn.k, attn.v).unflatten(-1, (-1, attn.head_dim))
    return context.ops.heads(qkv, attn.q_gain, context.rotation)


def project_xsa(attn: Attention, y: Tensor, v: Tensor, gate: Tensor, scale: Tensor, context: Context) -> Tensor:
    return attn.out(context.ops.xsa(y, v, gate).flatten(2), scale)


def add_mlp(block: Block, x: Tensor, context: Context) -> Tensor:
    return x + block.mlp(norm(x, block.input_scale), context, scale=block.mlp_scale)


def softcap(logits: Tensor, cap: float) -> Tensor:
    """The model's final logits, in float32: cap * tanh(logits / cap), by way of the cheaper sigmoid."""
    return 2 * cap * torch.sigmoid(logits.float() * (2 / cap)) - cap if cap else logits.float()


def cross_entropy(logits: Tensor, targets: Tensor, cap: float) -> Tensor:
    """Nats [B, T] from logits [B, T, V]; 0 where the target is -1."""
    capped = softcap(logits, cap).flatten(0, 1)
    return F.cross_entropy(capped, targets.flatten(), ignore_index=-1, reduction="none").view_as(targets)


def output_loss(model: GPT, output: Output, targets: Tensor) -> Tensor:
    return model.ops.loss(output.logits, targets, model.cfg.logit_softcap)


class Operations(NamedTuple):
    """The functions above define the model. A run swaps each for a faster kernel, unless it has been edited."""

    qkv: Callable[..., Tensor] = project_qkv
    heads: Callable[..., tuple[Tensor, Tensor, Tensor]] = prepare_heads
    xsa: Callable[..., Tensor] = remove_own_value
    mlp: Callable[..., Tensor] = feed_forward
    loss: Callable[..., Tensor] = cross_entropy
    qkv_heads: Callable[..., tuple[Tensor, Tensor, Tensor]] = project_heads  # These four join some of the others.
    xsa_out: Callable[..., Tensor] = project_xsa
    residual: Callable[..., Tensor] = add_mlp
    head_loss: Callable[..., Tensor] = output_loss


PLAIN = Operations()


class Pass(NamedTuple):
    """How a forward pass is taken. Each value is a compiled graph of its own."""

    looped: bool = True
    lookback: int = 0  # A window for every layer; 0 for none.
    last: int = 0  # Give logits for only this many final positions; 0 for all.
    longest: int = 0  # No segment of a row is longer than this; 0 if one may fill it.
    compiles_blocks: bool = False


class Context(NamedTuple):
    """What all blocks of a forward pass share."""

    x0: Tensor  # [B, T, D], the input of the first block.
    values: Tensor | None  # [B, T, G * E], the value embedding.
    rotation: Tensor  # [2, T, 1, rotated / 2], cosines and sines.
    document_start: Tensor  # [B, T], true where a document or a sequence begins.
    bounds: Tensor | None  # The segments that attention stays inside, if a row holds several.
    how: Pass
    ops: Operations
    losses: Figures  # A block may put losses of its own here, which `training_loss` adds.


class Attention(nn.Module):
    """Causal grouped-query attention, from x [B, T, D] to the same shape."""

    def __init__(self, cfg: Config, layer: int, attend: Attend) -> None:
        super().__init__()
        width = cfg.model_dim
        kv_width = cfg.num_kv_heads * cfg._head_dim
        self.q = Linear(width, width)
        self.k = Linear(width, kv_width)
        self.v = Linear(width, kv_width)
        self.out = Linear(width, width, init="zero")  # A fresh block adds nothing to the stream.
        self.q_gain = filled(cfg.qk_gain_init, cfg.num_heads, 1 + cfg.split_q_gain)
        self.value_scale = filled(1, 1) if layer in cfg._value_layers else None
        self.gate = filled(0, cfg.num_heads, cfg.gate_window) if cfg.sparse_attn_gate_enabled else None
        self.gate_scale = cfg.sparse_attn_gate_scale
        self.head_dim = cfg._head_dim
        self.window = layer_window(cfg, layer)
        self.xsa = layer >= cfg.num_layers - cfg.xsa_last_n
        self.attend = attend

    def forward(self, x: Tensor, context: Context, *, scale: Tensor) -> Tensor:
        q, k, v = context.ops.qkv_heads(self, x, context)
        if self.value_scale is not None and context.values is not None:
            v = v + self.value_scale.to(x.dtype) * context.values.view_as(v)
        limits = [limit for limit in (self.window, context.how.lookback) if limit]
        window = min(limits) if limits else 0  # The tighter one; 0 is no window.
        hints = {"longest": context.how.longest} if context.how.longest else {}  # A back end need not know of it.
        y = self.attend(q, k, v, window, context.bounds, **hints)
        gate = self.opening(x)
        if self.xsa:
            return context.ops.xsa_out(self, y, v, gate, scale, context)
        return self.out((y * gate[..., None]).flatten(2), scale)

    def opening(self, x: Tensor) -> Tensor:
        """How much of each head's output passes, [B, T, H]."""
        if self.gate is None:
            return x.new_ones(*x.shape[:2], len(self.q_gain))
        return torch.sigmoid(self.gate_scale * F.linear(x[..., : self.gate.size(1)], self.gate.to(x.dtype)))


class MLP(nn.Module):
    """Each position alone, from x [B, T, D] to the same shape."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.up = Linear(cfg.model_dim, cfg._mlp_dim)
        self.down = Linear(cfg._mlp_dim, cfg.model_dim, init="zero")
        self.activation = cfg.mlp_activation
        self.slope = cfg.negative_slope

    def forward(self, x: Tensor, context: Context, *, scale: Tensor) -> Tensor:
        return context.ops.mlp(x, self.up, self.down, self.activation, self.slope, scale)


class Block(nn.Module):
    """Mix the stream x [B, T, D] with the model's input, then add attention and the MLP to it."""

    may_idle = ("lanes",)  # Every block has them, as the record's do, but only those with a second lane use them.

    def __init__(self, cfg: Config, layer: int, attend: Attend) -> None:
        super().__init__()
        self.attn = Attention(cfg, layer, attend)
        self.mlp = MLP(cfg)
        self.keep = filled(1, cfg.model_dim)
        self.inject = filled(0, cfg.model_dim)
        self.attn_scale = filled(1, cfg.model_dim)
        self.mlp_scale = filled(1, cfg.model_dim)
        self.input_scale: Any = (layer + 1) ** -0.5 if cfg.ln_scale else 1.0
        if cfg.loop_input_scaled:
            self.input_scale /= layer_route(cfg, looped=True).count(layer) ** 0.5
        if cfg.compile_blocks:  # As a number, it would give each block a graph of its own.
            self.register_buffer("input_scale", torch.tensor(self.__dict__.pop("input_scale")), persistent=False)
        self.layer = layer
        self.opens_lane = 0 < cfg.parallel_start_layer <= layer
        # For each lane: how much it keeps of itself, and takes of attention and of the MLP.
        self.lanes = nn.Parameter(torch.tensor([1.1, 1, 1] * 2)) if cfg.parallel_start_layer else None

    def forward(self, x: Tensor, lane: Tensor | None, context: Context) -> tuple[Tensor, Tensor | None]:
        """With a second `lane`, attention reads x and the MLP reads the lane, side by side."""
        u = self.keep.to(x.dtype) * x + self.inject.to(x.dtype) * context.x0
        attended = self.attn(norm(u, self.input_scale), context, scale=self.attn_scale)
        if lane is None or self.lanes is None:
            return context.ops.residual(self, u + attended, context), None
        recalled = self.mlp(norm(lane, self.input_scale), context, scale=self.mlp_scale)
        w = self.lanes.to(x.dtype).unbind()
        x = w[0] * x + w[1] * attended + w[2] * recalled
        lane = w[3] * lane + w[4] * attended + w[5] * recalled
        return x, lane


def run_block(block: nn.Module, x: Tensor, lane: Tensor | None, context: Context) -> tuple[Tensor, Any, Figures]:
    """With its own losses as a result, since a block that is run again may leave no trace outside."""
    losses: Figures = {}
    x, lane = block(x, lane, context._replace(losses=losses))
    return x, lane, losses


class DenseMix(nn.Module):
    """Dense connections (MUDD): add to the stream x [B, T, D] each token's own mix of it and earlier ones."""

    def __init__(self, width: int, sources: int) -> None:
        super().__init__()
        self.read = Linear(width, 64, init=0.006, role="dense_projection")
        self.choose = filled(0, 1 + sources, 64)
        # From x alone: the norm of an empty mix would give a huge first gradient, which AdamW would long remember.
        self.bias = nn.Parameter(torch.eye(1 + sources)[0].clone())
        self.scale = filled(0.01, width)
        declare(self, "dense_scalar")

    def forward(self, x: Tensor, sources: Iterable[Tensor]) -> Tensor:
        shares = F.linear(F.gelu(self.read(norm(x))), self.choose.to(x.dtype), self.bias.to(x.dtype))
        parts = [share * source for share, source in zip(shares.split(1, -1), [x, *sources])]
        return x + self.scale.to(x.dtype) * norm(sum(parts[1:], parts[0]))


class Table(nn.Module):
    """A narrow embedding, projected and scaled: ids [B, T] to [B, T, d_out]."""

    def __init__(
        self, rows: int, width: int, d_out: int, scale: float, init: float = 0.01, role: str = "table"
    ) -> None:
        super().__init__()
        self.table = declare(nn.Embedding(rows, width), role, init)
        self.project = Linear(width, d_out, role="projection")
        self.scale = filled(scale, 1)

    def forward(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        return self.scale.to(dtype) * self.project(self.table(ids).to(dtype))


def previous(x: Tensor, first: Tensor) -> Tensor:
    """x [B, T, D] one position earlier; zero where `first` [B, T] says that nothing came before."""
    return x.roll(1, 1).masked_fill(first[..., None], 0)


class Input(nn.Module):
    """From tokens [B, T] to the input of the first block, [B, T, D]."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        spread = cfg.tied_embed_init_std if cfg.tie_embeddings else 1.0
        self.table = declare(nn.Embedding(cfg.vocab_size, cfg.model_dim), "table", init=spread)
        hashed = cfg.bigram_vocab_size and cfg.bigram_dim
        self.bigram = Table(cfg.bigram_vocab_size, cfg.bigram_dim, cfg.model_dim, 0.05, init=0.0) if hashed else None
        self.smear = filled(0, cfg.model_dim) if cfg.smear_enabled else None
        self.smear_gate = filled(0, 1 + cfg.gate_window) if cfg.smear_gate_enabled else None  # A gain, then weights.
        self.scale = filled(1, cfg.model_dim) if cfg.embed_scale_enabled else None
        self.doc_mask = cfg.doc_mask

    def forward(self, tokens: Tensor, sequence_start: Tensor, document_start: Tensor, dtype: torch.dtype) -> Tensor:
        first = document_start if self.doc_mask else sequence_start
        x = self.table(tokens).to(dtype)
        if self.scale is not None:
            x = self.scale.to(dtype) * x
        if self.smear_gate is not None:
            gate = self.smear_gate.to(dtype)
            opening = torch.sigmoid((x[..., : len(gate) - 1] * gate[1:]).sum(-1, keepdim=True))
            x = x + gate[0] * opening * previous(x, document_start)
        if self.bigram is not None:
            last_row = self.bigram.table.num_embeddings - 1
            pair = ((36313 * tokens) ^ (27191 * tokens.roll(1, 1))) % last_row
            x = x + self.bigram(pair.masked_fill(first, last_row), dtype)
        x = norm(x)
        if self.smear is not None:
            x = x.lerp(previous(x, first), self.smear.sigmoid().to(dtype))
        return x


def rotary_table(cfg: Config) -> Tensor:
    """Built once for the longest sequence, and in float64, since float32 blurs the angles of late positions."""
    length = max(cfg.train_seq_len, cfg.train_seq_len_long, cfg.train_row_len, STREAM_PIECE * cfg.eval_seq_len)
    pairs = (cfg.rope_dims or cfg._head_dim) // 2
    frequencies = cfg.rope_base ** -(torch.arange(pairs).double() / pairs)
    angles = torch.arange(length).double()[:, None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()]).float()


def layer_route(cfg: Config, looped: bool) -> list[int]:
    """The layers in the order that a token passes through them."""
    layers = list(range(cfg.num_layers))
    end = cfg.loop_end + 1
    again = layers[cfg.loop_start : end] * cfg.num_loops if looped else []
    return layers[:end] + again + layers[end:]


def layer_window(cfg: Config, layer: int) -> int:
    return cfg.window_attn_size if layer in cfg.window_attn_layers else 0


class GPT(nn.Module):
    """A U-Net of blocks: each output of the route's first half is skipped over to the second half."""

    rotation: Tensor

    def __init__(self, cfg: Config, bos_id: int = -1, attend: Attend | None = None, ops: Operations = PLAIN) -> None:
        super().__init__()
        self.cfg = cfg
        self.bos_id = bos_id
        self.ops = ops
        self.dtype = getattr(torch, cfg.compute_dtype)
        self.routes = [layer_route(cfg, looped) for looped in (False, cfg.loops_enabled)]
        self.embed = Input(cfg)
        self.head = Linear(cfg.model_dim, cfg.vocab_size, init="zero", role="head")
        if cfg.tie_embeddings:
            self.head.weight = self.embed.table.weight
        kv_width = cfg.num_kv_heads * cfg._head_dim
        self.value_embed = Table(cfg.vocab_size, cfg.ve_dim, kv_width, 0.1) if cfg._value_layers else None
        self.blocks = nn.ModuleList(Block(cfg, layer, attend or attend_chunked) for layer in range(cfg.num_layers))
        skips = len(layer_route(cfg, looped=True)) // 2
        self.skip_weights = filled(1, skips, cfg.model_dim)
        self.skip_gates = filled(0, skips, cfg.model_dim) if cfg.skip_gates_enabled else None
        has_vectors = cfg.loop_vectors_enabled and cfg.num_loops
        self.loop_vectors = filled(0, 1 + cfg.num_loops, cfg.model_dim) if has_vectors else None
        sources = 1 + len(set(cfg.dense_sources))  # The input is one.
        self.dense_last = DenseMix(cfg.model_dim, sources) if cfg.dense_sources else None
        self.dense_head = DenseMix(cfg.model_dim, sources) if cfg.dense_sources else None
        self.register_buffer("rotation", rotary_table(cfg), persistent=False)

    def hidden(self, tokens: Tensor, bounds: Tensor | None, how: Pass, losses: Figures | None = None) -> Tensor:
        """The stream after the last block, [B, T, D]. The blocks' own losses are added to `losses`."""
        losses = {} if losses is None else losses
        if self.cfg.doc_mask and bounds is None:
            bounds = document_bounds(tokens, self.bos_id)
        sequence_start = segment_starts(tokens, bounds)
        document_start = sequence_start | (tokens == self.bos_id)
        x = self.embed(tokens, sequence_start, document_start, self.dtype)
        values = None if self.value_embed is None else self.value_embed(tokens, self.dtype)
        context = Context(x, values, self.rotation[:, : tokens.size(1)], document_start, bounds, how, self.ops, losses)
        run = compiled(run_block, True, self.cfg.graph_breaks) if how.compiles_blocks else run_block
        run = functools.partial(checkpoint, run, use_reentrant=False) if self.cfg.recompute else run
        route = self.routes[1 if how.looped else 0]
        half = len(route) // 2
        skips: list[Tensor] = []
        sources: dict[Any, Tensor] = {"input": x}  # For dense connections, with each source layer's latest output.
        rounds = 0
        lane = None
        for depth, layer in enumerate(route):
            block = self.blocks[layer]
            if lane is None and block.opens_lane:
                lane = x
            if skips and depth >= half:
                x = self.join_skip(x, skips.pop(), depth - half)
            if self.loop_vectors is not None and block.layer == self.cfg.loop_start:
                x = x + self.loop_vectors[rounds].to(x.dtype)
                rounds += 1
            if self.dense_last is not None and depth == len(route) - 1:
                x = self.dense_last(x, sources.values())
            x, lane, own = run(block, x, lane, context)
            losses.update({name: losses.get(name, 0) + loss for name, loss in own.items()})
            if depth < half:
                skips.append(x)
            if block.layer in self.cfg.dense_sources:
                sources[block.layer] = x
        if self.dense_head is not None:
            return self.dense_head(x if lane is None else (x + lane) / 2, sources.values())
        return x if lane is None else (x + lane) / 2

    def join_skip(self, x: Tensor, skip: Tensor, index: int) -> Tensor:
        skip = self.skip_weights[index].to(x.dtype) * skip
        if self.skip_gates is None:
            return x + skip
        return skip.lerp(x, self.skip_gates[index].sigmoid().to(x.dtype))

    def logits(self, hidden: Tensor) -> Tensor:
        """[B, T, V], before the softcap."""
        return self.head(norm(hidden))

    def forward(
        self, tokens: Tensor, bounds: Tensor | None = None, looped: bool = True, lookback: int = 0, last: int = 0
    ) -> Tensor:
        """Logits, for other programs. A run calls `forward_pass` itself, so edit that and not this."""
        return forward_pass(self, tokens, bounds, Pass(looped, lookback, last)).logits

    def unrolled(self) -> GPT:
        """A copy in which each pass through a looped layer has a block of its own."""
        model = copy.deepcopy(self)
        model.blocks = nn.ModuleList(copy.deepcopy(self.blocks[layer]) for layer in self.routes[True])
        model.routes = [list(range(len(model.blocks)))] * 2
        return model

    @property
    def mask_id(self) -> int | None:
        """The token at which `make_batch` should cut documents for this model, if any."""
        return self.bos_id if self.cfg.doc_mask else None


class Output(NamedTuple):
    logits: Tensor  # [B, T, V] or [B, how.last, V], before the softcap.
    hidden: Tensor  # The stream that they were read from.
    losses: Figures  # What the blocks put in `context.losses`, each summed over them.


def forward_pass(model: GPT, tokens: Tensor, bounds: Tensor | None, how: Pass) -> Output:
    """From tokens to logits, for training, the export and every score. It is never given a target."""
    losses: Figures = {}
    hidden = last_positions(model.hidden(tokens, bounds, how, losses), how.last)
    return Output(model.logits(hidden), hidden, losses)


def last_positions(x: Tensor, count: int) -> Tensor:
    """Of x [B, T, ...]; 0 keeps all. Compiled, a slice would need another graph for the length that it takes whole."""
    if count and torch.compiler.is_compiling():
        return x[:, torch.arange(x.size(1) - count, x.size(1), device=x.device)]
    return x[:, -count:]


def training_loss(model: GPT, batch: Batch, how: Pass) -> tuple[Tensor, Figures]:
    """Training lowers the mean of this, [B, T], and logs the named numbers. Weighted and extra losses go here."""
    output = forward_pass(model, batch.inputs, batch.bounds, how)
    nats = model.ops.head_loss(model, output, batch.targets)  # To use the logits too, call `output_loss` in its place.
    return sum(output.losses.values(), nats), output.losses


def token_losses(model: GPT, batch: Batch, how: Pass) -> Tensor:
    """The score: nats for each target, [B, T] or [B, how.last]. Any other formula is false, and the run refuses it."""
    logits = forward_pass(model, batch.inputs, batch.bounds, how).logits
    return model.ops.loss(logits, last_positions(batch.targets, how.last), model.cfg.logit_softcap)


class Declared(NamedTuple):
    weight: Tensor
    role: str
    init: str | float | None
    training_only: bool
    may_idle: bool


def declarations(model: nn.Module, cfg: Config) -> dict[str, Declared]:
    """What `declare` said of each parameter, with the defaults filled in. A tied matrix has its first owner's."""
    modules = dict(model.named_modules())
    found = {}
    for name, weight in model.named_parameters():
        *path, own_name = name.split(".")
        owners = [modules[".".join(path[:depth])] for depth in range(len(path) + 1)]
        said: Json = {"init": "orthogonal"} if isinstance(owners[-1], Linear) else {}
        for owner in owners:
            said |= getattr(owner, "declared", {})
        if weight.ndim < 2 and any(other.ndim > 1 for other in owners[-1].parameters()):
            said.pop("init", None)  # A module's are for its matrices, and not for their biases and gains.
            said["role"] = "scalar" if needs_matrix(said.get("role", "scalar"), cfg) else said.get("role")
        said |= getattr(weight, "declared", {})
        role = said.get("role") or usual_role(name, weight, owners[-1], cfg)
        need(
            not needs_matrix(role, cfg) or is_matrices(weight, owners[-1]),
            f"{name} is no matrix or stack of matrices, as the role {role!r} needs. Declare it 'scalar'.",
        )
        idle = own_name in getattr(owners[-1], "may_idle", ())
        found[name] = Declared(weight, role, said.get("init"), said.get("training_only", False), idle)
    return found


def is_matrices(weight: Tensor, owner: nn.Module) -> bool:
    return weight.ndim > 1 and not hasattr(owner, "kernel_size")  # A convolution's kernel is no stack.


def usual_role(name: str, weight: Tensor, owner: nn.Module, cfg: Config) -> str:
    if isinstance(owner, nn.Embedding):
        return "table"
    is_stack = weight.ndim > 2 and min(weight.shape[-2:]) >= 8
    if is_matrices(weight, owner) and (is_stack or isinstance(owner, (Linear, nn.Linear))):
        return "mlp" if cfg.mlp_wd and ".mlp." in name else "matrix"
    return "scalar"


@functools.lru_cache(64)
def needs_matrix(name: str, cfg: Config) -> bool:
    role = roles(cfg).get(name)
    if role is None:
        raise UserError(f"a weight has the role {name!r}. Add a row for it to `roles`.")
    need(role.optimizer in OPTIMIZERS, f"{role.optimizer!r}, of the role {name!r}, is not in OPTIMIZERS. Add it.")
    return bool(role.levels) or issubclass(OPTIMIZERS[role.optimizer], Muon)


def matrices(*weights: Tensor) -> list[Tensor]:
    """A view of each matrix in these matrices and stacks."""
    return [matrix for weight in weights for matrix in ([weight] if weight.ndim == 2 else matrices(*weight))]


def initial_weights(cfg: Config) -> Weights:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(cfg.seed + 1)  # For modules that draw their own.
        model = GPT(cfg)
    generator = torch.Generator().manual_seed(cfg.seed)
    for name, declared in declarations(model, cfg).items():
        weight = declared.weight.detach()
        init = declared.init
        if cfg.init_by_name:
            generator.manual_seed(int(digest([cfg.seed, name])[:8], 16))
        if init == "orthogonal":
            for matrix in matrices(weight):
                nn.init.orthogonal_(matrix, generator=generator)
        elif init == "zero":
            weight.zero_()
        elif isinstance(init, (int, float)):
            weight.normal_(0, init, generator=generator)
        else:
            need(init is None, f"{name} has init={init!r}. Use 'orthogonal', 'zero' or a number.")
    return weights_of(model)


def weights_of(model: nn.Module) -> Weights:
    """Unlike a state dict, this holds a tied matrix once."""
    return {name: weight.detach() for name, weight in model.named_parameters()}


def set_weights(targets: Weights, sources: Weights) -> None:
    for name, target in targets.items():
        target.copy_(sources[name])


# ---- Optimizer -------------------------------------------------------------------------------------------------------
# There is no DistributedDataParallel: Muon needs each matrix's gradient on one rank only, which halves the traffic.

NEWTON_SCHULZ = ((3.4445, -4.7750, 2.0315),)
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)


def orthogonalise(x: Tensor, cfg: Config) -> Tensor:
    """Newton-Schulz: push the singular values of each matrix in [matrices, rows, columns] towards 1."""
    if cfg.muon_row_normalize:
        x = F.normalize(x, dim=2, eps=1e-7)
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    x = x.to(getattr(torch, cfg.compute_dtype))
    tall = x.size(1) > x.size(2)
    x = x.mT if tall else x
    coefficients = POLAR_EXPRESS if cfg.muon_polar_express else NEWTON_SCHULZ
    for i in range(cfg.muon_backend_steps):
        a, b, c = coefficients[min(i, len(coefficients) - 1)]
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


def muon_update(part: Tensor, velocity: Tensor, clip: Tensor, momentum: Tensor, cfg: Config) -> None:
    """Turn the gradients in `part` into their updates, in place, with Nesterov momentum."""
    gradient = part.float() * clip
    velocity.mul_(momentum).add_(gradient)
    part.copy_(orthogonalise(gradient + momentum * velocity, cfg))


class Updater(abc.ABC):
    """An optimiser for one group of weights. A step calls the methods in this order, each for all groups in turn."""

    scratch: ClassVar[tuple[str, ...]] = ()  # The attributes that no step reads from the one before.

    def __init__(self, declared: dict[str, Declared], job: Job) -> None:
        self.weights = {name: d.weight for name, d in declared.items()}
        self.job = job

    @staticmethod
    def group(declared: Declared) -> tuple[Any, ...]:
        """Weights for which this is equal share one instance."""
        return ()

    @abc.abstractmethod
    def start_reduce(self, plan: Plan) -> Wait:
        """Begin to sum the ranks' gradients."""

    @abc.abstractmethod
    def squared_norm(self) -> Tensor:
        """This rank's part of that of the summed gradient."""

    @abc.abstractmethod
    def start_update(self, clip: Tensor, plan: Plan) -> Wait:
        """Begin the update, from the gradient times `clip`."""

    @abc.abstractmethod
    def apply(self, plan: Plan) -> None:
        """Change the weights."""

    @abc.abstractmethod
    def save(self, alone: bool) -> dict[str, Json]:
        """All its state by weight, for any number of ranks to load. If `alone`, other ranks may be dead."""

    @abc.abstractmethod
    def load(self, saved: dict[str, Json]) -> None:
        """Take up what `save` gave."""


class Muon(Updater):
    """For the matrices of one shape and role. They are stacked, and each rank orthogonalises its part of the stack.

    For another optimiser of matrices, override `update`. What it keeps between steps goes in `state`.
    """

    scratch = ("part", "stack")

    def __init__(self, declared: dict[str, Declared], job: Job) -> None:
        super().__init__(declared, job)
        self.role = roles(job.cfg)[next(iter(declared.values())).role]
        self.matrices = matrices(*(weight.detach() for weight in self.weights.values()))
        each = math.ceil(len(self.matrices) / job.world.size)
        zeros = self.matrices[0].new_zeros(each, *self.matrices[0].shape)
        self.state = {"momentum": zeros}  # Each has a row for every matrix of this rank's part.
        self.part = zeros.to(getattr(torch, job.cfg.compute_dtype), copy=True)
        self.stack = self.part.new_zeros(each * job.world.size, *zeros.shape[1:])  # The padding stays zero.

    @staticmethod
    def group(declared: Declared) -> tuple[Any, ...]:
        return declared.weight.shape[-2:], declared.role

    def start_reduce(self, plan: Plan) -> Wait:
        torch._foreach_copy_(self.stack[: len(self.matrices)].unbind(), matrices(*gradients(self.weights.values())))
        wait = self.job.world.start_scatter_sum(self.part, self.stack)
        decay = plan.lr_scale * self.role.lr * self.role.weight_decay
        torch._foreach_mul_(self.matrices, 1 - decay)  # Work that needs no gradient hides the traffic.
        return wait

    def squared_norm(self) -> Tensor:
        return torch.linalg.vector_norm(self.part, dtype=torch.float32).square()

    def start_update(self, clip: Tensor, plan: Plan) -> Wait:
        self.update(clip, plan)
        return self.job.world.start_gather(self.stack, self.part)

    def update(self, clip: Tensor, plan: Plan) -> None:
        """Turn the gradients in `part` into their updates."""
        cfg = self.job.cfg
        momentum = clip.new_full((), plan.momentum)  # A tensor, since each new number would be a new graph.
        compiled(muon_update, cfg.compile)(self.part, self.state["momentum"], clip, momentum, cfg)

    def apply(self, plan: Plan) -> None:
        _, rows, columns = self.part.shape
        lr = plan.lr_scale * self.role.lr * max(1, rows / columns) ** 0.5
        torch._foreach_add_(self.matrices, self.stack[: len(self.matrices)].float().unbind(), alpha=-lr)

    def save(self, alone: bool) -> dict[str, Json]:
        counts = [len(matrices(weight)) for weight in self.weights.values()]
        world = self.job.world
        rows = {key: world.joined(part, alone)[: sum(counts)].split(counts) for key, part in self.state.items()}
        return {name: {key: rows[key][index] for key in rows} for index, name in enumerate(self.weights)}

    def load(self, saved: dict[str, Json]) -> None:
        each = len(self.part)
        for key in saved[next(iter(self.weights))]:
            mine = torch.cat([saved[name][key] for name in self.weights])[self.job.world.rank * each :][:each]
            self.state[key] = mine.new_zeros(each, *mine.shape[1:], device=self.part.device)
            self.state[key][: len(mine)] = mine


class AdamW(Updater):
    """Every rank takes the whole step itself. For another of torch's optimisers, override `build`."""

    def __init__(self, declared: dict[str, Declared], job: Job) -> None:
        super().__init__(declared, job)
        groups = []
        for name, role in roles(job.cfg).items():
            if weights := [d.weight for d in declared.values() if d.role == name]:
                groups.append({"params": weights, "full_lr": role.lr, "weight_decay": role.weight_decay})
        self.inner = self.build(groups, job.cfg)

    def build(self, groups: list[Json], cfg: Config) -> torch.optim.Optimizer:
        return torch.optim.AdamW(groups, betas=(cfg.beta1, cfg.beta2), eps=cfg.adam_eps, fused=True)

    def start_reduce(self, plan: Plan) -> Wait:
        self.flat = flat_gradient(list(self.weights.values())).to(getattr(torch, self.job.cfg.compute_dtype))
        return self.job.world.start_sum(self.flat)

    def squared_norm(self) -> Tensor:
        self.flat = self.flat.float()
        return self.flat.square().sum() / self.job.world.size

    def start_update(self, clip: Tensor, plan: Plan) -> Wait:
        set_gradients(list(self.weights.values()), self.flat.mul_(clip))
        del self.flat
        return lambda: None

    def apply(self, plan: Plan) -> None:
        for group in self.inner.param_groups:
            group["lr"] = plan.lr_scale * group["full_lr"]
        self.inner.step()

    def save(self, alone: bool) -> dict[str, Json]:
        return {name: self.inner.state[weight] for name, weight in self.weights.items()}

    def load(self, saved: dict[str, Json]) -> None:
        for name, weight in self.weights.items():
            self.inner.state[weight] = copied_to(self.job.world.device, saved[name])


OPTIMIZERS: dict[str, type[Updater]] = {"adamw": AdamW, "muon": Muon}


def gradients(weights: Iterable[Tensor]) -> list[Tensor]:
    """Zeros stand in where this rank had no work, or the forward pass did not reach a weight."""
    return [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]


def flat_gradient(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([gradient.flatten() for gradient in gradients(weights)])


def set_gradients(weights: Sequence[Tensor], flat: Tensor) -> None:
    for weight, part in zip(weights, flat.split([weight.numel() for weight in weights])):
        weight.grad = part.view_as(weight)


def clip_factor(length: Tensor, limit: float) -> Tensor:
    return ((limit or math.inf) / (length + 1e-6)).clamp(max=1)


class Optimizer:
    """Gives each weight to the optimiser of its role."""

    def __init__(self, model: GPT, job: Job) -> None:
        self.job = job
        groups: dict[tuple[Any, ...], dict[str, Declared]] = {}
        for name, declared in declarations(model, job.cfg).items():
            kind = roles(job.cfg)[declared.role].optimizer
            if declared.weight.requires_grad:
                groups.setdefault((kind, *OPTIMIZERS[kind].group(declared)), {})[name] = declared
        self.updaters = [OPTIMIZERS[key[0]](groups[key], job) for key in sorted(groups)]

    @torch.no_grad()
    def step(self, plan: Plan) -> Tensor:
        """Sum the ranks' gradients, clip once, and update. Returns the norm before clipping."""
        for wait in [updater.start_reduce(plan) for updater in self.updaters]:
            wait()
        squared = torch.stack([updater.squared_norm() for updater in self.updaters]).sum()
        self.job.world.sum(squared)
        length = squared.sqrt()
        clip = clip_factor(length, self.job.cfg.grad_clip_norm)
        waits = [updater.start_update(clip, plan) for updater in self.updaters]  # One travels while the next is made.
        for updater, wait in zip(self.updaters, waits):
            wait()
            updater.apply(plan)
        return length


# ---- Schedule --------------------------------------------------------------------------------------------------------
# Ranks that each trust their own clock leave the loop at different steps and hang. So everything here is a function
# of the step and of one time that all ranks have agreed on.

SWA_BELOW = 0.2  # The multiplier of the learning rate under which snapshots are averaged.


class Plan(NamedTuple):
    """All that changes from step to step. Warm-up compiles each mix of the fields that are not floats.

    The optimisers are given it, and the model reads a field through a `Scheduled`.
    """

    progress: float
    lr_scale: float
    momentum: float
    seq_len: int  # Of the ordinary shares. It must divide TRAIN_SEQ_LEN, unless TRAIN_ROW_LEN is set.
    batch_tokens: int  # Up to TRAIN_BATCH_TOKENS, with whole rows in every share.
    looped: bool
    qat: bool
    swa: bool


def plan_step(cfg: Config, step: int, seconds: float) -> Plan:
    """Whichever of the clock and ITERATIONS binds first sets the pace."""
    progress = min(1.0, max(step / max(1, cfg.iterations), seconds / cfg._loop_seconds))
    # A warmdown is never longer than the run. Else a short run, or a slow first step, would start in its last phase.
    lr_scale = min(1.0, max(warmdown(cfg, step, seconds, progress), 1 - progress, cfg.min_lr))
    plan = Plan(
        progress=progress,
        lr_scale=float(lr_scale),
        momentum=muon_momentum(cfg, step, lr_scale),
        seq_len=cfg.train_seq_len,
        batch_tokens=cfg.train_batch_tokens,
        looped=cfg.num_loops > 0 and cfg.loops_enabled and progress >= cfg.enable_looping_at,
        qat=cfg._late_qat and lr_scale < cfg.late_qat_threshold,
        swa=cfg.swa_enabled and cfg.swa_every > 0 and lr_scale < SWA_BELOW,
    )
    scheduled = [length for length, until in length_schedule(cfg) if progress < until]
    return plan._replace(seq_len=scheduled[0]) if scheduled else plan


def muon_momentum(cfg: Config, step: int, lr_scale: float) -> float:
    ramp = min(1, step / cfg.muon_momentum_warmup_steps) if cfg.muon_momentum_warmup_steps else 1
    warm = (1 - ramp) * cfg.muon_momentum_warmup_start + ramp * cfg.muon_momentum
    kept = max(lr_scale, 0.25) if cfg.muon_momentum_cooled else 1
    return kept * warm + (1 - kept) * cfg.muon_momentum_cooled


def warmdown(cfg: Config, step: int, seconds: float, progress: float) -> float:
    """What is left of the run, in lengths of its warmdown."""
    if cfg.warmdown_frac:
        return (1 - progress) / cfg.warmdown_frac
    affordable = (cfg._loop_seconds - seconds) * step / seconds if step and seconds else math.inf
    return min(cfg.iterations - step, affordable) / cfg.warmdown_iters if cfg.warmdown_iters else 1


def out_of_time(cfg: Config, seconds: float, step_seconds: float) -> bool:
    """Stop ahead of the limit, with room for a step that is twice as slow as this."""
    return seconds + 2 * step_seconds >= cfg._loop_seconds


class Averages:
    """The EMA and the SWA of the weights. What is exported is the mean of those that exist."""

    def __init__(self, model: GPT, cfg: Config) -> None:
        self.cfg = cfg
        self.weights = weights_of(model)
        self.unlearned = {name: self.weights[name] for name, w in model.named_parameters() if not w.requires_grad}
        self.means: dict[str, Weights] = {}
        self.counts = {"ema": 0, "swa": 0}  # Steps so far in each one's phase.

    def update(self, swa: bool) -> None:
        if decay := self.cfg.ema_decay:
            self.counts["ema"] += 1
            # Bias-corrected: the plain form would leave much of the initial weights in a short run.
            self._blend("ema", (1 - decay) / (1 - decay ** self.counts["ema"]))
        if swa:
            snapshots, since = divmod(self.counts["swa"], self.cfg.swa_every)
            self.counts["swa"] += 1
            if not since:
                self._blend("swa", 1 / (snapshots + 1))

    def _blend(self, kind: str, share: float) -> None:
        if kind not in self.means:
            self.means[kind] = {name: weight.clone() for name, weight in self.weights.items()}
        torch._foreach_lerp_(list(self.means[kind].values()), list(self.weights.values()), share)

    def result(self) -> Weights:
        means = list(self.means.values()) or [self.weights]
        result = {name: torch.stack([mean[name] for mean in means]).mean(0) for name in self.weights}
        return result | self.unlearned  # A switch must not be saved half on.


# ---- Training --------------------------------------------------------------------------------------------------------


class Trainer:
    """All that a step changes, and so all that a checkpoint holds. A step is `batches`, `backward` and `update`."""

    scratch = ("qat", "figures")

    def __init__(self, job: Job, model: GPT) -> None:
        self.job = job
        self.model = model.train()
        self.qat = torch.zeros(2, device=job.world.device)
        attach_qat(model, job.cfg, self.qat)
        self.scheduled = [module for module in model.modules() if isinstance(module, Scheduled)]
        for module in self.scheduled:
            need(module.field in Plan._fields, f"Scheduled({module.field!r}) names no field. Add it to `Plan`.")
        self.reset()

    def reset(self) -> None:
        self.optimizer = Optimizer(self.model, self.job)
        self.averages = Averages(self.model, self.job.cfg)
        self.step = 0
        self.tokens_seen = 0
        self.seconds = 0.0  # On the clock, as the ranks last agreed.
        self.cursor = (0, 0)  # The place in the data.
        self.figures: Figures = {}  # From `training_loss`: their means over this rank's part of the last step.
        self.step_seconds = 0.0  # A guess at a step's time, until some have been taken; 0 for none.
        # Late quantisation-aware training (QAT) rounds to int6 less this many bits. It is found when that starts.
        self.qat_grid: float | None = None

    def batches(self, blocks: np.ndarray, plan: Plan) -> list[Batch]:
        """This rank's microbatches of a step's text, which every rank holds whole. MIX_LAYOUT deals its sequences."""
        return rank_batches(self.job, blocks, plan, self.model.mask_id)

    def backward(self, batches: Iterable[Batch], plan: Plan) -> Tensor:
        """Accumulate this rank's part of the gradient of the step's mean loss, and return its part of that loss."""
        cfg = self.job.cfg
        self.qat[0].fill_(plan.qat)
        self.qat[1].fill_(INT6_LEVELS / 2 ** (self.qat_grid or 0))
        for module in self.scheduled:
            module.value.fill_(getattr(plan, module.field))
        how = Pass(looped=plan.looped, longest=cfg.train_seq_len if cfg.train_row_len else 0)
        how = how._replace(compiles_blocks=cfg.compile_blocks and not cfg.compile)
        total = self.qat.new_zeros(())
        noted: dict[str, list[Tensor]] = {}
        for batch in batches:
            losses, figures = compiled(training_loss, cfg.compile, cfg.graph_breaks)(self.model, batch, how)
            if losses.shape != batch.targets.shape:
                raise UserError("`training_loss` must give a loss for each target, [B, T]. Add a mean to them all.")
            loss = losses.sum() / plan.batch_tokens
            loss.backward()
            total += loss.detach()
            for name, value in figures.items():
                noted.setdefault(name, []).append(value.detach().float().mean())
        self.figures = {name: torch.stack(values).mean() for name, values in noted.items()}
        return total

    def update(self, plan: Plan) -> Tensor:
        """Apply the gradient, and return its norm and the weights'."""
        world = self.job.world
        gradient_norm = self.optimizer.step(plan)
        self.model.zero_grad()
        for weight in self.averages.unlearned.values():
            if weight.numel() <= 2**16 and weight.is_floating_point():  # Each rank moves a running mean alone.
                world.sum(weight.div_(world.size))
        self.averages.update(plan.swa)
        self.step += 1
        self.tokens_seen += plan.batch_tokens
        weight_norm = torch.stack(torch._foreach_norm(list(self.averages.weights.values()))).norm()
        return torch.stack([gradient_norm, weight_norm])


class Loop:
    """Steps until a limit, the target or an interrupt. Its `monitor` keeps the clock, the log and the checkpoints."""

    def __init__(self, trainer: Trainer, loader: Loader, checkpoints: Checkpoints, interrupts: Interrupts) -> None:
        self.trainer = trainer
        self.plan = plan_step(trainer.job.cfg, trainer.step, trainer.seconds)
        self.upcoming = Prefetch(loader, trainer.cursor, trainer.job.world.lead, interrupts)
        kind = EmulatedMonitor if trainer.job.cfg.emulate_gpus else Monitor
        self.monitor = kind(trainer, checkpoints, interrupts)  # This starts the clock.

    def run(self, validate: Callable[[], float], grid_search: GridSearch) -> str:
        """Returns why it ended: "iterations", "wallclock_cap", "target_val_bpb" or "paused"."""
        trainer = self.trainer
        monitor = self.monitor
        cfg = self.trainer.job.cfg
        while trainer.step < cfg.iterations:
            if trainer.step and monitor.is_out_of_time():
                return "wallclock_cap"
            seconds = monitor.expected_seconds()  # A GPU's last steps are not yet in `trainer.seconds`.
            plan = plan_step(cfg, trainer.step, seconds)
            if plan.qat and trainer.qat_grid is None:
                if monitor.find_qat_grid(grid_search):
                    continue  # That took time.
                plan = plan._replace(qat=False)  # Too late to find a grid, and on any other QAT is no use.
            self.step(plan)
            validates = cfg.val_loss_every and trainer.step % cfg.val_loss_every == 0 and trainer.step < cfg.iterations
            monitor.catch_up(wholly=bool(validates))
            if validates and not monitor.interrupted:
                if validate() <= cfg.target_val_bpb:
                    return "target_val_bpb"
                monitor.clock.start(monitor.agreed_seconds)  # Validation is off the clock.
            monitor.save_if_due()
            if monitor.interrupted:
                return "paused"
        return "iterations"

    def step(self, plan: Plan) -> None:
        """Queue one step on the device, and load the next one's text while it works."""
        trainer = self.trainer
        world = self.trainer.job.world
        self.plan = plan
        self.monitor.announce(plan)
        seed = digest([trainer.job.cfg.seed, world.rank, trainer.step])  # So a resumed run has the same dropout.
        world.seed(int(seed[:8], 16))
        blocks, cursor = self.upcoming.pop(plan.batch_tokens)
        batches = trainer.batches(blocks, plan)
        began = world.stamp()
        loss = trainer.backward(batches, plan)
        computed = world.stamp()
        norms = trainer.update(plan)
        trainer.cursor = cursor
        asked = time.perf_counter()
        self.upcoming.refill()
        figures = torch.stack([loss, *norms, *trainer.figures.values()])
        self.monitor.add(plan, figures, began, computed, waited=time.perf_counter() - asked)


def complete(run: Run, saved: Json | None) -> Json | None:
    """A whole run, and its result; None if it stops early. A stage whose file is there already is not repeated."""
    folder = run.folder
    open_log(run)
    if saved:
        adopt(run, saved)  # START_FROM's.
    trains = not folder.whole
    exports = "model.bin" not in folder.whole
    rehearsal = rehearse(run, trains, exports)
    if trains and not train(run, rehearsal):
        return None
    if run.job.cfg.stop_after == "train":
        stop_after_training(run, rehearsal)
        return None
    if exports:
        export(run, folder.load("weights.pt"), rehearsal)
    return score(run, folder.load("model.bin"), rehearsal)


# ......................................................................................................................
# That is all of training. You can stop reading here.
# ......................................................................................................................

# ---- Evaluation ------------------------------------------------------------------------------------------------------
# Every mode is a list of spans that covers each target once. Target i is token i + 1, predicted at position i.

STREAM_PIECE = 16  # Length of a piece of stream evaluation over EVAL_SEQ_LEN; the rotary table must reach that far.
UNMARKED_SPAN = 1024  # Tokens that stand in for a document in data that marks none.


class Window(NamedTuple):
    start: int  # First position that the model reads.
    first: int  # First target that it scores.
    end: int


def document_edges(tokens: np.ndarray, bos_id: int) -> np.ndarray:
    """The first target of each document, and then the number of targets. A document's last is the next one's marker."""
    targets = len(tokens) - 1
    starts = np.flatnonzero(tokens == bos_id) if bos_id >= 0 else np.arange(0, targets, UNMARKED_SPAN)
    return np.unique(np.r_[0, starts, targets])


def document_starts(edges: np.ndarray, positions: Any) -> np.ndarray:
    return edges[edges.searchsorted(positions, side="right") - 1]


def next_edges(edges: np.ndarray, positions: Iterable[float]) -> list[int]:
    return edges[edges.searchsorted([min(position, int(edges[-1])) for position in positions])].tolist()


def plan_windows(span: Window, length: int, stride: int) -> list[Window]:
    """Cover the span's targets, the tail too. Each window but the first scores the last `stride` of its `length`."""
    start = max(span.start, span.first + stride - length)
    first = span.first
    windows = []
    while first < span.end:
        windows.append(Window(start, first, min(start + length, span.end)))
        start += stride
        first = windows[-1].end
    return windows


def plan_document_windows(tokens: np.ndarray, bos_id: int, length: int, stride: int) -> list[Window]:
    """Cover the targets so that each sees its document from the start, or else at least `length - stride` of it."""
    edges = document_edges(tokens, bos_id)
    first = 0
    targets = len(tokens) - 1
    windows = []
    while first < targets:
        start = max(int(document_starts(edges, first)), first + stride - length)
        windows.append(Window(start, first, min(start + length, targets)))
        first = windows[-1].end
    return windows


class Score(NamedTuple):
    loss: float
    bpb: float
    seconds: float
    losses: Tensor  # The nats of every target.
    unmixed: Score | None = None  # With corrections, such as the mixer, the score of the same pass without them.


def bits_per_byte(nats: float, text_bytes: int) -> float:
    return nats / math.log(2) / text_bytes


class Prediction(NamedTuple):
    losses: Tensor  # [B, T]
    log_probs: Tensor | None = None  # [B, T, V], if anything needs them.


def token_distributions(model: GPT, batch: Batch, how: Pass) -> tuple[Tensor, Tensor]:
    """The losses, and the distributions behind them."""
    logits = forward_pass(model, batch.inputs, batch.bounds, how).logits
    cap = model.cfg.logit_softcap
    losses = model.ops.loss(logits, last_positions(batch.targets, how.last), cap)
    return losses, softcap(logits.detach(), cap).log_softmax(-1)


class Stages:
    """The runs of targets that all ranks finish in turn. With nothing to learn between them, there is one."""

    def __init__(self, targets: int, world: World) -> None:
        self.world = world
        self.ranges = [range(targets)]
        self.own_targets = targets / world.size  # An evaluator that deals them unevenly corrects this.
        self.seconds = {"setup": 0.0, "mixing": 0.0, "learning": 0.0}  # That corrections have taken.

    def share(self, windows: list[Window], stage: range) -> list[Window]:
        """The windows that this rank scores in this stage."""
        return windows[self.world.rank :: self.world.size]

    def corrected(self, log_probs: Tensor, rows: np.ndarray, positions: np.ndarray) -> Iterator[tuple[Any, Tensor]]:
        """Some of the positions at a time, with better distributions than their rows of log_probs [any, V]."""
        return iter(())

    def learn(self, stage: range, targets: np.ndarray) -> None:
        """Every rank calls this once the stage is scored."""

    def seconds_owed(self) -> float:
        """The time that `corrected` should need for the targets that this rank has left."""
        return 0.0

    def report(self) -> None:
        """Every rank calls this at the end."""


class Scorecard:
    """The loss of every target, with proof that each was scored once. Only it looks a target up in a correction."""

    def __init__(self, tokens: np.ndarray, world: World, stages: Stages | None = None) -> None:
        self.tokens = tokens
        self.world = world
        self.stages = stages or Stages(len(tokens) - 1, world)
        self.nats = torch.zeros(len(tokens) - 1, device=world.device)
        self.unmixed = torch.zeros_like(self.nats) if stages else self.nats  # The model's own.
        self.visits = np.zeros(len(tokens) - 1, np.uint8)

    def add(self, prediction: Prediction, windows: Sequence[Window], skipped: int = 0) -> None:
        """The prediction lacks the first `skipped` positions of each window."""
        for row, (start, first, end) in zip(prediction.losses.detach(), windows):
            self.nats[first:end] = row[first - start - skipped : end - start - skipped]
            self.visits[first:end] += 1
        if prediction.log_probs is not None:
            length = prediction.log_probs.size(1)
            positions = np.concatenate([np.arange(first, end) for _, first, end in windows])
            shifts = [row * length - skipped - window.start for row, window in enumerate(windows)]
            rows = positions + np.repeat(shifts, [end - first for _, first, end in windows])
            self.add_distributions(prediction.log_probs.flatten(0, 1), rows, positions)

    def add_distributions(self, log_probs: Tensor, rows: np.ndarray, positions: np.ndarray) -> None:
        where = self.world.upload(positions)
        self.unmixed[where] = self.nats[where]
        for some, log_q in self.stages.corrected(log_probs, rows, positions):
            self.look_up(log_q, some)

    def look_up(self, log_q: Tensor, positions: np.ndarray) -> None:
        where, targets = self.world.upload([positions, self.tokens[positions + 1]])
        self.nats[where] = -log_q.gather(1, targets[:, None])[:, 0]

    def end_stage(self, stage: range) -> None:
        """Every rank calls this once it has entered its share. Only now may anything learn from those targets."""
        self.stages.learn(stage, self.tokens[stage.start + 1 : stage.stop + 1])

    def close(self) -> Tensor:
        self.stages.report()
        visits = self.world.upload(self.visits)
        self.world.sum(visits)
        self.world.sum(self.nats)
        if self.unmixed is not self.nats:
            self.world.sum(self.unmixed)
        if not (visits == 1).all():
            raise AssertionError("a target was skipped or scored twice")
        return self.nats


def window_batch(model: GPT, tokens: np.ndarray, windows: Sequence[Window], rows: int, length: int) -> Batch:
    inputs = np.full((rows, length), int(model.bos_id == 0))  # Padding must not look like many documents.
    targets = np.full((rows, length), -1)
    for row, (start, first, end) in enumerate(windows):
        inputs[row, : end - start] = tokens[start:end]
        targets[row, first - start : end - start] = tokens[first + 1 : end + 1]
    return make_batch(inputs, targets, model.mask_id, model.rotation.device)


class Evaluator(abc.ABC):
    """One way to give every target its context, with all that the rest of a run needs to know of it."""

    label: ClassVar[str]  # In the log's lines of scores.
    remedy: ClassVar[str] = "Lower EVAL_SEQ_LEN"  # For when it would overrun MAX_EVAL_SECONDS.
    graphs: ClassVar[int] = 1
    frozen: Plain  # What scores the rest when time runs short.
    how: Pass

    def __init__(self, job: Job, model: GPT, distributions: bool = False) -> None:
        self.job = job
        self.cfg = job.cfg
        self.model = model.eval()
        self.distributions = distributions

    @functools.cached_property
    def budget(self) -> Budget:
        """Its clock starts at its first use."""
        return Budget(self.job, self.frozen)

    def run_graph(self, model: GPT, batch: Batch, compiles: bool) -> Prediction:
        function = token_distributions if self.distributions else token_losses
        return Prediction(*tree_leaves(compiled(function, compiles, self.cfg.graph_breaks)(model, batch, self.how)))

    @staticmethod
    def fault(cfg: Config) -> str:
        """What is wrong with these settings for it, if anything."""
        return ""

    @abc.abstractmethod
    def score(self, card: Scorecard) -> int:
        """Enter this rank's targets. Returns how many of all ranks' were scored frozen for lack of time."""

    @abc.abstractmethod
    def work(self, tokens: np.ndarray) -> float:
        """The positions that the busiest rank puts through the model, which the time follows."""

    @abc.abstractmethod
    def rehearsal_tokens(self) -> np.ndarray:
        """Random text that gives every rank a full batch, and then a tail."""


class Plain(Evaluator):
    """The frozen model on consecutive pieces. The other frozen modes differ only in their windows."""

    label = "roundtrip"

    def __init__(self, job: Job, model: GPT, distributions: bool = False, most_rows: int = 2**62) -> None:
        super().__init__(job, model, distributions)
        self.frozen = self
        self.length, self.stride, self.how = self.geometry(job.cfg.eval_seq_len)
        self.rows = max(1, min(most_rows, job.cfg.micro_batch_tokens // self.length))

    def geometry(self, context: int) -> tuple[int, int, Pass]:
        """A window's length, the distance to the next, and the pass."""
        return context, context, Pass()

    def windows(self, tokens: np.ndarray) -> list[Window]:
        return plan_windows(Window(0, 0, len(tokens) - 1), self.length, self.stride)

    def frozen_windows(self, tokens: np.ndarray) -> int:
        return len(self.windows(tokens))

    def predict(self, batch: Batch) -> Prediction:
        return self.run_graph(self.model, batch, self.cfg.compile)

    def batches(self, tokens: np.ndarray, windows: Sequence[Window]) -> Iterator[tuple[Batch, Sequence[Window]]]:
        for at in range(0, len(windows), self.rows):
            some = windows[at : at + self.rows]
            # Compiled code sees one shape, however short the tail is.
            shape = (self.rows, self.length) if self.cfg.compile else (len(some), max(w.end - w.start for w in some))
            yield window_batch(self.model, tokens, some, *shape), some

    @torch.no_grad()
    def score_windows(self, card: Scorecard, windows: Sequence[Window], shown: bool = False) -> None:
        for i, (batch, some) in enumerate(self.batches(card.tokens, windows)):
            card.add(self.predict(batch), some)
            if shown:
                self.job.log.progress("evaluation", i * self.rows / len(windows))

    def score(self, card: Scorecard) -> int:
        windows = self.windows(card.tokens)
        for stage in card.stages.ranges:
            self.score_windows(card, card.stages.share(windows, stage), shown=True)
            card.end_stage(stage)
        return 0

    def work(self, tokens: np.ndarray) -> float:
        windows = math.ceil(len(self.windows(tokens)) / self.job.world.size)
        padding = -windows % self.rows if self.cfg.compile else 0
        return (windows + padding) * self.length

    def rehearsal_tokens(self, at_least: int = 0) -> np.ndarray:
        count = max(at_least, self.length + (self.rows * self.job.world.size - 1) * self.stride + 2)
        return random_tokens(self.cfg, self.model.bos_id, count, count // 500)


class Sliding(Plain):
    label = "sliding_window"
    remedy = "Raise EVAL_STRIDE, or set EVAL_MODE=stream"

    @staticmethod
    def fault(cfg: Config) -> str:
        return "EVAL_STRIDE must be at most EVAL_SEQ_LEN." if cfg.eval_stride > cfg.eval_seq_len else ""

    def geometry(self, context: int) -> tuple[int, int, Pass]:
        return context, self.cfg.eval_stride, Pass()


class Stream(Plain):
    """Long pieces, in which no layer looks back further than the context.

    Under document masks every query trains with its segment's first key in sight, and heads may rest on that key. A
    lookback would take it away, so such a model streams in windows that start where documents do.
    """

    label = "stream"

    def geometry(self, context: int) -> tuple[int, int, Pass]:
        if self.model.cfg.doc_mask:
            return context, max(1, context // 4), Pass()
        piece = STREAM_PIECE * context
        lookback = context - 1
        return piece, piece - lookback, Pass(lookback=lookback)

    def windows(self, tokens: np.ndarray) -> list[Window]:
        if self.model.cfg.doc_mask:
            return plan_document_windows(tokens, self.model.bos_id, self.length, self.stride)
        return super().windows(tokens)


class Budget:
    """Says when test-time training must stop, so that the rest can be scored frozen inside MAX_EVAL_SECONDS."""

    SECOND_LOOKS = 3  # A batch is timed again up to so often before the answer is no.

    def __init__(self, job: Job, frozen: Plain) -> None:
        self.world = job.world
        self.frozen = frozen
        self.start = job.world.now()
        self.limit = 0.97 * (job.cfg.max_eval_seconds or math.inf)
        self.longest_step = 0.0
        self.time_batch()

    def time_batch(self) -> None:
        frozen = self.frozen
        start = self.world.now()
        blank = Scorecard(np.zeros(frozen.length + 1, int), self.world)
        frozen.score_windows(blank, [Window(0, 0, frozen.length)] * frozen.rows)
        self.checked = self.world.now()
        self.batch_seconds = self.checked - start
        # A machine's speed drifts, so look again now and then, for at most a hundredth of the time.
        self.stale_at = self.checked + max(self.limit / 20, 100 * self.batch_seconds)

    def agree(self, *numbers: float) -> np.ndarray:
        """The largest of each over the ranks. Waiting for the others is no step of this one's."""
        largest = self.world.gather_numbers(*numbers).max(0)
        self.checked = time.perf_counter()
        return largest

    def spare(self, frozen_windows: float, reserve: float) -> float:
        """The seconds that are left over, as last checked."""
        batches = 1.25 * (frozen_windows / self.frozen.rows + 2) + self.SECOND_LOOKS
        return self.limit - (self.checked - self.start) - 2 * self.longest_step - batches * self.batch_seconds - reserve

    def allows_step(self, frozen_windows: float, reserve: float = 0.0) -> bool:
        """Whether there is time for a step, then these windows, and `reserve` seconds more."""
        now = time.perf_counter()
        self.longest_step = max(0.9 * self.longest_step, now - self.checked)
        self.checked = now
        if now > self.stale_at:
            self.time_batch()
        for _ in range(self.SECOND_LOOKS):
            # The last timing may have met a stall, which thousands of batches would multiply.
            if self.spare(frozen_windows, reserve) <= 0 and self.checked - self.start < self.limit:
                self.time_batch()
        return self.spare(frozen_windows, reserve) > 0


class Sgd(Evaluator):
    """Go through the stream in chunks, training all weights on each after scoring it. This changes the model."""

    label = "ttt_sgd"
    remedy = "It will stop adapting early. Lower TTT_EPOCHS"
    graphs = 2

    def __init__(self, job: Job, model: GPT, distributions: bool = False) -> None:
        super().__init__(job, model, distributions)
        cfg = job.cfg
        self.frozen = FROZEN[cfg.eval_mode](job, model, distributions)
        rows = math.ceil(cfg.ttt_chunk_tokens / (cfg.eval_seq_len * job.world.size))
        self.learner = Plain(job, model, most_rows=rows)

    def score(self, card: Scorecard) -> int:
        cfg = self.cfg
        world = self.job.world
        targets = len(card.nats)
        windows = self.frozen.windows(card.tokens)
        budget = self.budget
        sgd = torch.optim.SGD(self.model.parameters(), cfg.ttt_lr, momentum=cfg.ttt_momentum)
        done = 0
        for _, group in itertools.groupby(windows, lambda window: window.first // cfg.ttt_chunk_tokens):
            chunk = list(group)
            # Score first: only scored targets may be learned from.
            self.frozen.score_windows(card, chunk[world.rank :: world.size])
            done += len(chunk)
            in_time = world.gather_numbers(budget.allows_step((len(windows) - done) / world.size)).all()
            if done == len(windows) or not in_time:
                break
            sgd.param_groups[0]["lr"] = cfg.ttt_lr * (1 + math.cos(math.pi * chunk[0].first / targets)) / 2
            self.learn(card.tokens, chunk[0].first, chunk[-1].end, sgd)
            self.job.log.progress("sgd evaluation", done / len(windows))
        self.frozen.score_windows(card, windows[done + world.rank :: world.size])
        return targets - chunk[-1].end

    def learn(self, tokens: np.ndarray, first: int, end: int, sgd: torch.optim.SGD) -> None:
        world = self.job.world
        weights = list(self.model.parameters())
        windows = plan_windows(Window(first, first, end), self.learner.length, self.learner.stride)
        for _ in range(self.cfg.ttt_epochs):
            for batch, _ in self.learner.batches(tokens, windows[world.rank :: world.size]):
                (self.learner.predict(batch).losses.sum() / (end - first)).backward()
            flat = flat_gradient(weights)
            world.sum(flat)
            set_gradients(weights, flat * clip_factor(flat.norm(), 1))
            sgd.step()
            sgd.zero_grad()

    def work(self, tokens: np.ndarray) -> float:
        learned = self.cfg.ttt_epochs * len(tokens) / self.job.world.size
        return self.frozen.work(tokens) + 3 * learned  # A step costs three forward passes.

    def rehearsal_tokens(self) -> np.ndarray:
        return self.frozen.rehearsal_tokens(at_least=self.frozen.length + 2 * self.cfg.ttt_chunk_tokens)


def root_gain(cfg: Config) -> float:
    """Both of an adapter's matrices are kept multiplied by this, so its gain costs no pass over the activations."""
    return math.sqrt(cfg.ttt_lora_alpha / cfg.ttt_lora_rank)


class Adapter(nn.Module):
    """Wraps a module and adds each document's own low-rank function of its input x [documents, T, any]."""

    def __init__(self, base: Any, documents: int, cfg: Config, generator: torch.Generator, whole: bool = False) -> None:
        """`base` is a linear layer, or else a `whole` part of a block, from the stream to the stream."""
        super().__init__()
        d_out, d_in = (cfg.model_dim, cfg.model_dim) if whole else base.weight.shape
        self.base = base
        # Every document starts from the same values, so its score does not depend on its neighbours.
        initial = (2 * torch.rand(d_in, cfg.ttt_lora_rank, generator=generator) - 1) / d_in**0.5
        self.down = nn.Parameter(root_gain(cfg) * initial.repeat(documents, 1, 1))
        self.up = filled(0, documents, cfg.ttt_lora_rank, d_out)

    @property
    def weight(self) -> Tensor:
        return self.base.weight

    def forward(self, x: Tensor, *rest: object, **options: Any) -> Tensor:
        if x.ndim != 3:  # Its rows are not documents.
            return self.base(x, *rest, **options)
        correction = torch.bmm(torch.bmm(x, self.down.to(x.dtype)), self.up.to(x.dtype))
        if "scale" in options:
            correction = (options["scale"] * correction).to(x.dtype)
        return self.base(x, *rest, **options) + correction


def adapted_parts(block: nn.Module, cfg: Config) -> Iterator[str]:
    """A block's linear layers, then `attn` and `mlp` as wholes. Those two stand for their own last layers."""
    passed_over = "mlp.* attn.out" + ("" if cfg.ttt_k_lora else " attn.k")
    linear = [path for path, part in block.named_modules() if isinstance(part, (Linear, nn.Linear))]
    yield from (path for path in linear if not matching([path], passed_over))
    yield from (name for name in ("attn", "mlp") if hasattr(block, name))


def with_adapters(model: GPT, cfg: Config, documents: int) -> GPT:
    """A frozen copy in which each pass through a layer has adapters of its own."""
    adapted: Any = model.unrolled().requires_grad_(False)
    adapted.cfg = replace(model.cfg, doc_mask=False)  # Each row is one document.
    wrap = functools.partial(Adapter, documents=documents, cfg=cfg, generator=torch.Generator().manual_seed(cfg.seed))
    for block in adapted.blocks:
        for path, part in block.named_modules():
            if matching([path], "attn.[qkv] mlp.up") and type(part) is Linear:  # Each step would cast them again.
                part.weight = nn.Parameter(part.weight.to(model.dtype), requires_grad=False)
        for path in adapted_parts(block, cfg):
            block.set_submodule(path, wrap(block.get_submodule(path), whole=path in ("attn", "mlp")))
    for path, head in list(adapted.head.named_modules(prefix="head")):
        if isinstance(head, (Linear, nn.Linear)):
            adapted.set_submodule(path, wrap(head))
    return adapted.to(model.rotation.device).eval()


class AdapterBank:
    """All adapters' weights as one tensor, a row for each document. Apart, each would cost launches to cast."""

    def __init__(self, model: GPT, cfg: Config) -> None:
        self.adapted = with_adapters(model, cfg, documents=1)
        adapters = [module for module in self.adapted.modules() if isinstance(module, Adapter)]
        self.slots = list(itertools.product(adapters, ("down", "up")))
        parts: list[Any] = [adapter._parameters.pop(name) for adapter, name in self.slots]
        self.shapes = [part.shape[1:] for part in parts]
        self.weights = self.initial = torch.cat([part.detach().flatten(1) for part in parts], 1)

    def lend(self, rows: int) -> None:
        """Give each adapter its part of the first rows, for one pass."""
        parts = self.weights.to(self.adapted.dtype)[:rows].split([shape.numel() for shape in self.shapes], 1)
        for (adapter, name), part, shape in zip(self.slots, parts, self.shapes):
            setattr(adapter, name, part.unflatten(1, shape))
            torch._dynamo.maybe_mark_dynamic(getattr(adapter, name), 0)


def split_documents(tokens: np.ndarray, bos_id: int) -> list[Window]:
    return [Window(first, first, end) for first, end in itertools.pairwise(document_edges(tokens, bos_id).tolist())]


class Lora(Evaluator):
    """Adapt to each document alone, from scratch, with documents side by side."""

    label = "ttt_lora"
    remedy = "It will stop adapting early. Raise TTT_CHUNK_SIZE"
    graphs = 3  # The compiler may split the range of its shapes.

    def __init__(self, job: Job, model: GPT, distributions: bool = False) -> None:
        super().__init__(job, model, distributions)
        self.frozen = Plain(job, model, distributions)
        self.frozen_stride = job.cfg.eval_seq_len // 2
        # Frozen weights keep no inputs, so twice training's tokens fit. But a card that is full has no room for more.
        is_full = job.cfg.recompute or job.cfg.micro_batch_tokens < LARGEST_MICROBATCH
        tokens = job.cfg.micro_batch_tokens * (1 if is_full and job.world.device.type == "cuda" else 2)
        self.rows = min(job.cfg.ttt_batch_size, max(1, tokens // job.cfg.eval_seq_len))
        self.how = Pass(last=job.cfg.ttt_chunk_size)
        self.worked = self.spent = 0.0  # The positions and the seconds of this rank's rounds so far.
        # A step's launches take as long as a GPU does to work through about so many positions.
        self.launch_work = 30000 if job.world.device.type == "cuda" else 0

    @functools.cached_property
    def bank(self) -> AdapterBank:
        return AdapterBank(self.model, self.cfg)

    @staticmethod
    def fault(cfg: Config) -> str:
        return "TTT_CHUNK_SIZE must be at most EVAL_SEQ_LEN." if cfg.ttt_chunk_size > cfg.eval_seq_len else ""

    def score(self, card: Scorecard) -> int:
        """A round adapts on the next documents of the stream. After the last that time allows, all are frozen.

        So no token's model depends on how long its document turns out to be, although a round sorts by that.
        """
        world = self.job.world
        adapted = self.bank.adapted
        if self.rows < self.cfg.ttt_batch_size:
            self.job.log(f"lora: MICRO_BATCH_TOKENS caps TTT_BATCH_SIZE at {self.rows}, which changes only the time")
        documents = split_documents(card.tokens, self.model.bos_id)
        later = self.total_windows = self.count_windows(documents) / world.size
        unadapted = done = 0
        for stage in card.stages.ranges:
            waiting = [span for span in documents if span.start in stage]
            while waiting:
                count = self.affordable(waiting, later, card.stages.seconds_owed(), has_stopped=unadapted > 0)
                now, waiting = (waiting[:count], waiting[count:]) if count else (waiting, [])
                share = self.deal(now)[world.rank]
                later -= self.count_windows(now) / world.size
                done += sum(span.end - span.first for span in share)
                card.stages.own_targets = done + (len(card.nats) - now[-1].end) / world.size
                left = self.adapt_round(adapted, card, share, later) if count else share
                unadapted += self.score_frozen(card, left)
            card.end_stage(stage)
        return int(world.gather_numbers(unadapted).sum())

    def affordable(self, waiting: list[Window], windows: float, reserve: float, has_stopped: bool) -> int:
        """How many of these documents the next round may take, if all that is left would make these frozen windows."""
        if not self.cfg.max_eval_seconds:
            return len(waiting)
        self.budget.allows_step(windows, reserve)
        figures = -self.budget.spare(windows, reserve), self.spent, self.worked, self.budget.batch_seconds, has_stopped
        short, spent, worked, batch_seconds, has_stopped = self.budget.agree(*figures)
        if has_stopped or short >= 0:
            return 0
        least = min(len(waiting), self.rows * self.job.world.size)  # Side by side, these would stop at one position.
        count = len(waiting) if worked else least  # The first round shows the pace.
        margin = 1.25
        while count > least and margin * self.extra_seconds(waiting[:count], spent / worked, batch_seconds) > -short:
            count //= 2
            margin = 2  # More rounds will follow, each with a better knowledge of the pace.
        return max(count, least)

    def extra_seconds(self, documents: list[Window], pace: float, batch_seconds: float) -> float:
        """That adapting on these takes, beyond scoring them frozen."""
        frozen_batches = self.count_windows(documents) / (self.frozen.rows * self.job.world.size)
        return pace * self.round_work(documents) - batch_seconds * frozen_batches

    def round_work(self, documents: list[Window]) -> float:
        return max(sum(map(self.batch_work, self.batches(share))) for share in self.deal(documents))

    def adapt_round(self, adapted: GPT, card: Scorecard, share: list[Window], later: float) -> list[Window]:
        """Returns what is left unscored, which is nothing unless time runs out in this round."""

        def in_time(left: int) -> bool:
            self.job.log.progress("lora evaluation", 1 - (left + later) / self.total_windows)
            return self.budget.allows_step(left + later, card.stages.seconds_owed())

        start = self.job.world.now() - card.stages.seconds["mixing"]  # Which is owed apart.
        left = self.adapt_while(in_time, adapted, card, share)
        self.spent += self.job.world.now() - card.stages.seconds["mixing"] - start
        self.worked += sum(map(self.batch_work, self.batches(share)))
        return left

    def deal(self, documents: list[Window]) -> list[list[Window]]:
        """Each rank's documents, longest first, so that a batch holds those of like length and all end together."""
        ranks = self.job.world.size
        documents = sorted(documents, key=lambda span: span.start - span.end)
        if len(documents) <= ranks * self.rows:  # With one batch a rank, the long ones are better apart.
            return [documents[rank::ranks] for rank in range(ranks)]
        steps = np.array([math.ceil((span.end - span.start) / self.cfg.ttt_chunk_size) for span in documents])
        positions = self.step_shapes(documents[:1])[1].cumsum()[steps - 1]

        def within(goal: float) -> list[list[Window]]:
            """The rank with the least work fills a batch, as far as the goal allows. Empty if some are left over."""
            shares: list[list[Window]] = [[] for _ in range(ranks)]
            loads = np.zeros(ranks)
            at = 0
            while at < len(documents):
                rank = loads.argmin()
                room = self.rows - len(shares[rank]) % self.rows
                launches = self.launch_work * steps[at] * (room == self.rows)  # A batch's first document sets them.
                totals = loads[rank] + launches + positions[at : at + room].cumsum()
                count = max(int((totals <= goal).sum()), 0 if shares[rank] else 1)  # One that overruns it runs alone.
                if not count:
                    return []
                shares[rank] += documents[at : at + count]
                loads[rank] = totals[count - 1]
                at += count
            return shares

        goals = np.geomspace(positions.sum() / ranks, 1 + (positions + self.launch_work * steps).sum(), 4096)
        return within(goals[bisect.bisect_left(goals, True, key=lambda goal: bool(within(goal)))])

    def batches(self, documents: list[Window]) -> list[list[Window]]:
        return [documents[at : at + self.rows] for at in range(0, len(documents), self.rows)]

    def step_shapes(self, batch: list[Window]) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the length of each step on these documents."""
        size = self.cfg.ttt_chunk_size
        lengths = np.array([span.end - span.start for span in batch])
        done = np.arange(0, lengths[0], size)
        rows = (lengths[:, None] > done).sum(0).clip(min=min(2, self.rows))
        return rows, (done + size).clip(max=self.cfg.eval_seq_len)

    def batch_work(self, batch: list[Window]) -> float:
        rows, lengths = self.step_shapes(batch)
        return float((rows * lengths + self.launch_work).sum())

    def adapt_while(
        self, in_time: Callable[[int], bool], adapted: GPT, card: Scorecard, documents: list[Window]
    ) -> list[Window]:
        """Returns what is left unscored. `in_time` is given the frozen windows that this would take."""
        waiting = deque(documents)
        active: list[Window] = []
        left = self.count_windows(waiting)
        while waiting and not active and in_time(left):
            batch = [waiting.popleft() for _ in range(min(self.rows, len(waiting)))]
            left -= self.count_windows(batch)
            for active in self.adapt(adapted, card, batch):
                if not in_time(left + self.count_windows(active)):
                    break
        return [*active, *waiting]

    def score_frozen(self, card: Scorecard, spans: list[Window]) -> int:
        windows = [window for span in spans for window in plan_windows(span, self.frozen.length, self.frozen_stride)]
        self.frozen.score_windows(card, windows)
        return sum(span.end - span.first for span in spans)

    def count_windows(self, spans: Iterable[Window]) -> int:
        return sum((span.end - span.first) // self.frozen_stride + 1 for span in spans)

    def frozen_windows(self, tokens: np.ndarray) -> int:
        return self.count_windows(split_documents(tokens, self.model.bos_id))

    def adapt(self, adapted: GPT, card: Scorecard, spans: list[Window]) -> Iterator[list[Window]]:
        """Score a chunk of each document, then take a step. After each, yield what is left of the documents."""
        size = self.cfg.ttt_chunk_size
        adam = self.start_afresh(max(len(spans), min(2, self.rows)))
        for reach in range(size, spans[0].end - spans[0].start + size, size):
            length = min(reach, self.cfg.eval_seq_len)
            windows = [Window(start + reach - length, first, min(first + size, end)) for start, first, end in spans]
            # Longest first, so the documents that go on keep their rows.
            spans = [span._replace(first=span.first + size) for span in spans if span.first + size < span.end]
            self.step(adapted, adam, card, windows, length, learns=bool(spans))
            yield spans

    def start_afresh(self, rows: int) -> torch.optim.AdamW:
        """Make fresh adapters, and their optimiser."""
        cfg = self.cfg
        weights = self.bank.weights = self.bank.initial.repeat(rows, 1).requires_grad_()
        betas = 0.0, cfg.ttt_beta2
        unit = root_gain(cfg) or 1  # Of the weights as they are kept.
        lr = cfg.ttt_lora_lr * unit
        return torch.optim.AdamW([weights], lr, betas, 1e-10 / unit, cfg.ttt_weight_decay / unit, fused=True)

    def step(self, adapted: GPT, adam: Any, card: Scorecard, windows: list[Window], length: int, learns: bool) -> None:
        rows = max(len(windows), min(2, self.rows))  # A single row would need a graph of its own.
        prediction = self.predict(adapted, window_batch(adapted, card.tokens, windows, rows, length))
        # Score first: only scored targets may be learned from.
        card.add(prediction, windows, length - self.cfg.ttt_chunk_size)
        if learns:
            prediction.losses.mean(1).sum().backward()
            adam.step()
            adam.zero_grad()

    def predict(self, adapted: GPT, batch: Batch) -> Prediction:
        self.bank.lend(len(batch.inputs))
        for tensor, dim in itertools.product((batch.inputs, batch.targets), (0, 1)):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        # The chunked back end loops over the length in Python, which would mean a graph for each length.
        return self.run_graph(adapted, batch, self.cfg.compile and self.cfg.attention != "chunked")

    def work(self, tokens: np.ndarray) -> float:
        timed_batch = self.frozen.rows * self.frozen.length  # The one that `Budget` times.
        return timed_batch + self.round_work(split_documents(tokens, self.model.bos_id))

    def rehearsal_tokens(self) -> np.ndarray:
        """On each rank, one document goes on after the others have ended."""
        cfg = self.cfg
        ranks = self.job.world.size
        lengths = [cfg.eval_seq_len + 2 * cfg.ttt_chunk_size] * ranks + [cfg.eval_seq_len] * (self.rows - 1) * ranks
        starts = np.cumsum([0, *lengths])
        tokens = random_tokens(cfg, self.model.bos_id, starts[-1] + 1, 0)
        tokens[starts] = self.model.bos_id
        return tokens


class Correction(abc.ABC):
    """A stage from distributions to better ones, such as the mixer. To add one, put it in CORRECTIONS.

    It is given every input at the start, for its indexes. At position t it may use those up to t.
    """

    def __init__(self, job: Job, inputs: np.ndarray, edges: np.ndarray) -> None:
        self.cfg = job.cfg
        self.world = job.world
        self.inputs = job.world.upload(inputs.astype(np.int32)).long()
        self.edges = edges
        self.steps: dict[range, int] = {}  # That `learn` will take after each stage.

    @staticmethod
    def is_on(cfg: Config) -> bool:
        return True

    @abc.abstractmethod
    def correct(self, log_p: Tensor, positions: np.ndarray) -> Tensor:
        """Logits [N, V] for these positions. Each document's come in order, once, and all on one rank."""

    def learn(self, stage: range, targets: np.ndarray) -> Iterator[None]:
        """From a stage that every rank has scored. It yields after each step, and may be left there."""
        return iter(())


def plan_stages(cfg: Config, edges: np.ndarray) -> list[range]:
    """The runs of targets between which corrections learn."""
    ends = sorted(set(next_edges(edges, [0, *cfg.mixer_learn_at, math.inf])))
    return [range(first, end) for first, end in itertools.pairwise(ends)]


def corrected_tiles(
    corrections: Sequence[Correction], log_probs: Tensor, rows: np.ndarray, positions: np.ndarray
) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Whatever a correction gives is normalised here, so it is a whole distribution before any target is seen."""
    size = tile_size(log_probs.device)
    for at in range(0, len(positions), size):
        log_q = log_probs[send(torch.from_numpy(rows[at : at + size]), log_probs.device)]
        for correction in corrections:
            log_q = correction.correct(log_q, positions[at : at + size]).log_softmax(1)
        yield positions[at : at + size], log_q


def tile_size(device: torch.device) -> int:
    return 4096 if device.type == "cuda" else 32  # A larger one takes more arithmetic and fewer launches.


class CorrectedStages(Stages):
    """Applies the run's corrections, lets them learn between stages, and stops them in time."""

    def __init__(self, evaluator: Any, tokens: np.ndarray, kinds: Iterable[type[Correction]]) -> None:
        job = evaluator.job
        super().__init__(len(tokens) - 1, job.world)
        self.log = job.log
        self.budget = evaluator.budget  # Its clock starts here, and so covers the setup.
        self.edges = document_edges(tokens, evaluator.model.bos_id)
        self.ranges = plan_stages(job.cfg, self.edges)
        self.windows_per_target = evaluator.frozen_windows(tokens) / (len(tokens) - 1)
        self.mixed = self.passed_over = 0  # Targets of this rank.
        self.steps = 0
        with self.timed("setup"):
            self.corrections = [kind(job, tokens[:-1], self.edges) for kind in kinds]
        self.planned_steps = sum(sum(correction.steps.values()) for correction in self.corrections)

    @contextmanager
    def timed(self, part: str) -> Iterator[None]:
        start = self.world.now()
        yield
        self.seconds[part] += self.world.now() - start

    def share(self, windows: list[Window], stage: range) -> list[Window]:
        """Whole documents, since counts run along each. A target keeps the context that it has unmixed."""
        cuts = next_edges(self.edges, np.linspace(stage.start, stage.stop, self.world.size + 1))
        low, high = cuts[self.world.rank : self.world.rank + 2]
        touching = (window for window in windows if window.first < high and low < min(window.end, high))
        return [Window(start, max(first, low), min(end, high)) for start, first, end in touching]

    def targets_left(self) -> float:
        return max(0, self.own_targets - self.mixed - self.passed_over)

    def seconds_owed(self) -> float:
        owed = 1.25 * self.targets_left() * self.seconds["mixing"] / max(1, self.mixed)
        return min(owed, self.budget.limit / 4)  # The first, small batches make for a wild estimate.

    def in_time(self, reserve: float) -> bool:
        """Counts with a gap would mislead, so corrections that have stopped stay so."""
        windows = self.targets_left() * self.windows_per_target
        return not self.passed_over and self.budget.allows_step(windows, reserve)

    def corrected(self, log_probs: Tensor, rows: np.ndarray, positions: np.ndarray) -> Iterator[tuple[Any, Tensor]]:
        if self.in_time(reserve=0):
            with self.timed("mixing"):
                yield from corrected_tiles(self.corrections, log_probs, rows, positions)
            self.mixed += len(positions)
        else:
            self.passed_over += len(positions)

    def learn(self, stage: range, targets: np.ndarray) -> None:
        for correction in self.corrections if stage is not self.ranges[-1] else ():
            if not self.budget.agree(not self.in_time(self.seconds_owed())).any():
                with self.timed("learning"):
                    for _ in correction.learn(stage, targets):
                        self.steps += 1
                        if not self.in_time(self.seconds_owed()):
                            break

    def report(self) -> None:
        log = self.log
        passed_over = int(self.world.gather_numbers(self.passed_over).sum())
        skipped = int(self.world.largest(max(0, self.planned_steps - self.steps)))
        times = " ".join(f"{part}:{seconds:.1f}s" for part, seconds in self.seconds.items())
        log(f"mixer: stages:{len(self.ranges)} steps:{self.steps} {times}")
        if passed_over or skipped:
            log.caution(
                f"the mixer stopped early to meet MAX_EVAL_SECONDS: {skipped} steps were not taken, "
                f"and {passed_over} targets were scored without it."
            )
        elif len(self.ranges) == 1:
            log.caution("the mixer never learned: no document starts after MIXER_LEARN_AT. Lower that.")


FROZEN: dict[str, type[Plain]] = {"plain": Plain, "sliding": Sliding, "stream": Stream}  # By EVAL_MODE.
EVALUATORS: dict[str, type[Evaluator]] = {**FROZEN, "sgd": Sgd, "lora": Lora}  # And by TTT_MODE.


def model_mode(cfg: Config) -> str:
    return cfg.ttt_mode if cfg.ttt_enabled else cfg.eval_mode


def chosen_corrections(cfg: Config) -> dict[str, type[Correction]]:
    return {name: kind for name, kind in CORRECTIONS.items() if kind.is_on(cfg)}


def final_mode(cfg: Config) -> str:
    """A key of EVALUATORS; or the last correction's name, for the model's mode and then all of them."""
    return [model_mode(cfg), *chosen_corrections(cfg)][-1]


def reported_modes(cfg: Config) -> list[str]:
    return list(dict.fromkeys(["plain", final_mode(cfg)]))


def mode_label(mode: str) -> str:
    return EVALUATORS[mode].label if mode in EVALUATORS else mode


def evaluator_for(job: Job, model: GPT, mode: str, distributions: bool = False) -> Evaluator:
    if mode in CORRECTIONS:
        return EVALUATORS[model_mode(job.cfg)](job, model, distributions=True)
    return EVALUATORS[mode](job, model, distributions)


def filled_scorecard(job: Job, model: GPT, tokens: np.ndarray, mode: str, kind: type[Scorecard] = Scorecard) -> Any:
    evaluator = evaluator_for(job, model, mode, distributions=kind is not Scorecard)
    stages = None
    if mode in CORRECTIONS:
        stages = CorrectedStages(evaluator, tokens, chosen_corrections(job.cfg).values())
    card = kind(tokens, job.world, stages)
    if frozen := evaluator.score(card):
        job.log.caution(f"stopped adapting to meet MAX_EVAL_SECONDS: {frozen} targets were scored frozen.")
    card.close()
    return card


def target_losses(job: Job, model: GPT, tokens: np.ndarray, mode: str) -> Tensor:
    """The nats of every target, on every rank."""
    return filled_scorecard(job, model, tokens, mode).nats


def summed_score(losses: Tensor, data: Dataset, mode: str, seconds: float) -> Score:
    nats = losses.cpu().sum(dtype=torch.float64).item()
    need(math.isfinite(nats), f"the {mode} evaluation's loss is not finite. Lower the learning rate that led to it.")
    return Score(nats / len(losses), bits_per_byte(nats, data.val_bytes), seconds, losses)


def evaluate(job: Job, model: GPT, data: Dataset, mode: str) -> Score:
    start = job.world.now()
    card = filled_scorecard(job, model, data.val, mode)
    seconds = job.world.now() - start
    unmixed = summed_score(card.unmixed, data, mode, seconds) if mode in CORRECTIONS else None
    return summed_score(card.nats, data, mode, seconds)._replace(unmixed=unmixed)


# ---- Mixer -----------------------------------------------------------------------------------------------------------
# A small model under-uses what it has just read. So count how often each token came, how often the model expected it,
# and what followed the present context before, and let a tiny network turn that into a correction. It is given the
# model's distributions and the tokens, and nothing else. Where each rule of the challenge is kept:
#   Causal        `Tallies.weights` and `Matches.find` admit only positions s < t, whose targets are inputs by t.
#   Normalised    `corrected_tiles` takes a softmax over the whole vocabulary, and then `Scorecard` looks up the target.
#   Score first   The network is fixed within a stage. `Mixer.learn` reads only stages that are wholly scored.
#   Stream order  A stage is a run of documents in the order of the stream.
# Shapes: N positions of a tile, K candidates, L lookups, M matches of each.

MIXER_BATCH = 256  # Targets in a step.
DECAYS = (0, 1 / 128, 1 / 16)  # A tally weighs position s by exp(-decay * (t - s)).
DOCUMENT_ORDERS = (1, 2)  # Lengths of the contexts that are looked up in the document so far.
STORE_ORDERS = (1, 2, 3, 6)  # And in earlier documents.
MATCHES = 32  # The latest ones that a lookup returns.
HISTORY = 16  # Last tokens by which a match is compared with the present.
POSITIONS = 2**28  # The low bits of a key of the index hold a position, and the rest a context's hash.


def plan_learning(cfg: Config, stages: list[range]) -> tuple[np.ndarray, dict[range, int]]:
    """The targets that are kept to learn from, an even sample of each stage but the last, and the steps after each."""
    most = cfg.mixer_steps * MIXER_BATCH // 2
    kept = np.zeros(0, int)
    steps = {}
    for stage in stages[:-1]:
        kept = np.r_[kept, np.arange(stage.start, stage.stop, math.ceil(len(stage) / most))]
        steps[stage] = min(cfg.mixer_steps, math.ceil(3 * len(kept) / MIXER_BATCH))  # Three epochs.
    return kept, steps


class Tallies:
    """Decaying sums over the document so far. Within a tile they are a product, and between tiles they are carried."""

    def __init__(self, edges: np.ndarray, upload: Callable[[Any], Tensor]) -> None:
        self.edges = edges
        self.upload = upload
        self.decays = upload(np.array(DECAYS, np.float32))[:, None, None]
        self.carried: dict[int, tuple[Tensor, Tensor]] = {}  # By open document: its last position's sums and log_p.

    def weights(self, queries: np.ndarray, sources: Any) -> Tensor:
        """[decays, queries, sources], and zero unless the source is earlier in the query's own document."""
        t, start = self.upload([queries, document_starts(self.edges, queries)])[..., None]
        s = self.upload(sources)
        return torch.where((start <= s) & (s < t), torch.exp(self.decays * (s - t)), 0)

    def advance(self, positions: np.ndarray, log_p: Tensor, inputs: Tensor) -> Tensor:
        """Before each position, [decays, N, 3, V]: how often each token was expected, came, and its loss when it did.

        A row learns what came after the position before it from its own input, so no target is needed.
        """
        starts = document_starts(self.edges, positions)
        resumed = [row for row in np.flatnonzero(np.diff(starts, prepend=-1)) if starts[row] in self.carried]
        carried = [self.carried.pop(starts[row]) for row in resumed]
        before = log_p.roll(1, 0)
        if resumed:
            before[self.upload(resumed)] = torch.stack([last for _, last in carried])
        came = torch.zeros_like(before).scatter_(1, inputs[:, None], 1.0)
        sums = self.weights(positions, positions - 1) @ torch.cat([before.exp(), came, -before * came], 1)
        if resumed:
            sums.baddbmm_(self.weights(positions, positions[resumed] - 1), torch.stack([old for old, _ in carried], 1))
        last_rows = np.flatnonzero(np.diff(starts, append=-1))
        still_open = last_rows[document_starts(self.edges, positions[last_rows] + 1) == starts[last_rows]]
        rows = self.upload(still_open)
        self.carried.update(zip(starts[still_open], zip(sums[:, rows].unbind(1), log_p[rows])))
        return sums.unflatten(2, (3, -1))


class Matches:
    """Finds the latest earlier positions that end in the same few tokens as the present one."""

    def __init__(self, tokens: Tensor, orders: Sequence[int]) -> None:
        need(len(tokens) < POSITIONS, f"the mixer takes fewer than {POSITIONS} validation tokens. Set MIXER_ENABLED=0.")
        device = tokens.device
        self.histories = F.pad(tokens, (HISTORY - 1, 0)).unfold(0, HISTORY, 1)  # Row t ends in token t.
        self.in_store = torch.arange(len(orders), device=device)[:, None] >= len(DOCUMENT_ORDERS)
        self.keys = tokens.new_empty(len(orders), len(tokens))
        self.index = torch.empty_like(self.keys)  # Sorted once, so it holds the future too, which `find` leaves out.
        for row, order in enumerate(orders):
            hashes = torch.zeros_like(tokens)
            for back in range(1, order + 1):
                hashes = (hashes + self.histories[:, -back] + 1) * 0x2545F4914F6CDD1D  # It wraps around.
            self.keys[row] = (hashes & -POSITIONS) + torch.arange(len(tokens), device=device)
            self.index[row] = self.keys[row].sort().values

    def find(self, t: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """Positions [L, N, M], and which are matches: from the document's start up to t, or in the store before it."""
        context = self.keys[:, t] - t
        low = torch.searchsorted(self.index, context + torch.where(self.in_store, 0, start))
        high = torch.searchsorted(self.index, context + torch.where(self.in_store, start, t))
        places = high[..., None] - 1 - torch.arange(MATCHES, device=t.device)
        found = places >= low[..., None]
        keys = self.index.gather(1, places.clamp_min(0).flatten(1)).view_as(places)
        return keys % POSITIONS * found, found

    def likeness(self, t: Tensor, s: Tensor) -> Tensor:
        """How many of the last tokens at each match are those at t."""
        return (self.histories[s] == self.histories[t, None]).sum(-1)


class Evidence(NamedTuple):
    """What the network is told. The constants that make it only bring each number near to zero and one."""

    features: Tensor  # [N, K, any], of each candidate.
    context: Tensor  # [N, any], of the position.


def model_evidence(log_p: Tensor, candidates: Tensor, age: Tensor) -> Evidence:
    own = log_p.gather(1, candidates).clamp_min(-40)
    entropy = -torch.linalg.vecdot(log_p.exp(), log_p)
    features = torch.stack([0.25 * own + 1.5, 2 * own.exp()], 2)
    return Evidence(features, torch.stack([0.5 * entropy - 1.3, 0.5 * age.log1p() - 2.7], 1))


def tally_features(tallies: Tensor, candidates: Tensor) -> Tensor:
    """At each decay: how much oftener a candidate came than expected, and the model's mean loss when it did."""
    chosen = tallies.gather(3, candidates[:, None].expand(*tallies.shape[:3], -1))
    expected, observed, surprise = chosen.permute(2, 1, 3, 0)
    return torch.cat([((observed + 0.5) / (expected + 0.5)).log(), 0.25 * surprise / (observed + 0.01)], 2)


def match_features(followers: Tensor, found: Tensor, likeness: Tensor, candidates: Tensor) -> Tensor:
    """For each lookup: the matches that a candidate followed, counted plainly and by their likeness."""
    weights = torch.stack([found, 0.1 * likeness**2 * found], 3)
    counts = (candidates[..., None] == followers[:, :, None]).float() @ weights
    return counts.permute(1, 2, 0, 3).flatten(2).log1p()


def nominate(p: Tensor, tallies: Tensor, followers: Tensor, found: Tensor, count: int) -> Tensor:
    """The tokens whose probability is likeliest to be too low, which are the ones worth correcting."""
    expected, observed, _ = tallies[0].unbind(1)
    merit = (observed + 0.003).div_(expected + 0.01).square_().mul_(p)
    # A row's votes are all equal or zero, so the order in which a GPU adds them changes nothing.
    for tokens, votes in zip(followers, 2 * found / (found.sum(2, keepdim=True) + 1)):
        merit.scatter_add_(1, tokens, votes)
    return merit.topk(count, sorted=False).indices


class MixerNetwork(nn.Module):
    """From evidence to a change [N, K] in each candidate's logit, which is zero until it has learned."""

    def __init__(self, features: int, context: int, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(features, width, bias=False)
        self.context = nn.Linear(context, width)
        self.down = filled(0, width)
        self.direct = filled(0, features)

    def forward(self, features: Tensor, context: Tensor) -> Tensor:
        hidden = (self.up(features) + self.context(context)[:, None]).relu_()
        return hidden @ self.down + 0.3 * (features @ self.direct)


class Mixer(Correction):
    def __init__(self, job: Job, inputs: np.ndarray, edges: np.ndarray) -> None:
        super().__init__(job, inputs, edges)
        cfg = job.cfg
        device = job.world.device
        self.upload = job.world.upload
        self.candidates = min(cfg.mixer_candidates, cfg.vocab_size or cfg.mixer_candidates)
        self.kept, self.steps = plan_learning(cfg, plan_stages(cfg, edges))
        self.tallies = Tallies(edges, self.upload)
        self.matches = Matches(self.inputs, DOCUMENT_ORDERS + STORE_ORDERS * cfg.mixer_store)
        features, context = self.evidence_sizes()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(cfg.seed)
            self.network = MixerNetwork(features, context, cfg.mixer_width).to(device)
        self.adam = torch.optim.AdamW(self.network.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)
        # For each kept position: the evidence, the model's logits of the candidates and of all else, and their ids.
        shapes = [(self.candidates, features), (context,), (self.candidates + 1,)]
        self.lessons = [torch.zeros(len(self.kept), *shape, dtype=torch.half, device=device) for shape in shapes]
        self.lessons.append(torch.zeros(len(self.kept), self.candidates, dtype=torch.int32, device=device))
        self.answers = self.inputs.new_zeros(len(self.kept))  # Once it is scored: which of those logits came.

    @staticmethod
    def is_on(cfg: Config) -> bool:
        return cfg.mixer_enabled

    def evidence_sizes(self) -> tuple[int, int]:
        lookups = len(self.matches.index)
        return 2 + 2 * len(DECAYS) + 2 * lookups, 2 + lookups

    @torch.no_grad()
    def correct(self, log_p: Tensor, positions: np.ndarray) -> Tensor:
        candidates, evidence = self.observe(log_p, positions)
        self.keep(positions, evidence, log_p.gather(1, candidates), candidates)
        return log_p.scatter_add(1, candidates, self.network(*evidence))

    def observe(self, log_p: Tensor, positions: np.ndarray) -> tuple[Tensor, Evidence]:
        """The candidates and their evidence."""
        t, start = self.upload([positions, document_starts(self.edges, positions)])
        tallies = self.tallies.advance(positions, log_p, self.inputs[t])
        s, found = self.matches.find(t, start)
        followers = self.inputs[(s + 1).minimum(t[:, None])] * found  # No lookup can reach past the present input.
        candidates = nominate(log_p.exp(), tallies, followers, found, self.candidates)
        own = model_evidence(log_p, candidates, t - start)
        matched = match_features(followers, found, self.matches.likeness(t, s), candidates)
        features = torch.cat([own.features, tally_features(tallies, candidates), matched], 2)
        return candidates, Evidence(features, torch.cat([own.context, 0.5 * found.sum(2).log1p().T], 1))

    def keep(self, positions: np.ndarray, evidence: Evidence, log_p: Tensor, candidates: Tensor) -> None:
        """Note what `learn` will need of these positions, if they are in its sample."""
        slots = self.kept.searchsorted(positions)
        rows = np.flatnonzero(self.kept.searchsorted(positions, side="right") > slots)
        if len(rows):
            rest = (1 - log_p.exp().sum(1, keepdim=True)).clamp_min(1e-6).log()
            row, slot = self.upload([rows, slots[rows]])
            for table, part in zip(self.lessons, [*evidence, torch.cat([log_p, rest], 1), candidates]):
                table[slot] = part[row].to(table.dtype)

    def learn(self, stage: range, targets: np.ndarray) -> Iterator[None]:
        """Pool the stage's lessons. Then take steps on those of the recent stages, the same on every rank."""
        first, end = self.kept.searchsorted([stage.start, stage.stop])
        for table in self.lessons:
            self.world.sum(table[first:end])
        *tables, candidates = self.lessons
        came = candidates[first:end] == self.upload(targets[self.kept[first:end] - stage.start].astype(int))[:, None]
        self.answers[first:end] = torch.where(came.any(1), came.int().argmax(1), self.candidates)
        # Older stages had a smaller store, in which a match meant something else.
        recent = [past.start for past in self.steps if past.start <= stage.start][-self.cfg.mixer_recent_stages :]
        rng = np.random.default_rng([self.cfg.seed, end])
        batches = rng.integers(self.kept.searchsorted(recent[0]), end, size=(self.steps[stage], MIXER_BATCH))
        for step, rows in enumerate(self.upload(batches)):
            features, context, log_p = (table[rows].float() for table in tables)
            self.adam.param_groups[0]["lr"] = self.cfg.mixer_lr * min((step + 1) / 10, 1 - step / len(batches))
            F.cross_entropy(log_p + F.pad(self.network(features, context), (0, 1)), self.answers[rows]).backward()
            self.adam.step()
            self.adam.zero_grad()
            yield


CORRECTIONS: dict[str, type[Correction]] = {"mixer": Mixer}  # In their order, by their names in the log.


# ---- Export ----------------------------------------------------------------------------------------------------------
# Both methods round every matrix at a coarseness that one number sets, and search for the finest one that fits.
# docs/export.md has the derivation and the file format.

Curvature = dict[str, list[Tensor]]  # By matrix: [H] from its inputs, or [G, H] from its gradients.
# A table's G is only a diagonal: most tokens are too rare in the calibration text for more to be anything but noise.
Levels = Mapping[str, int]  # By tensor, those of its role.
ARTIFACT_MAGIC, ARTIFACT_VERSION = b"GOLF", 2
PREAMBLE = struct.Struct("<4sII")  # Magic, version, bytes of the header.
TRELLIS_HEAD = struct.Struct("<3f2I")  # Price, least and greatest step, largest code, bytes of the factors.
FACTOR_HEAD = struct.Struct("<2h2e")  # Least factor, the range above it, and in that their mean and spread.
INPUT_DAMPING, GRADIENT_DAMPING = 0.01, 0.1


def saved_weights(model: GPT) -> Weights:
    declared = declarations(model, model.cfg)
    return {name: weight for name, weight in weights_of(model).items() if not declared[name].training_only}


def export_levels(model: GPT) -> dict[str, int]:
    table = roles(model.cfg)
    return {name: table[d.role].levels for name, d in declarations(model, model.cfg).items() if not d.training_only}


def outline(cfg: Config) -> GPT:
    """The model with no memory behind its weights."""
    with torch.device("meta"):
        return GPT(cfg)


def weight_shapes(cfg: Config) -> dict[str, list[int]]:
    return {name: list(weight.shape) for name, weight in saved_weights(outline(cfg)).items()}


def int6_layers(model: nn.Module, cfg: Config) -> dict[str, nn.Module]:
    """By the name of its weight, each linear layer that int6 rounds on its grid."""
    table = roles(cfg)
    saved = [
        name
        for name, d in declarations(model, cfg).items()
        if table[d.role].levels == INT6_LEVELS and not d.training_only
    ]
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in saved}
    return {name: owner for name, owner in owners.items() if isinstance(owner, (Linear, nn.Linear))}


def attach_qat(model: nn.Module, cfg: Config, qat: Tensor) -> None:
    for layer in int6_layers(model, cfg).values():
        if isinstance(layer, Linear) and cfg._late_qat:
            layer.qat = qat


def input_curvature(layers: Mapping[str, Any], passes: Iterable[Tensor]) -> Curvature:
    """GPTQ's H, the sum of x x^T over each layer's inputs, in the forward passes that iterating over `passes` makes."""
    curvature = {name: [layer.weight.new_zeros([layer.weight.size(1)] * 2)] for name, layer in layers.items()}

    def observe(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(0, -2).float()
        curvature[name][0].addmm_(x.T, x)

    hooks = [layer.register_forward_pre_hook(functools.partial(observe, name)) for name, layer in layers.items()]
    with torch.no_grad():
        for _ in passes:
            pass
    for hook in hooks:
        hook.remove()
    return curvature


def table_names(model: GPT) -> list[str]:
    """The weights that have a row for each token, or for each hash of tokens."""
    return [name for name, declared in declarations(model, model.cfg).items() if declared.role in ("table", "head")]


def gradient_curvature(
    matrices: Mapping[str, Tensor], losses: Iterable[Tensor], tables: Sequence[str] = ()
) -> Curvature:
    """G and H, sums of D D^T and D^T D over gradients D. That needs no hook and suits tied and looped weights."""
    curvature = Curvature()
    for name, weight in matrices.items():
        m, n = weight.flatten(0, -2).shape
        is_diagonal = name in tables or weight.ndim > 2  # A stack has too many rows for more.
        curvature[name] = [weight.new_zeros(m) if is_diagonal else weight.new_zeros(m, m), weight.new_zeros(n, n)]
    for loss in losses:
        grads = torch.autograd.grad(loss.sum() / loss.numel() ** 0.5, list(matrices.values()), materialize_grads=True)
        for (rows, columns), grad in zip(curvature.values(), grads):
            add_outer_product(rows, grad.flatten(0, -2))
            add_outer_product(columns, grad.flatten(0, -2).T)
    return curvature


def add_outer_product(total: Tensor, grad: Tensor) -> None:
    """Add grad @ grad.T with its trace kept but its columns evened out, or a few loud ones would decide it all."""
    energy = grad.square().sum(0)
    weight = 1 / (energy + 0.1 * energy.mean() + 1e-30)
    weight *= energy.sum() / (weight @ energy + 1e-30)
    if total.ndim == 1:
        total.addmv_(grad.square(), weight)
    else:
        total.addmm_(grad * weight, grad.T)


def sampled_losses(passes: Iterable[Tensor], cap: float) -> Iterator[Tensor]:
    """Losses of logits on labels drawn from them. Their gradients give the curvature of the KL divergence."""
    generator = torch.Generator().manual_seed(0)
    for logits in passes:
        totals = softcap(logits.detach(), cap).softmax(-1).cumsum(-1)
        draws = torch.rand(*logits.shape[:2], 1, generator=generator).to(logits.device) * totals[..., -1:]
        yield cross_entropy(logits, torch.searchsorted(totals, draws)[..., 0], cap)


def measure_curvature(model: GPT, batches: Iterable[Batch], method: str) -> Curvature:
    model = copy.copy(model.eval())
    model.ops = PLAIN  # And eager: hooks see a Linear neither inside a kernel nor in compiled code.
    return CODERS[method].curvature(model, (model(batch.inputs, batch.bounds) for batch in batches))


def calibration_batches(cfg: Config, blocks: Iterable[np.ndarray]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Inputs and targets of each microbatch. A block is loaded only when it is needed."""
    length = cfg.train_seq_len if block_length(cfg) % cfg.train_seq_len == 0 else block_length(cfg)
    sequences = (pair for block in blocks for pair in zip(*cut_sequences(block, length)))
    while True:
        inputs, targets = zip(*itertools.islice(sequences, max(1, 1024 // length)))
        yield np.stack(inputs), np.stack(targets)


def calibrate(
    job: Job, model: GPT, loader: Loader, cursor: Cursor, allowed: float, cost: float
) -> tuple[Curvature, float]:
    """Curvature from the training data after `cursor`, and the seconds it took. `cost` is a guess at a microbatch's."""
    cfg = job.cfg
    world = job.world
    wanted = job.cfg.gptq_calibration_batches
    loader.take(cursor, 1)  # Only after a restart does this wait, for shards that training had in memory.
    clock = Clock(world, 0)
    taken = 0

    def batches() -> Iterator[Batch]:
        nonlocal taken
        texts = calibration_batches(cfg, loader.blocks_after(cursor))
        slowest = cost
        for index in range(wanted):
            if clock.read() + 2 * slowest > allowed:
                return
            began = world.now()
            inputs, targets = next(texts)
            if index % world.size == world.rank:
                yield make_batch(inputs, targets, model.mask_id, world.device)
                taken += 1
            slowest = max(slowest, world.now() - began)
            job.log.progress("calibration", index / wanted)

    curvature = measure_curvature(model, batches(), cfg.export)
    ranks = world.gather_numbers(taken, clock.read())
    total = int(ranks[:, 0].sum())
    seconds = float(ranks[:, 1].max())
    job.log(f"calibration: batches:{total}/{wanted} on_clock:{1000 * seconds:.0f}ms")
    if total < wanted:
        capped = 1000 * allowed >= cfg.gptq_reserve_ms
        advice = "A larger GPTQ_RESERVE_MS would give a better export." if capped else "The machine slowed down."
        job.log.caution(f"calibration ran out of time. {advice}")
    for side in itertools.chain(*curvature.values()):
        world.sum(side.div_(max(1, total)))
    return curvature if total else {}, seconds


def factorise(curvature: Tensor, damping: float, notes: list[str]) -> tuple[Tensor, Tensor] | None:
    """Write it as L^T diag(reach)^-2 L and return (L, reach), or None for the identity to stand in.

    L is unit lower triangular. Row i says how the errors before entry i shift its target, and `reach` is the error
    there that costs one unit of damage. Given only a diagonal, nothing shifts, and L has no columns.
    """
    mean = (curvature if curvature.ndim == 1 else curvature.diagonal()).mean()
    if curvature.ndim == 1 and 0 < mean < math.inf:
        return curvature.new_empty(len(curvature), 0), (curvature + damping * mean).rsqrt()
    for boost in (1, 10, 100) if 0 < mean < math.inf else ():
        damped = curvature.flip(0, 1).double()
        damped.diagonal().add_(boost * damping * mean)
        root, failed = torch.linalg.cholesky_ex(damped)
        if not failed and root.isfinite().all():
            notes += [f"curvature needed {boost} times the damping"] * (boost > 1)
            root = root.float().flip(0, 1)
            return (root / root.diagonal()).T.contiguous(), 1 / root.diagonal()
    notes.append("curvature is zero or not positive definite, so the identity stands in")
    return None


def deflate(*arrays: np.ndarray) -> bytes:
    """Huffman coding alone: rounded weights have no repeats to find, and looking for them costs bytes and time.

    The low and the high bytes of each array get a block, and so a code, of their own.
    """
    packer = zlib.compressobj(9, wbits=-15, memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
    planes = [plane for x in arrays for plane in np.ascontiguousarray(x).reshape(-1, 1).view(np.uint8).T]
    return b"".join(packer.compress(plane.tobytes()) + packer.flush(zlib.Z_BLOCK) for plane in planes) + packer.flush()


def inflate(blob: bytes, *layout: tuple[str, int]) -> list[np.ndarray]:
    """The arrays that `deflate` took, given the type and the length of each."""
    sizes = [np.dtype(dtype).itemsize * count for dtype, count in layout]
    raw = np.frombuffer(zlib.decompressobj(-15).decompress(blob, max(1, sum(sizes))), np.uint8)
    parts = np.split(raw, np.cumsum(sizes)[:-1])
    return [x.reshape(np.dtype(dtype).itemsize, n).T.copy().view(dtype)[:, 0] for x, (dtype, n) in zip(parts, layout)]


class Packed(NamedTuple):
    kind: str  # Its key in DECODERS.
    blob: bytes
    checksum: int  # Of the float32 values that the encoder meant.
    damage: float | None = None  # Predicted loss, in nats a token.


def fingerprint(values: np.ndarray) -> int:
    return zlib.crc32(values.astype("<f4").tobytes())


def pack_small(weight: Tensor) -> Packed:
    values = weight.cpu().clamp(-65504, 65504).numpy().astype("<f2")
    return Packed("float16", deflate(values), fingerprint(values))


def round_gptq(weight: Tensor, steps: Tensor, levels: float, lower: Tensor) -> Tensor:
    """Round column by column, each making up for the errors before it."""
    exact = (weight / steps).T.contiguous()
    codes = torch.empty_like(exact)
    errors = torch.empty_like(exact)
    for a in range(0, len(exact), 128):  # Blocks turn most of the work into matrix products.
        targets = exact[a : a + 128] + lower[a : a + 128, :a] @ errors[:a]
        for j, target in enumerate(targets, a):
            codes[j] = target.addmv(errors[a:j].T, lower[j, a:j]).round_().clamp_(-levels, levels)
            torch.sub(exact[j], codes[j], out=errors[j])
    return codes.T


class RowCoder:
    """EXPORT=int6: a step for each row, GPTQ where there is curvature, and Huffman coding."""

    offset = None

    @staticmethod
    def curvature(model: GPT, passes: Iterable[Tensor]) -> Curvature:
        return input_curvature(int6_layers(model, model.cfg), passes)

    @staticmethod
    def coarseness_for(bits: float) -> float:
        return 0.0  # Its natural steps, which it only ever widens.

    @staticmethod
    def threads() -> int:
        return 1  # Its work is torch's, which has threads of its own.

    def __init__(self, weight: Tensor, curvature: list[Tensor] | None, levels: float) -> None:
        self.weight = weight
        self.levels = levels
        self.notes: list[str] = []
        self.factors = None
        if curvature:
            self.order = curvature[0].diagonal().argsort(descending=True, stable=True)
            self.factors = factorise(curvature[0][self.order][:, self.order], INPUT_DAMPING, self.notes)

    def codes_on(self, steps: Tensor) -> Tensor:
        if not self.factors:
            return (self.weight / steps).round().clamp(-self.levels, self.levels)
        return round_gptq(self.weight[:, self.order], steps, self.levels, self.factors[0])[:, self.order.argsort()]

    def encode(self, coarseness: float, _: float) -> Packed:
        steps = row_steps(self.weight, self.levels / 2**coarseness)
        codes = self.codes_on(steps).to(torch.int8).cpu().numpy()
        scales = steps.cpu().numpy()
        return Packed("rows", deflate((scales.view("<u4") >> 16).astype("<u2"), codes), fingerprint(codes * scales))


def decode_rows(blob: bytes, shape: list[int]) -> np.ndarray:
    steps, codes = inflate(blob, ("<u2", shape[0]), ("i1", math.prod(shape)))
    return codes.reshape(shape) * (steps.astype("<u4") << 16).view("<f4")[:, None]


TRELLIS_CODE = (0o103, 0o24)  # Parity checks of Ungerboeck's 64-state code. The artifact format depends on them.


def trellis_successors() -> np.ndarray:
    """State s offers the levels 2k + (s & 1); taking k leads to state [s, k & 1]."""
    feedback, tap = TRELLIS_CODE
    count = 1 << (feedback.bit_length() - 1)
    states = np.arange(count)[:, None]
    fed_back = (states & 1) * feedback
    taken = np.arange(2) * tap
    return (states ^ fed_back ^ taken) >> 1


def trellis_branches() -> np.ndarray:
    """For each state, the two ways into it, each as 4 * (the state before) + (its level mod 4)."""
    ways = np.argsort(trellis_successors().ravel(), kind="stable").reshape(-1, 2)
    before, parity = np.divmod(ways, 2)
    level = 2 * parity + (before & 1)
    return (4 * before + level).astype(np.uint32)


def viterbi(targets: np.ndarray, branches: np.ndarray) -> np.ndarray:
    """The levels, on a path from state 0, with the least squared error. Runs under numba."""
    count = len(targets)
    states = len(branches)
    cost = np.full(states, 1e30, np.float32)
    ahead = np.empty(states, np.float32)
    miss = np.empty(4, np.float32)
    took = np.empty((count, states), np.uint8)
    levels = np.empty(count, np.int32)
    cost[0] = 0
    for i in range(count):
        for residue in range(4):
            miss[residue] = (targets[i] - residue - 4 * np.rint((targets[i] - residue) / 4)) ** 2
        for state in range(states):
            a = branches[state, 0]
            b = branches[state, 1]
            cost_a = cost[a >> 2] + miss[a & 3]
            cost_b = cost[b >> 2] + miss[b & 3]
            ahead[state] = min(cost_a, cost_b)
            took[i, state] = cost_b < cost_a
        cost, ahead = ahead, cost
    at = cost.argmin()
    for i in range(count - 1, -1, -1):
        branch = np.int64(branches[at, took[i, at]])
        at = branch >> 2
        levels[i] = (branch & 3) + 4 * np.rint((targets[i] - (branch & 3)) / 4)
    return levels


def round_trellis(
    weight: np.ndarray, steps: np.ndarray, left: np.ndarray, right: np.ndarray, branches: np.ndarray, search: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Two-sided GPTQ: the levels, and the residual left @ error @ right.T. Runs under numba.

    An entry depends only on those above it and to its left, so each anti-diagonal is rounded at once, as one path.
    """
    m, n = weight.shape
    levels = np.empty((m, n), np.int32)
    error = np.empty_like(weight)
    residual = np.empty_like(weight)
    carried = np.empty((n, m), np.float32)  # (error @ right.T).T, so that both sums below read contiguous memory.
    targets = np.empty(m, np.float32)
    for diagonal in range(m + n - 1):
        low = max(0, diagonal - n + 1)
        high = min(m, diagonal + 1)
        for i in range(low, high):
            j = diagonal - i
            along = np.float32(0)
            down = np.float32(0)
            for k in range(min(j, right.shape[1])):
                along += error[i, k] * right[j, k]
            for k in range(min(i, left.shape[1])):
                down += left[i, k] * carried[j, k]
            carried[j, i] = along
            targets[i] = max(-1e6, min(1e6, (weight[i, j] + along + down) / steps[i, j]))
        path = search(targets[low:high], branches)
        for i in range(low, high):
            j = diagonal - i
            level = path[i - low]
            levels[i, j] = level
            error[i, j] = weight[i, j] - steps[i, j] * level
            residual[i, j] = steps[i, j] * (targets[i] - level)
            carried[j, i] += error[i, j]
    return levels, residual


@functools.cache
def jitted(function: Callable[..., Any]) -> Any:
    """Kept for later runs only in NUMBA_CACHE_DIR, since numba's own choice is a folder beside the script."""
    numba = library("numba")
    dispatcher = numba.njit(nogil=True, fastmath=True)(function)
    file = Path(function.__code__.co_filename)  # numba trusts it, but it may be edited by now. Packed code has none.
    if os.access(numba.config.CACHE_DIR, os.W_OK) and file.exists() and file.read_bytes() == SOURCE:
        dispatcher._set_uuid(digest([SOURCE, function.__name__]))  # Else a function that takes this one never hits.
        dispatcher.enable_caching()
    return dispatcher


def walk_trellis(m: int, n: int, codes_of: Callable[[int, np.ndarray], np.ndarray]) -> np.ndarray:
    """Walk all anti-diagonals at once, a row at a time, to learn the parity that each code leaves out.

    `codes_of` is given a row's index and its parities. Returns the levels.
    """
    successors = trellis_successors()
    states = np.zeros(m + n, int)
    levels = np.empty((m, n), np.int32)
    for i in range(m):
        parities = states[i : i + n] & 1
        codes = codes_of(i, parities)
        levels[i] = 2 * codes + parities
        states[i : i + n] = successors[states[i : i + n], codes & 1]
    return levels


def replay_levels(codes: np.ndarray) -> np.ndarray:
    m, n = codes.shape
    return walk_trellis(m, n, lambda i, _: codes[i])


# The decoder must repeat the encoder's numbers to the bit on any machine. So they come from stored integers and this
# table by multiplication and division, which IEEE 754 fixes, and never from pow or exp, which it does not.
EIGHTH_OCTAVES = (1.0, 1.0905077, 1.1892071, 1.2968396, 1.4142135, 1.5422108, 1.6817929, 1.8340081)


def eighths(values: np.ndarray, every: int = 1) -> np.ndarray:
    return (every * np.rint(8 * np.log2(values) / every)).astype("<i2")


def outer_powers(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    a, b = (np.ldexp(np.array(EIGHTH_OCTAVES)[x & 7], x.astype(np.int32) >> 3) for x in (rows, columns))
    return a[:, None] * b


def trellis_steps(limits: Sequence[float], rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    price, least, greatest = limits
    return (price * outer_powers(rows, columns)).clip(least, greatest).astype(np.float32)


def mean_unit(limits: Sequence[float]) -> np.float32:
    """A row's mean is stored as a multiple of this, which is too coarse for the means that chance gives."""
    return np.float32(limits[2] / 4)


def fit_spreads(codes: np.ndarray, steps: np.ndarray) -> list[np.ndarray]:
    """Row and column factors of the spread of centred codes. They are in units of weight, where they vary least."""
    # Rounding added a twelfth, and the coder's model adds it again.
    variances = (codes**2 - 1 / 12).clip(min=0.02) * np.square(steps, dtype=float)
    columns = np.ones(codes.shape[1])
    for _ in range(3):
        rows = (variances / columns).mean(1)
        columns = (variances / rows[:, None]).mean(0)
    return [eighths(np.sqrt(rows), 2), eighths(np.sqrt(columns), 2)]


def gaussian(*parameters: float) -> Any:
    """The coder's model of integers from a least to a greatest. A mean and a spread follow, or come with each."""
    return library("constriction").stream.model.QuantizedGaussian(*parameters)


def code_model(largest: int, spreads: Sequence[np.ndarray], steps: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """The family, and each code's mean and spread. That mean is for a coder that does not follow the states."""
    scales = np.fmin(np.fmax(outer_powers(*spreads) / steps, 0.01), 1e7).ravel()  # Unlike clip, these drop a NaN.
    return gaussian(-largest, largest), np.full(steps.size, -0.25), scales


# In eighths of an octave, the rows' and columns' factors of the steps, then of the spreads. Last, the rows' means.
FACTOR_GRAINS = (1, 1, 2, 2, 1)


def encode_factors(coder: Any, factors: Sequence[np.ndarray]) -> bytes:
    """Push them on the coder's stack, so that the first comes off first. Returns their heads."""
    heads = b""
    for factor, grain in reversed(list(zip(factors, FACTOR_GRAINS))):
        values = factor.astype(np.int32) // grain
        above = values - values.min()
        head = FACTOR_HEAD.pack(values.min(), above.max() + 1, above.mean(), above.std() + 0.1)
        coder.encode_reverse(above, gaussian(0, *FACTOR_HEAD.unpack(head)[1:]))
        heads = head + heads
    return heads


def decode_factors(coder: Any, heads: bytes, counts: Sequence[int]) -> list[np.ndarray]:
    factors = []
    for head, grain, count in zip(FACTOR_HEAD.iter_unpack(heads), FACTOR_GRAINS, counts, strict=True):
        least, most, mean, spread = head
        if not (0 <= mean <= most > 0 and 0 < spread < math.inf and abs(least) + most < 4000 / grain):
            raise ValueError("impossible factors")
        factors.append(grain * (least + coder.decode(gaussian(0, most, mean, spread), count)))
    return factors


class TrellisCoder:
    """EXPORT=trellis: steps that give every weight's last bit the same worth, trellis rounding, and ANS coding."""

    @staticmethod
    def curvature(model: GPT, passes: Iterable[Tensor]) -> Curvature:
        levels = export_levels(model)
        matrices = {name: w for name, w in model.named_parameters() if levels.get(name) and w.requires_grad}
        return gradient_curvature(matrices, sampled_losses(passes, model.cfg.logit_softcap), table_names(model))

    @staticmethod
    def coarseness_for(bits: float) -> float:
        """A Gaussian costs log2(4.13 sd / spacing) bits, and a state's levels are two steps apart."""
        return math.log2(4.13 / 2) - bits

    @staticmethod
    def threads() -> int:
        return torch.get_num_threads()

    def __init__(self, weight: Tensor, curvature: list[Tensor] | None, _levels: float) -> None:
        self.notes: list[str] = []
        factors = [factorise(side, GRADIENT_DAMPING, self.notes) for side in curvature or ()] or [None, None]
        self.informed = all(factors)
        sides = [factor or (torch.empty(n, 0), torch.ones(n)) for factor, n in zip(factors, weight.shape)]
        if curvature and self.informed:  # Both sides hold the gradient's size, which must count once.
            sides[1] = sides[1][0], sides[1][1] * curvature[1].trace().sqrt()
        self.tall = weight.size(0) > weight.size(1)
        if self.tall:  # The rounding and the format take a matrix lying down.
            sides.reverse()
        self.weight = np.ascontiguousarray((weight.T if self.tall else weight).cpu().numpy())
        self.lower = [lower.cpu().numpy() for lower, _ in sides]
        self.reach = [reach.cpu().numpy() for _, reach in sides]
        self.rms = max(1e-30, float(weight.double().square().mean().sqrt()))
        self.bias = sum(float(np.log2(reach).mean()) for reach in self.reach) - math.log2(self.rms)
        self.offset = self.bias if self.informed else None

    def encode(self, coarseness: float, offset: float) -> Packed:
        """Over the whole model, a step is 2^coarseness of its matrix's size on average. `offset` is the mean bias."""
        price = 2 ** (coarseness - (offset if self.informed else self.bias))
        # The floor keeps an outlier's code in range; the ceiling stops rows that calibration missed from blowing up.
        least = max(1e-35, np.abs(self.weight).max() / 2**16)
        greatest = 1.1 * self.rms
        limits = np.array([price, least, greatest], np.float32).tolist()
        scales = [eighths(reach) for reach in self.reach]
        steps = trellis_steps(limits, *scales)
        multiples = np.rint(self.weight.mean(1) / mean_unit(limits))
        means = mean_unit(limits) * multiples[:, None]
        centred = self.weight - means
        levels, residual = jitted(round_trellis)(centred, steps, *self.lower, trellis_branches(), jitted(viterbi))
        codes = levels >> 1
        spreads = fit_spreads(levels / 2, steps)
        largest = max(1, int(np.abs(codes).max()))
        coder = library("constriction").stream.stack.AnsCoder()
        family, _, widths = code_model(largest, spreads, steps)
        coder.encode_reverse(codes.ravel(), family, (levels.ravel() & 1) / -2, widths)
        side = encode_factors(coder, [*scales, *spreads, multiples])
        blob = TRELLIS_HEAD.pack(*limits, largest, len(side)) + side + coder.get_compressed().astype("<u4").tobytes()
        values = steps * levels.astype(np.float32) + means
        damage = float(np.square(residual / np.outer(*self.reach)).sum() / 2) if self.informed else None
        return Packed("trellis2", blob, fingerprint(values.T if self.tall else values), damage)


def open_trellis(blob: bytes) -> tuple[list[float], int, bytes, Any]:
    """The limits of the steps, the largest code, the factors' own bytes, and the coder."""
    *limits, largest, side_bytes = TRELLIS_HEAD.unpack_from(blob)
    split = TRELLIS_HEAD.size + side_bytes
    if not (0 < limits[0] < math.inf and 0 < limits[1] <= limits[2] < math.inf and 0 < largest < 2**20):
        raise ValueError("impossible steps")  # The coder would panic, which Python cannot catch as an Exception.
    coder = library("constriction").stream.stack.AnsCoder(np.frombuffer(blob[split:], "<u4").astype(np.uint32))
    return limits, largest, blob[TRELLIS_HEAD.size : split], coder


def decode_trellis2(blob: bytes, shape: list[int]) -> np.ndarray:
    """A row at a time, since a code's mean depends on its state, and that on the row above."""
    limits, largest, side, coder = open_trellis(blob)
    m, n = sorted(shape)
    *factors, multiples = decode_factors(coder, side, (m, n, m, n, m))
    means = mean_unit(limits) * multiples[:, None].astype(np.float32)
    steps = trellis_steps(limits, *factors[:2])
    family, _, widths = code_model(largest, factors[2:], steps)
    widths = widths.reshape(m, n)
    levels = walk_trellis(m, n, lambda i, parities: coder.decode(family, parities / -2, widths[i]))
    values = steps * levels.astype(np.float32) + means
    return values.T if shape[0] > shape[1] else values


def decode_trellis(blob: bytes, shape: list[int]) -> np.ndarray:
    """Of format version 1, which deflates the factors and gives all codes one mean."""
    limits, largest, side, coder = open_trellis(blob)
    m, n = sorted(shape)
    factors = inflate(side, ("<i2", m), ("<i2", n), ("<i2", m), ("<i2", n))
    steps = trellis_steps(limits, *factors[:2])
    codes = coder.decode(*code_model(largest, factors[2:], steps)).reshape(m, n)
    values = steps * replay_levels(codes).astype(np.float32)
    return values.T if shape[0] > shape[1] else values


Coder = RowCoder | TrellisCoder
CODERS: dict[str, type[Coder]] = {"int6": RowCoder, "trellis": TrellisCoder}  # By EXPORT.
DECODERS: dict[str, Callable[[bytes, list[int]], np.ndarray]] = {
    "zero": lambda _, shape: np.zeros(shape, np.float32),
    "float16": lambda blob, shape: inflate(blob, ("<f2", math.prod(shape)))[0].reshape(shape),
    "rows": decode_rows,
    "trellis": decode_trellis,
    "trellis2": decode_trellis2,
}


def write_artifact(description: Json, weights: Weights, packed: Mapping[str, Packed]) -> bytes:
    tensors = [[name, list(weights[name].shape), packed[name].kind, len(packed[name].blob)] for name in weights]
    checksum = digest([packed[name].checksum for name in weights])[:16]
    header = zlib.compress(json.dumps(description | {"tensors": tensors, "checksum": checksum}).encode(), 9)
    body = PREAMBLE.pack(ARTIFACT_MAGIC, ARTIFACT_VERSION, len(header)) + header
    body += b"".join(packed[name].blob for name in weights)
    return body + hashlib.sha256(body).digest()[:16]


def read_artifact(path: Path) -> Json:
    """The description that `write_artifact` was given, with the decoded tensors under "weights"."""
    with reading(path, "a model.bin"):
        raw = path.read_bytes()
        magic, version, header_bytes = PREAMBLE.unpack_from(raw)
        need(magic == ARTIFACT_MAGIC, f"{path} is not a model.bin, or its start is damaged.")
        check_version(path, version, ARTIFACT_VERSION)
        need(hashlib.sha256(raw[:-16]).digest()[:16] == raw[-16:], f"{path} is cut or damaged. Get a good copy.")
        at = PREAMBLE.size + header_bytes
        saved = json.loads(zlib.decompressobj().decompress(raw[PREAMBLE.size : at], 2**22))
        tensors = saved.pop("tensors")
        saved["weights"] = {}
        claimed = sum(math.prod(max(1, abs(n)) for n in shape) for _, shape, _, _ in tensors)
        need(claimed <= min(2**31, 2**22 + 1024 * len(raw)), f"{path} claims an absurd {claimed} weights.")
        for name, shape, kind, size in tensors:
            values = DECODERS[kind](raw[at : at + size], [math.prod(shape[:-1]), math.prod(shape[-1:])])
            at = at + size
            saved["weights"][name] = torch.from_numpy(np.ascontiguousarray(values, np.float32)).view(shape)
        checksum = digest([fingerprint(weight.numpy()) for weight in saved["weights"].values()])[:16]
        need(checksum == saved.pop("checksum"), f"{path} does not decode to the weights that were saved.")
    return saved


def search_coarseness(
    size_at: Callable[[float], int], budget: int, slack: float, start: float, finest: float, slope: float
) -> float:
    """The finest coarseness that was seen to fit. `slope` is a first guess at the bytes that one unit of it saves."""
    sizes: dict[float, int] = {}
    low = -math.inf
    high = math.inf
    x = start
    for attempt in range(30):
        sizes[x] = size = size_at(x)
        low, high = (low, x) if size <= budget else (x, high)
        close = size <= budget and (budget - size <= slack or x <= finest)
        if close or (attempt >= 12 and high < math.inf) or low > 12:
            break
        if attempt:
            before = list(sizes)[-2]
            slope = min(2 * slope, max(slope / 4, (sizes[before] - size) / (x - before)))
        x = max(finest, x + min(4, max(-4, (size - budget + slack / 3) / slope)))  # Aim just under the cap.
        if not low < x < high:
            x = (low + high) / 2
    need(high < math.inf, f"the model needs {min(sizes.values())} bytes and ARTIFACT_BYTES leaves it {budget}.")
    return max((x for x in sizes if sizes[x] <= budget), key=sizes.__getitem__)


MOST_BITS = 8  # A weight; more is waste.
TABLE_SLACK = 2  # How much coarser than QAT's grid the tables may get: their int8 is then the blocks' int6.
GRID_MARGIN = 0.003  # The share of the budget that QAT's grid leaves for GPTQ's wider codes and the last steps.


class Exporter:
    """Rounds a model at any coarseness, with the same result on every rank. Ranks and threads share the matrices."""

    def __init__(self, job: Job, weights: Weights, levels: Levels, curvature: Curvature, description: Json) -> None:
        finite = all(weight.isfinite().all() for weight in weights.values())
        need(finite, "the weights are not finite, so they cannot be exported.")
        self.job = job
        self.weights = weights
        self.levels = levels
        self.description = description
        self.method = CODERS[job.cfg.export]
        self.passes = itertools.count(1)
        self.fixed: dict[str, Packed] = {}  # What no coarseness changes.
        for name, weight in weights.items():
            if levels[name] == FLOAT16:
                self.fixed[name] = pack_small(weight)
            elif not weight.any():
                self.fixed[name] = Packed("zero", b"", fingerprint(np.zeros(weight.shape)))
        self.names = sorted(
            (name for name in weights if name not in self.fixed), key=lambda name: -weights[name].numel()
        )
        self.coders: dict[str, Coder] = {}
        mine = self.names[job.world.rank :: job.world.size]
        device = job.world.exact_device
        for name in mine:
            matrix = weights[name].flatten(0, -2).to(device)  # A stack is rounded as one tall matrix.
            sides = [side.to(device) for side in curvature.pop(name, ())]
            self.coders[name] = self.method(matrix, sides, levels[name])
            job.log.progress("factorising", len(self.coders) / len(mine))
        self.offset = self._mean_offset()

    def _mean_offset(self) -> float:
        """Log every rank's notes on its factors, and average their offsets over the weights."""
        mine = [(name, coder.offset, coder.notes) for name, coder in self.coders.items()]
        total = count = 0.0
        for name, offset, notes in sorted(itertools.chain(*self.job.world.gather_objects(mine))):
            for note in sorted(set(notes)):
                self.job.log.warn(f"{name}: {note}.")
            if offset is not None:
                total += offset * self.weights[name].numel()
                count += self.weights[name].numel()
        return total / max(1, count)

    def encode(self, names: Sequence[str], coarseness: float) -> dict[str, Packed]:
        own = [name for name in self.coders if name in names]
        mine = {}
        with ThreadPoolExecutor(self.method.threads()) as pool:
            for name, packed in zip(own, pool.map(lambda name: self.coders[name].encode(coarseness, self.offset), own)):
                mine[name] = packed
                self.job.log.progress("export pass", len(mine) / len(own))
        return {name: packed for part in self.job.world.gather_objects(mine) for name, packed in part.items()}

    def size(self, packed: Mapping[str, Packed]) -> int:
        return len(write_artifact(self.description, self.weights, packed))

    def fit(
        self, budget: int, kept: Mapping[str, Packed], start: float | None = None
    ) -> tuple[float, dict[str, Packed]]:
        """The finest coarseness at which all but the `kept` tensors fit beside those, and every tensor."""
        names = [name for name in self.names if name not in kept]
        results: dict[float, dict[str, Packed]] = {}

        def size_at(coarseness: float) -> int:
            results[coarseness] = {**kept, **self.encode(names, coarseness)}
            size = self.size(results[coarseness])
            self.job.log(f"export_pass:{next(self.passes)} coarseness:{coarseness:.4f} bytes:{size} budget:{budget}")
            return size

        count = max(1, sum(self.weights[name].numel() for name in names))
        spare = budget - sum(len(packed.blob) for packed in kept.values())
        if start is None:
            start = self.method.coarseness_for(min(MOST_BITS, 8 * spare / count))
        finest = self.method.coarseness_for(MOST_BITS)
        coarseness = search_coarseness(size_at, budget, budget / 2000, start, finest, count / 8)
        return coarseness, results[coarseness]

    def fit_on_grid(self, budget: int, grid: float) -> dict[str, Packed] | None:
        """Keep the blocks at the coarseness that QAT trained on, and let the tables take up the slack, if they can."""
        kept = self.fixed | self.encode([name for name in self.names if self.levels[name] == INT6_LEVELS], grid)
        tables = self.encode([name for name in self.names if name not in kept], grid + TABLE_SLACK)
        if self.size(kept | tables) <= budget:
            return self.fit(budget, kept, start=grid + TABLE_SLACK)[1]
        self.job.log.warn("the model no longer fits on the grid that late QAT trained on, so the export leaves it.")
        return None

    def hold_tables(self, budget: int, packed: dict[str, Packed]) -> dict[str, Packed]:
        """Blocks that matter little in the calibration text would lose their bits to the tables."""
        extra = self.job.cfg.table_extra_bits if self.method is TrellisCoder else 0
        counts = {name: self.weights[name].numel() for name in self.names}
        tables = [name for name in counts if self.levels[name] == INT8_LEVELS]
        if not extra or len(tables) in (0, len(counts)):
            return packed
        in_tables = sum(counts[name] for name in tables)
        room = budget - self.size(packed) + sum(len(packed[name].blob) for name in counts)
        block_bits = (8 * room - extra * in_tables) / sum(counts.values())
        excess = sum(len(packed[name].blob) for name in tables) - int((block_bits + extra) * in_tables / 8)
        if excess <= 0:
            return packed
        packed = self.fit(self.size(packed) - excess, {name: packed[name] for name in packed if name not in tables})[1]
        return self.fit(budget, self.fixed | {name: packed[name] for name in tables})[1]

    def export(self, budget: int, grid: float | None = None) -> tuple[bytes, dict[str, Packed]]:
        """The best artifact of at most `budget` bytes, and its tensors. `grid` is the coarseness of late QAT."""
        packed = None if grid is None else self.fit_on_grid(budget, grid)
        packed = packed or self.hold_tables(budget, self.fit(budget, self.fixed)[1])
        return write_artifact(self.description, self.weights, packed), packed


def fitting_grid(job: Job, weights: Weights, levels: Levels, description: Json, budget: int) -> float:
    """The coarseness at which int6 will fit these weights. At full size its natural steps, coarseness 0, do not."""
    exporter = Exporter(replace(job, log=Log(silent=True)), weights, levels, {}, description)
    return exporter.fit(int(budget * (1 - GRID_MARGIN)), exporter.fixed)[0]


def smallest_artifact(model: GPT) -> int:
    """Bytes that either method can always meet: 1.5 bits a matrix weight, with all that is stored beside them."""
    total = 1024.0
    for weight, levels in zip(saved_weights(model).values(), export_levels(model).values()):
        total += 16 + (
            weight.numel() * 1.5 / 8 + sum(weight.flatten(0, -2).shape) + 64 if levels else 2 * weight.numel()
        )
    return int(total)


def bits_per_weight(model: GPT, budget: int) -> float:
    """What a model.bin of `budget` bytes leaves for each weight that is rounded."""
    levels = export_levels(model)
    counts = {name: weight.numel() for name, weight in saved_weights(model).items()}
    rounded = sum(count for name, count in counts.items() if levels[name])
    return (8 * budget - 16 * (sum(counts.values()) - rounded)) / max(1, rounded)


def describe_model(cfg: Config, tokenizer: Tokenizer) -> Json:
    """What a saved model carries: its shape, and the lengths it was made for as defaults for START_FROM."""
    names = ["recipe", "recipe_edition", "train_seq_len", "eval_mode", "eval_seq_len", "eval_stride"]
    names += knob_names("model")
    names += ["size"] * (cfg.size != "full")
    return {
        "config": {name: getattr(cfg, name) for name in names},
        "tokenizer": {"name": tokenizer.name, "sha256": tokenizer.sha256, "bos_id": tokenizer.bos_id},
    }


def is_artifact(path: Path) -> bool:
    with reading(path, "a weights.pt or a model.bin"), path.open("rb") as file:
        return file.read(2) != b"PK"  # torch.save writes a zip file.


NOT_ADAPTING = {"TTT_ENABLED": "0", "MIXER_ENABLED": "0"}  # A saved model lacks the knobs that would go with those.


def read_model(path: Path) -> Json:
    """A weights.pt or a model.bin, as "config", "tokenizer" and "weights"."""
    saved = read_artifact(path) if is_artifact(path) else load_state(path, "golf-weights")
    own_script = path.with_name("train_gpt.py")
    advice = f"Use the script that wrote it{f', {own_script}' if own_script.exists() else ''}."
    with reading(path, "a model that this script can build"):
        unknown = sorted(name.upper() for name in saved["config"] if name not in Config.__dataclass_fields__)
        need(not unknown, f"{path} is sound, but this script lacks its knobs {', '.join(unknown)}. {advice}")
        try:
            cfg = Config.from_env({"START_FROM": str(path)} | NOT_ADAPTING, saved["config"])
        except UserError as error:
            raise UserError(f"{path} is sound, but this script refuses its settings: {error} {advice}") from None
        shapes = {name: list(weight.shape) for name, weight in saved["weights"].items()}
        need(shapes == weight_shapes(cfg), f"{path} holds other tensors than this script's model. {advice}")
    return saved


def load_model(path: str | Path) -> tuple[GPT, Json]:
    """Open a weights.pt or a model.bin in float32 on the CPU. Returns the model and its tokenizer's name and hash."""
    saved = read_model(Path(path))
    cfg = Config.from_env({"START_FROM": str(path), "COMPUTE_DTYPE": "float32"} | NOT_ADAPTING, saved["config"])
    model = GPT(cfg, saved["tokenizer"]["bos_id"]).eval()
    set_weights(saved_weights(model), saved["weights"])
    return model, saved["tokenizer"]


# ---- Attention -------------------------------------------------------------------------------------------------------
# attend(q [B, T, H, E], k, v [B, T, G, E], window, bounds, longest) -> [B, T, H, E]. Query i sees the keys up to i,
# back to i - window unless that is 0, and, given `segment_bounds`, only those of its own segment. `longest` promises
# a limit on the segments' length, which sizes a kernel's grid and changes no result.

Attend = Callable[..., Tensor]
ATTENTION_TOLERANCE = 0.03  # Relative error, in outputs and gradients.


def generation(device: torch.device) -> int:
    """Of an NVIDIA GPU: 8 is Ampere or Ada, 9 Hopper. 0 for all else, such as AMD's, whose numbers mean other cards."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 0


def document_ids(bounds: Tensor, like: Tensor) -> Tensor:
    positions = torch.arange(like.size(0) * like.size(1), device=like.device, dtype=bounds.dtype)
    return torch.bucketize(positions, bounds, right=True).view(like.shape[:2])


def attend_stock(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """torch's own attention. A GPU's lean kernel takes no groups, and the one that does keeps length x length."""
    if q.device.type != "cpu":
        k, v = (x.repeat_interleave(q.size(2) // x.size(2), 2) for x in (k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=k.size(1) < q.size(1), **options).transpose(1, 2)


def attend_masked(q: Tensor, k: Tensor, v: Tensor, window: int, documents: Tensor | None) -> Tensor:
    """The contract as a mask, for queries that stand at the last positions of the keys."""
    positions = torch.arange(k.size(1), device=q.device)
    distance = positions[-q.size(1) :, None] - positions
    mask = (distance >= 0) & (distance <= (window or k.size(1)))
    if documents is not None:
        mask = mask & (documents[:, None, -q.size(1) :, None] == documents[:, None, None, :])
    return attend_stock(q, k, v, attn_mask=mask)


def attend_dense(q: Tensor, k: Tensor, v: Tensor, window: int, bounds: Tensor | None, longest: int = 0) -> Tensor:
    """The reference. It costs length x length."""
    return attend_masked(q, k, v, window, None if bounds is None else document_ids(bounds, q))


def attend_chunked(q: Tensor, k: Tensor, v: Tensor, window: int, bounds: Tensor | None, longest: int = 0) -> Tensor:
    """Runs anywhere and costs length x window: each chunk of queries meets only the keys in its reach."""
    window = window or longest
    if bounds is None and not 0 < window < q.size(1) - 1:
        return attend_stock(q, k, v, is_causal=True)
    size = 64 if 0 < window < 256 else 256
    documents = None if bounds is None else document_ids(bounds, q)
    # Split and join, since the gradient of each slice would be as long as the whole sequence.
    keys = k.split(size, 1)
    values = v.split(size, 1)
    outputs = []
    for i, queries in enumerate(q.split(size, 1)):
        first = max(0, i * size - window) // size if window else 0
        near = None if documents is None else documents[:, first * size : (i + 1) * size]
        k = torch.cat(keys[first : i + 1], 1)
        v = torch.cat(values[first : i + 1], 1)
        outputs.append(attend_masked(queries, k, v, window, near))
    return torch.cat(outputs, 1)


def attend_torch(q: Tensor, k: Tensor, v: Tensor, window: int, bounds: Tensor | None, longest: int = 0) -> Tensor:
    """The FlashAttention kernel inside torch. The public calls have no window before torch 2.11."""
    shape = q.shape
    length = min(longest or q.size(1), q.size(1))
    if bounds is not None:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    reach = {"window_size_left": window, "window_size_right": 0} if window else {}
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(q, k, v, bounds, bounds, length, length, 0.0, True, False, **reach)[0].view(shape)


def flash_backend(module: Any) -> Attend:
    """FlashAttention 2 or 3. Their optional arguments differ in order, so those go by keyword."""
    dense, packed = module.flash_attn_func, module.flash_attn_varlen_func

    def attend(q: Tensor, k: Tensor, v: Tensor, window: int, bounds: Tensor | None, longest: int = 0) -> Tensor:
        reach = (window, 0) if window else (-1, -1)
        length = min(longest or q.size(1), q.size(1))
        if bounds is None:
            out = dense(q, k, v, causal=True, window_size=reach)
        else:
            flat = [x.flatten(0, 1) for x in (q, k, v)]
            same_bounds = bounds[:]  # The compiler refuses one tensor as two inputs of an autograd function.
            out = packed(*flat, bounds, same_bounds, length, length, causal=True, window_size=reach)
        return (out[0] if isinstance(out, tuple) else out).view(q.shape)  # Older builds of 3 return a pair.

    return attend


BACKENDS: dict[str, Callable[[], Attend]] = {  # Fastest first.
    "fa3": lambda: flash_backend(importlib.import_module("flash_attn_interface")),
    "fa2": lambda: flash_backend(importlib.import_module("flash_attn")),
    "torch": lambda: attend_torch,
    "chunked": lambda: attend_chunked,
}


def gradient_leaves(arguments: Sequence[Any]) -> list[Tensor]:
    tensors = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    weights = [weight for x in arguments if isinstance(x, nn.Module) for weight in x.parameters()]
    return tensors + [weight for weight in weights if weight.requires_grad]


def results_of(function: Callable[..., Any], arguments: Sequence[Any]) -> list[Tensor]:
    """A function's outputs, then the gradients of its arguments."""
    outputs = tree_leaves(function(*arguments))
    directions = [torch.arange(y.numel(), device=y.device).cos().view(y.shape).to(y.dtype) for y in outputs]
    grads = torch.autograd.grad(outputs, gradient_leaves(arguments), directions, materialize_grads=True)
    return [*(y.detach() for y in outputs), *grads]


def mismatch(candidate: Callable[..., Any], reference: Callable[..., Any], *arguments: Any) -> float:
    """The largest relative error in a kernel's outputs and gradients, against a reference in float32."""
    wide = [x.float() if isinstance(x, Tensor) and x.requires_grad else x for x in arguments]
    pairs = zip(results_of(candidate, arguments), results_of(reference, wide), strict=True)
    errors = []
    for got, wanted in pairs:
        luck = 1 + 6 / max(1, wanted.numel()) ** 0.5  # A gain's gradient is a few sums, and by chance all can be small.
        errors.append((got - wanted).norm() / (luck * wanted.norm() + 1e-30))
    return torch.stack(errors).nan_to_num(math.inf).max().item()


def probe_backend(name: str, cfg: Config, device: torch.device) -> str:
    """Why a back end cannot serve this model here, or "" if it can. An import proves little, so this calls it."""
    built_for = (8, 9) if cfg.attention == "fa3" else (9,)  # Only some builds have Ampere's kernels.
    if name == "fa3" and device.type == "cuda" and generation(device) not in built_for:
        return "it needs a Hopper GPU"  # A launch that fails would end the process, with no exception.
    generator = torch.Generator().manual_seed(0)
    dtype = getattr(torch, cfg.compute_dtype)
    shapes = [(2, 160, heads, cfg._head_dim) for heads in (cfg.num_heads, cfg.num_kv_heads, cfg.num_kv_heads)]
    inputs = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
    bounds = document_bounds(torch.arange(320, device=device).view(2, 160) % 50, 7)
    try:
        attend = BACKENDS[name]()
        if cfg._compiles and name != "chunked":  # Some builds run but cannot be traced.
            attend = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=False)
        segmented = cfg.doc_mask or cfg.train_row_len or packs_sequences(replace(cfg, attention=name))
        for window, marks in itertools.product((0, 3), (None, bounds) if segmented else (None,)):
            if (error := mismatch(attend, attend_dense, *inputs, window, marks)) > ATTENTION_TOLERANCE:
                return f"it is {error:.0%} off the reference"
    except Exception as error:
        return first_line(error)
    return ""


def choose_backend(job: Job) -> str:
    """ATTENTION, or the fastest back end that passes the probe on every rank."""
    cfg = job.cfg
    world = job.world
    faults = []
    for name in BACKENDS if cfg.attention == "auto" else [cfg.attention]:
        fault = max(world.gather_objects(probe_backend(name, cfg, world.device)))
        if not fault:
            break
        faults.append(f"{name}: {fault}")
    need(not fault, f"ATTENTION={cfg.attention} does not work here ({faults and faults[-1]}). Choose another.")
    on_gpu = world.device.type == "cuda"
    job.log(f"attention:{name}" + "".join(f" (not {fault})" for fault in faults if on_gpu))
    if name != "fa3" and set(world.gather_objects(generation(world.device))) == {9}:
        advice = "./run.sh installs it, and `golf doctor` gives the command."
        job.log.warn(f"{'!' * 20} A HOPPER GPU WITHOUT FLASHATTENTION 3 LOSES STEPS. {advice}")
    return name


# ---- Kernels ---------------------------------------------------------------------------------------------------------
# Each stands in for one of the model's `Operations`, to save passes over the activations. A Triton kernel has three
# parts: its body, an operator that launches it and that the compiler leaves alone, and an autograd function.

KERNEL_TOLERANCE = 0.01  # Relative error, in outputs and gradients. Rounding to bfloat16 gives up to 0.005.
FUSE_PRODUCTS = {"enable_fp_fusion": True}  # Triton 3.9 warns unless a launch says so.
tl: Any  # triton.language, once it is needed. Triton looks a kernel's names up among the globals.


def triton_kernel(body: Callable[..., None]) -> Callable[[], Any]:
    """triton.jit, put off until the first launch so that the script runs without Triton."""

    @functools.cache
    def jit() -> Any:
        global tl
        tl = library("triton.language")
        return library("triton").jit(body, do_not_specialize=["tokens", "length"])  # Adapting meets many of each.

    return jit


def operator(name: str, allocate: Callable[..., list[Tensor]]) -> Callable[[Any], Any]:
    """Register a launch as torch.ops.golf.NAME. `allocate` makes its empty results, which the compiler goes by."""

    def register(launch: Callable[..., list[Tensor]]) -> Any:
        registered = torch.library.custom_op(f"golf::{name}", launch, mutates_args=())
        registered.register_fake(allocate)
        return registered

    return register


# A product's kernel finishes each tile while it is in registers. With the first shape of tile, two programs share a
# Hopper multiprocessor, so that one multiplies while the other stores. With the second, one stays and takes many tiles.
TILES = ({"BM": 128, "BN": 128, "BK": 64}, {"BM": 128, "BN": 256, "BK": 64})
TILE_WIDTHS = (16, 32, 64, 128)  # Those that a product can take, and that divide the first tile's.
PRODUCT_LAUNCH = {"num_warps": 8, "num_stages": 3} | FUSE_PRODUCTS
FASTEST_TILES: dict[tuple[Any, ...], Json] = {}


@triton_kernel
def tile_product(  # type: ignore[no-untyped-def]
    a, b, row, column, DEPTH: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    # One tile of a @ b.T. Descriptors read zeros past an edge and drop writes there, so they need no masks.
    total = tl.zeros((BM, BN), tl.float32)
    for depth in range(0, DEPTH, BK):
        total = tl.dot(a.load([row, depth]), tl.trans(b.load([column, depth])), total)
    return total


def tiled(x: Tensor, rows: int, columns: int) -> Any:
    """A matrix's descriptor. Its rows may lie apart, as those of a slice do."""
    x = x if x.stride(1) == 1 and x.stride(0) else x.contiguous()
    return library("triton.tools.tensor_descriptor").TensorDescriptor.from_tensor(x, [rows, columns])


def product_launch(a: Tensor, b: Tensor, tile: Json) -> tuple[tuple[int], Json]:
    """The grid and the arguments of a kernel over a @ b.T."""
    m, n, k = tile.values()
    programs = math.ceil(len(a) / m) * math.ceil(len(b) / n)
    if n == 256:
        programs = min(programs, torch.cuda.get_device_properties(a.device).multi_processor_count if a.is_cuda else 3)
    factors = {"a": tiled(a, m, k), "b": tiled(b, n, k), "tokens": len(a), "COLUMNS": len(b), "DEPTH": a.size(1)}
    return (programs,), factors | tile | {"PRODUCT": tile_product()} | PRODUCT_LAUNCH


def fastest_tile(launch: Callable[[Json], list[Tensor]]) -> Json:
    """A kernel's probe is too short to meet the second tile, which must therefore give the first one's results."""
    bench = library("triton.testing").do_bench
    with suppress(Exception):
        if all((got - wanted).norm() <= KERNEL_TOLERANCE * wanted.norm() for wanted, got in zip(*map(launch, TILES))):
            return min(TILES, key=lambda tile: bench(lambda: launch(tile), return_mode="median"))
    return TILES[0]


def with_fastest_tile(launch: Callable[[Json], list[Tensor]], a: Tensor, b: Tensor, *kind: Any) -> list[Tensor]:
    """The first long product of each kind times both tiles, which is in the trial. Only Hopper has room for both."""
    key = b.shape, *kind
    can_choose = len(a) >= 2**14 and a.dtype == torch.bfloat16 and generation(a.device) == 9
    if can_choose and key not in FASTEST_TILES:
        FASTEST_TILES[key] = fastest_tile(launch)
    return launch(FASTEST_TILES[key] if can_choose else TILES[0])


def are_stock(*layers: nn.Module) -> bool:
    """A kernel takes a layer's weight and never calls it, so it would pass by an adapter or a module of your own."""
    return all(type(layer) is Linear for layer in layers)


def joint_weight(dtype: torch.dtype, *layers: Linear) -> Tensor:
    return torch.cat([layer.cast(dtype) for layer in layers])


def joint_qkv(x: Tensor, q: Linear, k: Linear, v: Linear) -> Tensor:
    return F.linear(x, joint_weight(x.dtype, q, k, v)) if are_stock(q, k, v) else project_qkv(x, q, k, v)


HEAD_TILE = {"BT": 16, "num_warps": 4}  # A program takes BT tokens through all their heads.


def head_launch(q: Tensor, groups: int) -> tuple[tuple[int], Json]:
    """The grid and the constants of a kernel over heads, for q [B, T, H, E]."""
    rows, length, heads, width = q.shape
    constants = {"H": heads, "G": groups, "E": width, "BE": 1 << (width - 1).bit_length(), "EPS": NORM_EPS}
    return (math.ceil(rows * length / HEAD_TILE["BT"]),), constants | HEAD_TILE


@triton_kernel
def heads_kernel(  # type: ignore[no-untyped-def]
    qk, q_gain, cosines, sines, q, k, grad_qkv, grad_gain, tokens, length, qk_stride,
    PAIRS: tl.constexpr, GAINS: tl.constexpr, BACKWARD: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, EPS: tl.constexpr, BT: tl.constexpr,
):  # fmt: skip
    # Forward writes q and k. Backward reads their gradients in their place.
    token = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    dim = tl.arange(0, BE)[None, :]
    inside = (token < tokens) & (dim < E)
    turns = inside & (dim < 2 * PAIRS)
    partner = (dim + PAIRS) % (2 * PAIRS)
    angle = token % length * PAIRS + dim % PAIRS
    cos = tl.load(cosines + angle, turns, other=1)
    sin = tl.load(sines + angle, turns, other=0) * tl.where(dim < PAIRS, 1, -1)
    for head in tl.static_range(H + G):
        source = qk + token * qk_stride + head * E
        x = tl.load(source + dim, inside, other=0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / E + EPS)
        if head < H:
            out = q + (token * H + head) * E
            gain = tl.where(dim < 2 * PAIRS, tl.load(q_gain + head * GAINS), tl.load(q_gain + head * GAINS + GAINS - 1))
        else:
            out = k + (token * G + head - H) * E
            gain = tl.full((1, BE), 1, tl.float32)
        if BACKWARD:
            unturned = tl.load(out + dim, inside, other=0) * cos - tl.load(out + partner, turns, other=0) * sin
            along = tl.sum(gain * unturned * x, 1, keep_dims=True) * scale
            grad = (gain * unturned - x * (along * scale / E)) * scale
            tl.store(grad_qkv + (token * (H + 2 * G) + head) * E + dim, grad, inside)
            if head < H:
                for part in tl.static_range(GAINS):
                    mine = tl.where(dim < 2 * PAIRS, 0, GAINS - 1) == part
                    share = tl.sum(tl.where(mine, unturned * x, 0), 1, keep_dims=True) * scale
                    tl.store(grad_gain + (token * H + head) * GAINS + part, share, token < tokens)
        else:
            turned = x * cos + tl.load(source + partner, turns, other=0) * sin
            tl.store(out + dim, turned * (scale * gain), inside)


def heads_outputs(qk: Tensor, q_gain: Tensor, rotation: Tensor, grads: list[Tensor]) -> list[Tensor]:
    rows, length, both, width = qk.shape
    heads = q_gain.size(0)
    if grads:
        return [qk.new_empty(rows, length, 2 * both - heads, width), q_gain.new_empty(rows, length, *q_gain.shape)]
    return [qk.new_empty(rows, length, count, width) for count in (heads, both - heads)]


@operator("heads", heads_outputs)
def launch_heads(qk: Tensor, q_gain: Tensor, rotation: Tensor, grads: list[Tensor]) -> list[Tensor]:
    """[q, k]; or, given their gradients: [that of qkv, with v's left blank, each token's part in that of q_gain]."""
    outputs = heads_outputs(qk, q_gain, rotation, grads)
    q, k = [grad.contiguous() for grad in grads] or outputs
    grid, constants = head_launch(q, k.size(2))
    qk = qk.flatten(2).flatten(0, 1)  # A slice of qkv, which needs no copy.
    tensors = qk, q_gain, *rotation, q, k, *outputs
    options = rotation.size(-1), q_gain.size(1), bool(grads)
    heads_kernel()[grid](*tensors, len(qk), q.size(1), qk.stride(0), *options, **constants, **FUSE_PRODUCTS)
    return outputs


def heads_backward(qkv: Tensor, q_gain: Tensor, rotation: Tensor, *grads: Tensor) -> tuple[Tensor, Tensor]:
    groups = grads[2].size(2)
    grad_qkv, grad_gain = torch.ops.golf.heads(qkv[:, :, :-groups], q_gain, rotation, list(grads[:2]))
    # Given indices, the compiler sums attention's and XSA's straight into place. Given a slice, it copies the rest.
    grad_qkv[:, :, torch.arange(qkv.size(2) - groups, qkv.size(2), device=qkv.device)] = grads[2]
    return grad_qkv, grad_gain.sum((0, 1))


class FusedHeads(torch.autograd.Function):
    """`prepare_heads` in one pass each way."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, q_gain: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(qkv, q_gain, rotation)
        groups = (qkv.size(2) - len(q_gain)) // 2
        q, k = torch.ops.golf.heads(qkv[:, :, :-groups], q_gain, rotation, [])
        return q, k, qkv[:, :, -groups:]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        return *heads_backward(*ctx.saved_tensors, *grads), None


def fused_heads(qkv: Tensor, q_gain: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return FusedHeads.apply(qkv, q_gain, rotation)


@triton_kernel
def qkv_kernel(  # type: ignore[no-untyped-def]
    a, b, qkv, qk, q_gain, cosines, sines, tokens, length,
    PAIRS: tl.constexpr, GAINS: tl.constexpr, H: tl.constexpr, E: tl.constexpr, EPS: tl.constexpr,
    PRODUCT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) // tl.cdiv(COLUMNS, BN) * BM
    column = tl.program_id(0) % tl.cdiv(COLUMNS, BN) * BN
    total = PRODUCT(a, b, row, column, DEPTH, BM, BN, BK)
    qkv.store([row, column], total.to(qkv.dtype))
    if 2 * column < COLUMNS + H * E:  # Later tiles hold only values.
        x = tl.reshape(total, (BM, BN // E, E))
        x *= tl.rsqrt(tl.sum(x * x, 2, keep_dims=True) / E + EPS)
        # In runs of 2 * PAIRS columns, of which the first in each head turns.
        first, second = tl.split(tl.permute(tl.reshape(x, (BM, BN // PAIRS // 2, 2, PAIRS)), (0, 1, 3, 2)))
        start = (column + tl.arange(0, BN // PAIRS // 2) * 2 * PAIRS)[None, :, None]
        turns = start % E == 0
        angle = (row + tl.arange(0, BM)[:, None, None]) % length * PAIRS + tl.arange(0, PAIRS)[None, None, :]
        gain = tl.load(q_gain + start // E * GAINS + tl.where(turns, 0, GAINS - 1), start < H * E, other=1)
        cos = tl.where(turns, tl.load(cosines + angle), 1) * gain
        sin = tl.where(turns, tl.load(sines + angle), 0) * gain
        turned = tl.join(first * cos + second * sin, second * cos - first * sin)
        qk.store([row, column], tl.reshape(tl.permute(turned, (0, 1, 3, 2)), (BM, BN)).to(qk.dtype))


def qkv_outputs(a: Tensor, b: Tensor, q_gain: Tensor, rotation: Tensor, width: int) -> list[Tensor]:
    return [a.new_empty(a.size(0), columns) for columns in (b.size(0), (b.size(0) + q_gain.size(0) * width) // 2)]


@operator("qkv_product", qkv_outputs)
def launch_qkv(a: Tensor, b: Tensor, q_gain: Tensor, rotation: Tensor, width: int) -> list[Tensor]:
    """[the projections, the finished queries and keys], each with a row for a token. `width` is a head's."""
    outputs = qkv_outputs(a, b, q_gain, rotation, width)
    grid, arguments = product_launch(a, b, TILES[0])
    qkv, qk = (tiled(x, arguments["BM"], arguments["BN"]) for x in outputs)
    arguments |= {"qkv": qkv, "qk": qk, "q_gain": q_gain, "cosines": rotation[0], "sines": rotation[1]}
    arguments |= {"length": rotation.size(1), "PAIRS": rotation.size(-1), "GAINS": q_gain.size(1)}
    qkv_kernel()[grid](**arguments, H=len(q_gain), E=width, EPS=NORM_EPS)
    return outputs


class FusedQKV(torch.autograd.Function):
    """`project_heads`, with the norm, the rotation and the gain at the end of the product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, q_gain: Tensor, rotation: Tensor, width: int) -> Any:
        outputs = torch.ops.golf.qkv_product(x.flatten(0, 1), weight, q_gain, rotation, width)
        qkv, qk = (y.view(*x.shape[:2], -1, width) for y in outputs)
        ctx.save_for_backward(x, weight, qkv, q_gain, rotation)
        return qk[:, :, : len(q_gain)], qk[:, :, len(q_gain) :], qkv[:, :, qk.size(2) :]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, weight, *saved = ctx.saved_tensors
        grad_qkv, grad_gain = heads_backward(*saved, *grads)
        grad_qkv = grad_qkv.flatten(2).flatten(0, 1)
        return (grad_qkv @ weight).view_as(x), grad_qkv.T @ x.flatten(0, 1), grad_gain, None, None


def fused_qkv_heads(attn: Attention, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
    fits = attn.head_dim in TILE_WIDTHS and attn.head_dim % context.rotation.size(-1) == 0  # Whole heads, whole runs.
    if not (fits and are_stock(attn.q, attn.k, attn.v)):
        return project_heads(attn, x, context)
    weight = joint_weight(x.dtype, attn.q, attn.k, attn.v)
    return FusedQKV.apply(x, weight, attn.q_gain, context.rotation, attn.head_dim)


@triton_kernel
def xsa_kernel(  # type: ignore[no-untyped-def]
    ys, vs, gates, grads, out, grad_vs, grad_gates, tokens, v_stride, BACKWARD: tl.constexpr,
    H: tl.constexpr, G: tl.constexpr, E: tl.constexpr, BE: tl.constexpr, EPS: tl.constexpr, BT: tl.constexpr,
):  # fmt: skip
    # `out` gets the result, or going backward the gradient of y.
    token = tl.program_id(0).to(tl.int64) * BT + tl.arange(0, BT)[:, None]
    dim = tl.arange(0, BE)[None, :]
    inside = (token < tokens) & (dim < E)
    for group in tl.static_range(G):
        v = tl.load(vs + token * v_stride + group * E + dim, inside, other=0).to(tl.float32)
        inverse = 1 / (tl.sum(v * v, 1, keep_dims=True) + EPS * E)
        grad_v = tl.zeros((BT, BE), tl.float32)
        for member in tl.static_range(H // G):
            head = token * H + group * (H // G) + member
            y = tl.load(ys + head * E + dim, inside, other=0).to(tl.float32)
            gate = tl.load(gates + head, token < tokens).to(tl.float32)
            share = tl.sum(y * v, 1, keep_dims=True) * inverse
            rest = y - share * v
            if BACKWARD:
                grad = tl.load(grads + head * E + dim, inside, other=0).to(tl.float32)
                grad_share = tl.sum(grad * v, 1, keep_dims=True) * inverse
                grad_rest = grad - grad_share * v
                grad_v -= gate * (share * grad_rest + grad_share * rest)
                tl.store(out + head * E + dim, gate * grad_rest, inside)
                tl.store(grad_gates + head, tl.sum(grad * rest, 1, keep_dims=True), token < tokens)
            else:
                tl.store(out + head * E + dim, gate * rest, inside)
        if BACKWARD:
            tl.store(grad_vs + (token * G + group) * E + dim, grad_v, inside)


def xsa_outputs(y: Tensor, v: Tensor, gate: Tensor, grad: Tensor | None) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in ([y] if grad is None else [y, v, gate])]


@operator("xsa", xsa_outputs)
def launch_xsa(y: Tensor, v: Tensor, gate: Tensor, grad: Tensor | None) -> list[Tensor]:
    """[the result]; or, given its gradient, those of [y, v, gate]."""
    outputs = xsa_outputs(y, v, gate, grad)
    grid, constants = head_launch(y, v.size(2))
    v = v.flatten(2).flatten(0, 1)  # Often a slice of qkv, which needs no copy.
    inputs = y.contiguous(), v, gate.contiguous()
    others = [y, *outputs, y, y] if grad is None else [grad.contiguous(), *outputs]
    xsa_kernel()[grid](*inputs, *others, len(v), v.stride(0), grad is not None, **constants, **FUSE_PRODUCTS)
    return outputs


class FusedXSA(torch.autograd.Function):
    """`remove_own_value` in one pass each way."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        ctx.save_for_backward(y, v, gate)
        return torch.ops.golf.xsa(y, v, gate, None)[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.ops.golf.xsa(*ctx.saved_tensors, grads[0]))


def fused_xsa(y: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    return FusedXSA.apply(y, v, gate)


@triton_kernel
def xsa_out_kernel(  # type: ignore[no-untyped-def]
    a, b, ys, vs, grad_ys, grad_vs, gates, grad_gates, tokens, E: tl.constexpr, EPS: tl.constexpr,
    PRODUCT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    # The backward pass of `xsa_kernel`, on a tile that holds one group's heads.
    row = tl.program_id(0) // (COLUMNS // BN) * BM
    group = tl.program_id(0) % (COLUMNS // BN)
    grad = tl.reshape(PRODUCT(a, b, row, group * BN, DEPTH, BM, BN, BK), (BM, BN // E, E))
    token = row + tl.arange(0, BM)[:, None, None]
    head = token * (COLUMNS // E) + group * (BN // E) + tl.arange(0, BN // E)[None, :, None]
    gate = tl.load(gates + head, token < tokens).to(tl.float32)
    v = tl.reshape(vs.load([row, group * E]), (BM, 1, E)).to(tl.float32)
    inverse = 1 / (tl.sum(v * v, 2, keep_dims=True) + EPS * E)
    grad_share = tl.sum(grad * v, 2, keep_dims=True) * inverse
    grad_rest = grad - grad_share * v
    grad_ys.store([row, group * BN], tl.reshape(gate * grad_rest, (BM, BN)).to(grad_ys.dtype))
    y = tl.reshape(ys.load([row, group * BN]), (BM, BN // E, E))
    share = tl.sum(y * v, 2, keep_dims=True) * inverse
    tl.store(grad_gates + head, tl.sum(grad_rest * y, 2, keep_dims=True), token < tokens)
    grad_v = tl.sum(gate * grad_share * share, 1, keep_dims=True) * v
    grad_v -= tl.sum(gate * share * grad_rest + gate * grad_share * y, 1, keep_dims=True)
    grad_vs.store([row, group * E], tl.reshape(grad_v, (BM, E)).to(grad_vs.dtype))


@operator("xsa_product", lambda a, b, y, v, gate: xsa_outputs(y, v, gate, a))
def launch_xsa_out(a: Tensor, b: Tensor, y: Tensor, v: Tensor, gate: Tensor) -> list[Tensor]:
    """The gradients of [y, v, gate], when that of XSA's result is a @ b.T."""
    outputs = grad_y, grad_v, grad_gate = xsa_outputs(y, v, gate, a)
    groups, width = v.shape[2:]
    grid, arguments = product_launch(a, b, {"BM": 64, "BN": len(b) // groups, "BK": 64})
    for name, x in {"ys": y.contiguous(), "vs": v, "grad_ys": grad_y, "grad_vs": grad_v}.items():
        arguments[name] = tiled(x.flatten(2).flatten(0, 1), 64, x.size(2) // groups * width)
    arguments |= {"gates": gate.contiguous(), "grad_gates": grad_gate}
    xsa_out_kernel()[grid](**arguments, E=width, EPS=NORM_EPS, maxnreg=128)  # So two programs fit.
    return outputs


class FusedXSAOut(torch.autograd.Function):
    """`project_xsa`, with XSA's backward pass at the end of the projection's."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, v: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        rest = torch.ops.golf.xsa(y, v, gate, None)[0].flatten(2)
        ctx.save_for_backward(rest, weight, y, v, gate)
        return F.linear(rest, weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        rest, weight, *inputs = ctx.saved_tensors
        grad = grads[0].flatten(0, 1)
        return *torch.ops.golf.xsa_product(grad, weight.T.contiguous(), *inputs), grad.T @ rest.flatten(0, 1)


def fused_xsa_out(attn: Attention, y: Tensor, v: Tensor, gate: Tensor, scale: Tensor, context: Context) -> Tensor:
    fits = attn.head_dim in TILE_WIDTHS and y.size(2) // v.size(2) * attn.head_dim in TILE_WIDTHS  # A group is a tile.
    if not (fits and are_stock(attn.out)):
        return project_xsa(attn, y, v, gate, scale, context)
    return FusedXSAOut.apply(y, v, gate, attn.out.cast(y.dtype, scale))


@triton_kernel
def mlp_kernel(  # type: ignore[no-untyped-def]
    a, b, pre, out, alongs, slope, tokens, SILU: tl.constexpr, BACKWARD: tl.constexpr,
    PRODUCT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(COLUMNS, BN)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, BM) * across, tl.num_programs(0), flatten=BN > BM):
        row = tile // across * BM
        total = PRODUCT(a, b, row, tile % across * BN, DEPTH, BM, BN, BK)
        halves = tl.split(tl.permute(tl.reshape(total, (BM, 2, BN // 2)), (0, 2, 1)))  # These need half the memory.
        along = tl.zeros((BM,), tl.float32)
        for half in tl.static_range(2):
            corner = [row, tile % across * BN + half * (BN // 2)]
            if BACKWARD:
                z = pre.load(corner).to(tl.float32)
            else:
                z = halves[half]
                pre.store(corner, z.to(pre.dtype))
            if SILU:
                opening = tl.sigmoid(z)
                hidden = z * opening
                derivative = opening * (1 + z - hidden)
            else:
                derivative = tl.where(z > 0, 1.0, slope)
                hidden = z * derivative
            result = halves[half] * 2 * hidden * derivative if BACKWARD else hidden * hidden
            out.store(corner, result.to(out.dtype))
            along += tl.sum(result * z, 1)
        if BACKWARD:
            token = row + tl.arange(0, BM)
            tl.atomic_add(alongs + token, along, token < tokens, sem="relaxed")


def mlp_outputs(a: Tensor, b: Tensor, pre: Tensor | None, silu: bool, slope: float) -> list[Tensor]:
    wide = a.new_empty(a.size(0), b.size(0))
    return [wide, torch.empty_like(wide) if pre is None else a.new_empty(a.size(0), dtype=torch.float32)]


@operator("mlp_product", mlp_outputs)
def launch_mlp(a: Tensor, b: Tensor, pre: Tensor | None, silu: bool, slope: float) -> list[Tensor]:
    """Without `pre`: [activation, pre-activation]. With it: [its gradient, each token's dot product of the two]."""

    def launch(tile: Json) -> list[Tensor]:
        out, other = mlp_outputs(a, b, pre, silu, slope)
        grid, arguments = product_launch(a, b, tile)
        half = tile["BM"], tile["BN"] // 2
        arguments |= {"pre": tiled(other if pre is None else pre, *half), "out": tiled(out, *half)}
        alongs = None if pre is None else other.zero_()
        mlp_kernel()[grid](**arguments, alongs=alongs, slope=slope, SILU=silu, BACKWARD=pre is not None)
        return [out, other]

    return with_fastest_tile(launch, a, b, "mlp", pre is None)


class FusedMLP(torch.autograd.Function):
    """`feed_forward` on x [tokens, D], with the activation and its gradient inside the matrix products before them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor, silu: bool, slope: float) -> Tensor:
        hidden, pre = torch.ops.golf.mlp_product(x, up, None, silu, slope)
        ctx.save_for_backward(x, up, down, hidden, pre)
        ctx.activation = silu, slope
        return hidden @ down.T

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, up, down, hidden, pre = ctx.saved_tensors
        grad_pre = torch.ops.golf.mlp_product(grads[0], down.T.contiguous(), pre, *ctx.activation)[0]
        return grad_pre @ up, grad_pre.T @ x, grads[0].T @ hidden, None, None


def fused_mlp(x: Tensor, up: Linear, down: Linear, activation: str, slope: float, scale: Tensor) -> Tensor:
    if not are_stock(up, down):
        return feed_forward(x, up, down, activation, slope, scale)
    weights = up.cast(x.dtype), down.cast(x.dtype, scale)
    return FusedMLP.apply(x.flatten(0, 1), *weights, activation == "silu", slope).view_as(x)


@triton_kernel
def residual_kernel(  # type: ignore[no-untyped-def]
    a, b, normed, grads, out, scales, alongs, tokens, BACKWARD: tl.constexpr,
    PRODUCT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(COLUMNS, BN)
    for tile in tl.range(tl.program_id(0), tl.cdiv(tokens, BM) * across, tl.num_programs(0), flatten=BN > BM):
        row = tile // across * BM
        total = PRODUCT(a, b, row, tile % across * BN, DEPTH, BM, BN, BK)
        token = row + tl.arange(0, BM)[:, None]
        scale = tl.load(scales + token, token < tokens, other=1)
        halves = tl.split(tl.permute(tl.reshape(total, (BM, 2, BN // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            corner = [row, tile % across * BN + half * (BN // 2)]
            if BACKWARD:  # As in `Norm`.
                along = tl.load(alongs + token, token < tokens)
                result = (halves[half] - along * normed.load(corner)) * scale + grads.load(corner)
            else:
                result = halves[half] + normed.load(corner) * (1 / scale)
            out.store(corner, result.to(out.dtype))


def residual_outputs(a: Tensor, b: Tensor, normed: Tensor, scale: Tensor, backward: list[Tensor]) -> list[Tensor]:
    return [normed.new_empty(normed.shape)]


@operator("residual_product", residual_outputs)
def launch_residual(a: Tensor, b: Tensor, normed: Tensor, scale: Tensor, backward: list[Tensor]) -> list[Tensor]:
    """[the stream + a @ b.T]; or, given its gradient and `Norm`'s `along`: [the gradient of the stream before]."""
    grad, along = backward or (normed, scale)

    def launch(tile: Json) -> list[Tensor]:
        [out] = residual_outputs(a, b, normed, scale, backward)
        grid, arguments = product_launch(a, b, tile)
        tensors = {"normed": normed, "grads": grad, "out": out}
        arguments |= {name: tiled(x, tile["BM"], tile["BN"] // 2) for name, x in tensors.items()}
        residual_kernel()[grid](**arguments, scales=scale, alongs=along, BACKWARD=bool(backward))
        return [out]

    return with_fastest_tile(launch, a, b, "residual", bool(backward))


class FusedResidual(torch.autograd.Function):
    """`add_mlp` on x [tokens, D]. The sum and the norm's gradient are each at the end of a product.

    x is never stored, since its norm over its scale is as exact. And the norm's gradient needs no pass of its own: the
    dot product of the normed x with its gradient equals that of the pre-activation with its gradient.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Any, up: Tensor, down: Tensor, silu: bool, slope: float) -> Tensor:
        scale = gain * inverse_rms(x)
        normed = (x * scale).to(x.dtype)
        hidden, pre = torch.ops.golf.mlp_product(normed, up, None, silu, slope)
        ctx.save_for_backward(normed, scale, up, down, hidden, pre)
        ctx.gain = gain
        ctx.activation = silu, slope
        return torch.ops.golf.residual_product(hidden, down, normed, scale, [])[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, Tensor, Tensor, None, None]:
        normed, scale, up, down, hidden, pre = ctx.saved_tensors
        grad_pre, dots = torch.ops.golf.mlp_product(grads[0], down.T.contiguous(), pre, *ctx.activation)
        along = dots / (normed.size(1) * ctx.gain**2)
        [grad] = torch.ops.golf.residual_product(grad_pre, up.T.contiguous(), normed, scale, [grads[0], along])
        return grad, None, grad_pre.T @ normed, grads[0].T @ hidden, None, None


def fused_residual(block: Block, x: Tensor, context: Context) -> Tensor:
    mlp = block.mlp
    if type(mlp) is not MLP or not are_stock(mlp.up, mlp.down):
        return add_mlp(block, x, context)
    weights = mlp.up.cast(x.dtype), mlp.down.cast(x.dtype, block.mlp_scale)
    activation = mlp.activation == "silu", mlp.slope
    return FusedResidual.apply(x.flatten(0, 1), block.input_scale, *weights, *activation).view_as(x)


def in_pieces(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Apply a function a few rows at a time. The compiler needs no such help: it fuses the float32 values away."""
    if torch.compiler.is_compiling():
        return function(*tensors)
    rows = max(1, (2**24 if tensors[0].is_cuda else 2**18) // tensors[0].size(1))
    return torch.cat([function(*piece) for piece in zip(*(tensor.split(rows) for tensor in tensors))])


class SoftcapLoss(torch.autograd.Function):
    """`cross_entropy` on logits [tokens, V], which keeps them only in their own narrow type."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, cap: float) -> Tensor:
        def log_total(piece: Tensor) -> Tensor:
            z = softcap(piece, cap)
            return z.exp().sum(1).log() if 0 < cap < 70 else z.logsumexp(1)  # No overflow, so no pass for the maximum.

        log_totals = in_pieces(log_total, logits)
        ctx.save_for_backward(logits, targets, log_totals)
        ctx.cap = cap
        return log_totals - softcap(logits.gather(1, targets[:, None])[:, 0], cap)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        def gradient(logits: Tensor, targets: Tensor, log_totals: Tensor, grad: Tensor) -> Tensor:
            z = softcap(logits, ctx.cap)
            is_target = torch.arange(z.size(1), device=z.device) == targets[:, None]
            surprise = ((z - log_totals[:, None]).exp() - is_target.float()) * grad[:, None]
            return (surprise * (1 - z * z / ctx.cap**2) if ctx.cap else surprise).to(logits.dtype)

        return in_pieces(gradient, *ctx.saved_tensors, grads[0]), None, None


def fused_loss(logits: Tensor, targets: Tensor, cap: float) -> Tensor:
    losses = SoftcapLoss.apply(logits.flatten(0, 1), targets.flatten().clamp_min(0), cap)
    return losses.view_as(targets).masked_fill(targets < 0, 0)


@triton_kernel
def odds_kernel(  # type: ignore[no-untyped-def]
    a, b, out, targets, totals, picked, cap, tokens,
    PRODUCT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) // tl.cdiv(COLUMNS, BN) * BM
    column = tl.program_id(0) % tl.cdiv(COLUMNS, BN) * BN
    logits = PRODUCT(a, b, row, column, DEPTH, BM, BN, BK)
    token = row + tl.arange(0, BM)
    target = tl.load(targets + token, token < tokens, other=-1).to(tl.int32) - column
    own = tl.sum(tl.where(tl.arange(0, BN)[None, :] == target[:, None], logits, 0), 1)
    tl.store(picked + token, own, (target >= 0) & (target < BN))
    halves = tl.split(tl.permute(tl.reshape(logits, (BM, 2, BN // 2)), (0, 2, 1)))
    total = tl.zeros((BM,), tl.float32)
    for half in tl.static_range(2):
        first = column + half * (BN // 2)
        tanh = 2 * tl.sigmoid(halves[half] * (2 / cap)) - 1
        odds = tl.exp(cap * tanh)
        if COLUMNS % BN:
            odds = tl.where(first + tl.arange(0, BN // 2)[None, :] < COLUMNS, odds, 0)
        total += tl.sum(odds, 1)
        out.store([row, first], (odds * (1 - tanh * tanh)).to(out.dtype))
    tl.atomic_add(totals + token, total, token < tokens, sem="relaxed")


def odds_outputs(a: Tensor, b: Tensor, targets: Tensor, cap: float) -> list[Tensor]:
    return [a.new_empty(a.size(0), b.size(0)), *(a.new_empty(a.size(0), dtype=torch.float32) for _ in range(2))]


@operator("odds_product", odds_outputs)
def launch_odds(a: Tensor, b: Tensor, targets: Tensor, cap: float) -> list[Tensor]:
    """With odds = exp(softcap(a @ b.T)): [their derivatives, each row's sum of them, the target's logit]."""
    outputs = out, totals, picked = odds_outputs(a, b, targets, cap)
    grid, arguments = product_launch(a, b, TILES[0])
    arguments |= {"out": tiled(out, arguments["BM"], arguments["BN"] // 2), "targets": targets.contiguous()}
    odds_kernel()[grid](**arguments, totals=totals.zero_(), picked=picked, cap=cap)
    return outputs


class FusedHeadLoss(torch.autograd.Function):
    """The head and `cross_entropy` on x [tokens, D], with no pass over the logits.

    Under a softcap exp cannot overflow, so the product stores the logits' gradient at once, but for a factor a row.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, targets: Tensor, cap: float) -> Tensor:
        slopes, totals, picked = torch.ops.golf.odds_product(x, weight, targets, cap)
        capped = softcap(picked, cap)
        own = (capped.exp() - totals) * (1 - (capped / cap) ** 2)
        slopes[torch.arange(x.size(0), device=x.device), targets] = own.to(x.dtype)
        ctx.save_for_backward(x, weight, slopes, totals)
        return totals.log() - capped

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight, slopes, totals = ctx.saved_tensors
        factor = (grads[0] / totals)[:, None]
        return (factor * (slopes @ weight)).to(x.dtype), slopes.T @ (factor * x).to(x.dtype), None, None


def fused_head_loss(model: GPT, output: Output, targets: Tensor) -> Tensor:
    """It reads the stream, so the compiler drops the logits unless something else uses them."""
    cap = model.cfg.logit_softcap
    fits = 0 < cap <= 40 and model.cfg.vocab_size % 8 == 0  # A descriptor's rows are whole 16 bytes.
    if not (fits and are_stock(model.head)):
        return output_loss(model, output, targets)
    x = norm(output.hidden).flatten(0, 1)
    losses = FusedHeadLoss.apply(x, model.head.cast(x.dtype), targets.flatten().clamp_min(0), cap)
    return losses.view_as(targets).masked_fill(targets < 0, 0)


KERNELS: dict[str, Callable[..., Any]] = {
    "qkv": joint_qkv, "heads": fused_heads, "xsa": fused_xsa, "mlp": fused_mlp, "loss": fused_loss,
    "qkv_heads": fused_qkv_heads, "xsa_out": fused_xsa_out, "residual": fused_residual, "head_loss": fused_head_loss,
}  # fmt: skip
# For each kernel, `plain_digest` of the code that it was written for. Once it has your edit too, put the new one here.
WRITTEN_FOR = {
    "qkv": "36f27d07", "heads": "029ba4fc", "xsa": "49e66a17", "mlp": "37732377", "loss": "75139db7",
    "qkv_heads": "dfa675ab", "xsa_out": "be55728e", "residual": "d3c40496", "head_loss": "0b26e82f",
}  # fmt: skip
BYPASSED: dict[str, list[Any]] = {  # What a plain form reaches through its arguments, and its kernel never calls.
    "qkv": [Linear],
    "mlp": [Linear],
    "qkv_heads": [PLAIN.qkv, PLAIN.heads, Linear],
    "xsa_out": [PLAIN.xsa, Linear],
    "residual": [MLP, PLAIN.mlp, Linear],
    "head_loss": [forward_pass, GPT.logits, PLAIN.loss, Linear],
}


def code_outline(value: Any) -> Any:
    """A function's code with all of this script's that it uses, less comments and what packing changes, as names."""
    if getattr(value, "__module__", None) != __name__:
        return getattr(value, "__name__", None) or repr(value)
    if not inspect.isfunction(value):
        return [code_outline(method) for method in (getattr(value, "forward", None), getattr(value, "backward", None))]
    definition: Any = ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]
    places = {name: place for place, name in enumerate(inspect.signature(value).parameters)}
    own_names = {*value.__code__.co_varnames, *value.__code__.co_cellvars}
    fresh = itertools.count(len(places))
    words: list[Any] = [value.__defaults__]
    for statement in definition.body[bool(ast.get_docstring(definition)) :]:
        match statement:
            case ast.Assign([ast.Name(short)], ast.Name(name)) if name in places and short not in places:
                places[short] = places[name]  # So the packer shortens the name of an argument.
                continue
        for node in ast.walk(statement):
            if not isinstance(node, ast.Name):
                words.append([type(node).__name__, *(x for _, x in ast.iter_fields(node) if np.isscalar(x))])
            elif node.id in own_names:
                words.append(places[node.id] if node.id in places else places.setdefault(node.id, next(fresh)))
            else:
                words.append(code_outline(value.__globals__.get(node.id) or getattr(builtins, node.id)))
    return words


def plain_digest(name: str) -> str:
    """Random inputs would miss an edit that acts only in some layers or late in a run, so this reads the code."""
    try:
        return digest([code_outline(part) for part in (getattr(PLAIN, name), *BYPASSED.get(name, []))])[:8]
    except Exception:  # Such as a function that calls itself. The stock forms never raise.
        return "unreadable"


def head_alone(cfg: Config, ops: Operations, generator: torch.Generator) -> GPT:
    """A model without its blocks, whose logits are large enough to feel the softcap."""
    model = GPT(cfg, ops=ops)
    del model.blocks
    for weight in weights_of(model.to(generator.device)).values():
        weight.normal_(0, 2 * cfg.model_dim**-0.5, generator=generator)
    return model


def both_forms(name: str) -> list[Callable[..., Any]]:
    """[The plain form, the kernel], as functions of `sample_arguments`. The trial of `head_loss` includes the head."""

    def from_stream(form: Callable[..., Any]) -> Callable[..., Any]:
        return lambda model, hidden, targets: form(model, Output(model.logits(hidden), hidden, {}), targets)

    return [from_stream(form) if name == "head_loss" else form for form in (getattr(PLAIN, name), KERNELS[name])]


def sample_arguments(
    name: str, cfg: Config, device: torch.device, rows: int, length: int, spread: float = 1, ops: Operations = PLAIN
) -> tuple[Any, ...]:
    """What a block with random weights would pass to this operation in training, with activations of this spread."""
    generator = torch.Generator(device).manual_seed(0)
    block = Block(cfg, 0, attend_chunked).to(device)
    for weight in weights_of(block).values():
        weight.normal_(0, cfg.model_dim**-0.5, generator=generator)
    block.mlp_scale.detach().add_(1)  # Or the stream would drown the MLP's part of a sum.
    attach_qat(block, cfg, torch.tensor([1.0, INT6_LEVELS], device=device))

    def noise(*shape: int) -> Tensor:
        values = spread * torch.randn(rows, length, *shape, generator=generator, device=device)
        return values.to(getattr(torch, cfg.compute_dtype)).requires_grad_()

    attn = block.attn
    mlp = block.mlp
    heads = cfg.num_heads
    groups = cfg.num_kv_heads
    width = cfg._head_dim
    ids = cfg.vocab_size or 1024
    cap = cfg.logit_softcap
    targets = torch.arange(1, rows * length + 1, device=device).view(rows, -1) * 37 % (ids + 1) - 1
    unused: Any = None
    rotation = rotary_table(cfg)[:, :length].to(device)
    context = Context(unused, None, rotation, unused, None, Pass(), ops, {})
    calls = {
        "qkv": lambda: (noise(cfg.model_dim), attn.q, attn.k, attn.v),
        "heads": lambda: (noise(heads + 2 * groups, width), attn.q_gain, rotation),
        "xsa": lambda: (noise(heads, width), noise(groups, width), noise(heads)),
        "mlp": lambda: (noise(cfg.model_dim), mlp.up, mlp.down, mlp.activation, mlp.slope, block.mlp_scale),
        "loss": lambda: (noise(ids), targets, cap),
        "qkv_heads": lambda: (attn, noise(cfg.model_dim), context),
        "xsa_out": lambda: (attn, noise(heads, width), noise(groups, width), noise(heads), block.attn_scale, context),
        "residual": lambda: (block, noise(cfg.model_dim), context),
        "head_loss": lambda: (head_alone(replace(cfg, vocab_size=ids), ops, generator), noise(cfg.model_dim), targets),
    }
    return calls[name]()


def probe_kernel(name: str, cfg: Config, device: torch.device, compiles: bool = False) -> str:
    """Why a kernel cannot stand in for its plain form here, or "" if it can."""
    if name not in ("qkv", "loss") and device.type != "cuda" and not os.environ.get("TRITON_INTERPRET"):
        return "it needs a GPU"
    # An odd shape reaches a kernel's edges. Late positions and large values test its range.
    samples = (3, min(67, cfg.train_seq_len), 1), (1, max(*cfg._share_lengths, cfg.eval_seq_len), 8)
    try:
        plain, kernel = both_forms(name)
        kernel = compiled(kernel, compiles)
        error = max(mismatch(kernel, plain, *sample_arguments(name, cfg, device, *sample)) for sample in samples)
    except Exception as failure:
        return first_line(failure)
    return f"it is {error:.0%} off the plain form" if error > KERNEL_TOLERANCE else ""


def time_operation(function: Callable[..., Any], arguments: Sequence[Any], world: World) -> float:
    """A GPU's seconds for a compiled forward and backward pass."""
    function = compiled(function, True)
    directions = [torch.randn_like(y) for y in tree_leaves(function(*arguments))]
    leaves = gradient_leaves(arguments)
    marks = []
    for turn in range(12):
        if turn == 1:  # The first compiled the backward pass.
            torch.cuda._sleep(10**8)  # Let the host get ahead, as it is in a step, so that launching is not timed.
        torch.autograd.grad(tree_leaves(function(*arguments)), leaves, directions, allow_unused=True)
        marks.append(world.stamp())
    world.now()
    return float(np.median([seconds_between(*pair) for pair in itertools.pairwise(marks[1:])]))


def kernel_times(job: Job, name: str) -> list[float]:
    """Milliseconds of [the plain form, the kernel] at a microbatch's shape. The former has the job's other kernels."""
    cfg = job.cfg
    tokens = min(cfg.micro_batch_tokens, cfg.train_batch_tokens // job.world.size)
    shape = max(1, tokens // cfg.train_seq_len), cfg.train_seq_len
    arguments = sample_arguments(name, cfg, job.world.device, *shape, 1, chosen_operations(cfg))
    return [1000 * time_operation(form, arguments, job.world) for form in both_forms(name)]


def is_current(job: Job, name: str) -> bool:
    if (found := plain_digest(name)) != WRITTEN_FOR[name]:
        job.log.warn(
            f"the {name} kernel is retired, which costs speed: its plain form was edited. "
            f'If the kernel has that edit too, put "{found}" in WRITTEN_FOR.'
        )
    return found == WRITTEN_FOR[name]


def wins_trial(job: Job, name: str) -> bool:
    """Whether a kernel is right on every rank, and faster than its plain form on their average."""
    fault = probe_kernel(name, job.cfg, job.world.device)
    times = [0.0, 0.0]
    try:
        times = times if fault else kernel_times(job, name)
    except Exception as failure:
        fault = first_line(failure)
    if fault := max(job.world.gather_objects(fault)):
        job.log.warn(f"passing over the {name} kernel, which costs speed: {fault}.")
        return False
    plain, kernel = job.world.gather_numbers(*times).mean(0)
    job.log(f"kernel:{name} plain:{plain:.3f}ms kernel:{kernel:.3f}ms winner:{'kernel' if kernel < plain else 'plain'}")
    return kernel < plain


def allowed_kernels(cfg: Config) -> list[str]:
    return [name for name in KERNELS if cfg.fused_mlp is not False or name not in ("mlp", "residual")]


def named_kernels(cfg: Config) -> list[str]:
    """Those that KERNELS and FUSED_MLP force on."""
    sets = {"auto": [], "none": [], "all": allowed_kernels(cfg)}
    names = sets.get(cfg.kernels, cfg.kernels.replace(",", " ").split())
    need(set(names) <= set(KERNELS), f"KERNELS={cfg.kernels} must be auto, none, all, or some of {','.join(KERNELS)}.")
    return [
        name for name in KERNELS if (cfg.fused_mlp if name == "mlp" and cfg.fused_mlp is not None else name in names)
    ]


def choose_kernels(job: Job) -> list[str]:
    """The kernels that were asked for, and under KERNELS=auto those that win their trial in a compiled GPU run."""
    cfg = job.cfg
    world = job.world
    chosen = [name for name in named_kernels(cfg) if is_current(job, name)]
    for name in chosen:
        fault = max(world.gather_objects(probe_kernel(name, cfg, world.device)))
        need(not fault, f"the {name} kernel does not work here: {fault}. Unset KERNELS and FUSED_MLP.")
    if cfg.kernels == "auto" and cfg._compiles and world.device.type == "cuda":
        with job.log.timed("kernel_trials"):
            for name in allowed_kernels(cfg):
                is_open = name not in named_kernels(cfg) and is_current(job, name)
                chosen += [name] if is_open and wins_trial(with_kernels(job, chosen), name) else []
    job.log(f"kernels:{','.join(chosen) or 'none'}")
    return chosen


# ---- Data ------------------------------------------------------------------------------------------------------------
# Most false records were miscounted bytes, so the count comes from the tokenizer's own definition or from the data
# set's build, and never from a table taken on trust.

SHARD_MAGIC, SHARD_VERSION, SHARD_HEADER_BYTES = 20240520, 1, 1024
MANIFEST_VERSION = 1
CASE_MARKERS = "\ue001\ue002\ue003\ue004"  # CaseOps ids 4 to 7: title, all capitals, capital next, escape.
REFETCH = "Get the data with `golf data fetch` or `golf data build`."
SCYLLA, SP1024 = "fineweb10B_scylla", "fineweb10B_sp1024"
CASEOPS = "fineweb10B_sp8192_lossless_caps_caseops_v1_reserved"
HOSTED_BYTES = 151_080_891  # Of the challenge's validation text.
HOSTED_VALIDATION = {  # By its number of tokens: the tokenizer, and the start of that file's SHA-256 where it is known.
    62_021_846: ("fineweb_1024_bpe.model", "4f5e8adb109c66b4"),
    45_511_133: ("fineweb_4096_bpe.model", ""),
    40_541_315: ("fineweb_8192_bpe.model", "0518df93315eaff6"),
    47_853_344: ("fineweb_8192_bpe_lossless_caps_caseops_v1_reserved.model", "97754754561f20de"),
}
RECIPE_DATA = {
    "window": (SCYLLA, SP1024),
    "baseline": (SP1024,),
    "frontier": (CASEOPS,),
    "contender": (CASEOPS,),
    "cpu": ("python_docs",),
}


def shard_length(path: Path) -> int:
    """The number of tokens in a shard, once its header and its size agree."""
    need(path.is_file(), f"{path} is missing. {REFETCH}")
    with path.open("rb") as file:
        return check_shard(path, file.read(12), path.stat().st_size)


def check_shard(path: Path, header: bytes, size: int) -> int:
    magic, version, count = struct.unpack("<3i", header.ljust(12, b"\0"))
    expected = SHARD_HEADER_BYTES + 2 * count
    need(size, f"{path} is empty. {REFETCH}")
    need((magic, version) == (SHARD_MAGIC, SHARD_VERSION), f"{path} does not have a shard's header. {REFETCH}")
    need(size == expected, f"{path} is cut or damaged: {size} bytes, where its header says {expected}. {REFETCH}")
    need(count > 0, f"{path} holds no tokens. {REFETCH}")
    return count


def read_shard(path: Path, sha256: str | None = None) -> np.ndarray:
    raw = path.read_bytes()
    check_shard(path, raw[:12], len(raw))
    need(not sha256 or hashlib.sha256(raw).hexdigest() == sha256, f"{path} differs from its manifest. {REFETCH}")
    return np.frombuffer(raw, "<u2", offset=SHARD_HEADER_BYTES)


def sample_shard(path: Path, length: int, size: int = 2048) -> np.ndarray:
    """Ids from the start, the middle and the end: enough to catch a wrong tokenizer without reading a slow disk."""
    size = min(size, -(-length // 3))
    offsets = [SHARD_HEADER_BYTES + 2 * at for at in (0, (length - size) // 2, length - size)]
    return np.concatenate([np.fromfile(path, "<u2", size, offset=offset) for offset in offsets])


def sample_shards(lengths: Mapping[Path, int]) -> np.ndarray:
    """About a quarter of a million ids from all of them."""
    size = max(2048, 2**18 // (3 * max(1, len(lengths))))
    return np.concatenate([np.zeros(0, np.uint16), *(sample_shard(path, n, size) for path, n in lengths.items())])


@dataclass(frozen=True)
class Tokenizer:
    name: str
    sha256: str
    base_bytes: np.ndarray  # By id: the bytes of text that the token spells, a leading space aside.
    leading_space: np.ndarray  # By id: whether it has that space.
    is_boundary: np.ndarray  # By id: whether it cancels the next token's.
    bos_id: int = -1
    space_id: int = -1
    caseops: bool = False
    pieces: Sequence[bytes] = ()  # By id; empty for those that spell no text of their own, such as markers.
    dead_ids: frozenset[int] = frozenset()  # Those that its encoder never writes.

    @property
    def vocab_size(self) -> int:
        return len(self.base_bytes)

    def target_bytes(self, tokens: np.ndarray) -> np.ndarray:
        """The bytes of each token but the first, which is never predicted."""
        return self.base_bytes[tokens[1:]] + (self.leading_space[tokens[1:]] & ~self.is_boundary[tokens[:-1]])

    def with_marker(self) -> Tokenizer:
        """Add the zero-byte document marker that some TokenMonster data sets put just past the vocabulary."""
        names = "base_bytes", "leading_space", "is_boundary"
        tables: Json = {name: np.pad(getattr(self, name), (0, 1)) for name in names}
        return replace(self, **tables, bos_id=self.vocab_size, pieces=[*self.pieces, b""])


def read_tokenmonster(path: Path) -> tuple[int, list[bytes]]:
    """The capcode level of a .vocab file and its pieces by id."""
    with reading(path, "a TokenMonster .vocab (for SentencePiece, give the .model)"):
        raw = path.read_bytes()

        def u24(at: int) -> int:
            return raw[at] | raw[at + 1] << 8 | raw[at + 2] << 16

        if raw[0] > 2 or raw[1] > 1 or u24(14) > 2**16:
            raise ValueError("unknown capcode, charset or size")
        pieces = [b""] * u24(14)
        entries = u24(17)
        at = 24
        for _ in range(entries):  # A length, the piece, then 15 bytes with its id at the ninth.
            end = at + 1 + raw[at]
            pieces[u24(end + 8)] = raw[at + 1 : end]  # Where an id has two entries, the later one counts.
            at = end + 15
        at += 256  # A table of first bytes.
        retired = u24(at)
        at += 3
        for _ in range(retired):  # A length, the piece, then 7 bytes.
            at += raw[at] + 8
        if at != len(raw):
            raise ValueError("wrong length")
    return raw[0], pieces


def tokenmonster_row(piece: bytes, capcode: int) -> tuple[int, bool, bool]:
    """Markers are not text, and the delete marker also removes a space, which can be in the next token."""
    if not capcode:
        return len(piece), False, False
    delete, letters = (b"D", piece.translate(None, b"CW")) if capcode == 2 else (b"\x7f", piece)
    space = letters[:1] in (b"", b" ")
    boundary = letters.endswith(delete)
    return len(letters) - 2 * letters.count(delete) + boundary - space, space, boundary


def sentencepiece_row(model: Any, token: int, caseops: bool) -> tuple[int, bool, bool]:
    if model.is_control(token) or model.is_unknown(token) or model.is_unused(token) or (caseops and 4 <= token <= 7):
        return 0, False, model.is_control(token)
    if model.is_byte(token):
        return 1, False, False
    piece = model.id_to_piece(token).replace("\u2581", " ")
    return len(piece.encode()) - piece.startswith(" "), piece.startswith(" "), False


def sentencepiece_piece(model: Any, token: int) -> bytes:
    special = model.is_control(token) or model.is_unknown(token) or model.is_unused(token) or model.is_byte(token)
    return b"" if special else model.id_to_piece(token).encode()


def load_tokenizer(path: Path) -> Tokenizer:
    special: Json = {}
    supported = "Give a SentencePiece .model or a TokenMonster .vocab."
    need(path.suffix not in (".json", ".tiktoken"), f"{path}: that kind of tokenizer is not supported. {supported}")
    if path.suffix == ".vocab":
        capcode, pieces = read_tokenmonster(path)
        rows = [tokenmonster_row(piece, capcode) for piece in pieces]
        dead = [token for token, piece in enumerate(pieces) if not piece]
    else:
        with reading(path, "a SentencePiece .model (TOKENIZER_PATH)"):
            model = library("sentencepiece").SentencePieceProcessor(model_file=str(path))
            caseops = [model.piece_to_id(marker) for marker in CASE_MARKERS] == [4, 5, 6, 7]
            rows = [sentencepiece_row(model, token, caseops) for token in range(model.vocab_size())]
            pieces = [sentencepiece_piece(model, token) for token in range(model.vocab_size())]
            fallbacks = [model.piece_to_id(f"<0x{piece[0]:02X}>") for piece in pieces if len(piece) == 1]
            dead = [token for token in fallbacks if model.is_byte(token)]  # Bytes that have a piece of their own.
        special = {"bos_id": model.bos_id(), "space_id": model.piece_to_id("\u2581"), "caseops": caseops}
        need(
            not model.is_unknown(special["space_id"]),
            f"{path} has no piece for a lone space, so it would count one as three bytes. Use another tokenizer.",
        )
    table = np.array(rows, np.int16).T
    sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
    return Tokenizer(
        path.name, sha256, table[0], table[1] > 0, table[2] > 0, pieces=pieces, dead_ids=frozenset(dead), **special
    )


class Pairing(NamedTuple):
    """Whether a tokenizer wrote some shards. Under another one the ids still train, but their bytes are miscounted."""

    verdict: str  # "ok", "unclear" or "wrong".
    evidence: str


def count_joinable(pieces: Sequence[bytes], tokens: np.ndarray) -> tuple[int, int]:
    """The neighbours whose two pieces together spell one piece, and the different pairs of neighbours."""
    known = set(pieces)
    pairs, counts = np.unique(tokens[:-1].astype(np.int64) << 16 | tokens[1:], return_counts=True)
    spelt = ((pieces[pair >> 16], pieces[pair & 0xFFFF]) for pair in pairs.tolist())
    joinable = [bool(first and second) and first + second in known for first, second in spelt]
    return int(counts[joinable].sum()), len(pairs)


def judge_sample(tokenizer: Tokenizer, tokens: np.ndarray) -> Pairing:
    """An encoder seldom leaves two pieces apart that it could have joined. Another's ids do so as often as chance."""
    seen, different = count_joinable(tokenizer.pieces, tokens)
    chance, different_by_chance = count_joinable(tokenizer.pieces, np.random.default_rng(0).permutation(tokens))
    if different >= 0.97 * different_by_chance:  # Text repeats its pairs.
        return Pairing("unclear", f"a sample of {len(tokens)} tokens has no more order than random ids")
    if len(dead := tokenizer.dead_ids.intersection(tokens.tolist())) > 2:
        return Pairing("wrong", f"a sample holds {len(dead)} ids that it never writes, such as {min(dead)}")
    evidence = f"of {len(tokens)} sampled tokens, {seen} could be joined with the next, against {chance} once shuffled"
    usual = (0.3 if tokenizer.name.endswith(".vocab") else 0.03) * chance  # TokenMonster may prefer a split.
    if seen <= usual and chance >= max(10, len(tokens) / 500):
        return Pairing("ok", evidence)
    return Pairing("wrong" if seen > 2 * usual + 3 * math.sqrt(2 * usual + 1) else "unclear", evidence)


def judge_hosted(tokenizer: Tokenizer, val: np.ndarray) -> Pairing | None:
    """What is known of the challenge's validation set. A file with another hash may still hold the same pieces."""
    if len(val) not in HOSTED_VALIDATION:
        return None
    name, sha256 = HOSTED_VALIDATION[len(val)]
    counted = int(tokenizer.target_bytes(val).sum())
    is_another = tokenizer.sha256[:16] in {other for _, other in HOSTED_VALIDATION.values()} - {sha256}
    if is_another or abs(counted / HOSTED_BYTES - 1) > 0.005:
        return Pairing(
            "wrong", f"these are the hosted shards of {name}, with {HOSTED_BYTES} bytes; it counts {counted}"
        )
    return Pairing("ok", f"it is the hosted {name}") if tokenizer.sha256[:16] == sha256 else None


def judge_pairing(tokenizer: Tokenizer, val: np.ndarray, train_sample: np.ndarray) -> Pairing:
    """The validation shards decide, unless the training shards are plainly another tokenizer's."""
    pairing = judge_hosted(tokenizer, val) or judge_sample(tokenizer, val[: 2**18])
    training = judge_sample(tokenizer, train_sample[train_sample < tokenizer.vocab_size])
    if training.verdict == "wrong" and pairing.verdict != "wrong":
        return Pairing("wrong", f"in the training shards, {training.evidence}")
    return pairing


def fuse_case_tokens(tokens: np.ndarray, space_id: int, sizes: np.ndarray | None = None) -> tuple[np.ndarray, Any]:
    """Make one token of a space and the case marker after it. It takes ids 8 to 10, control bytes that text lacks."""
    spaces = np.flatnonzero(tokens[:-1] == space_id)
    spaces = spaces[(tokens[spaces + 1] >= 4) & (tokens[spaces + 1] <= 6)]
    at = spaces - np.arange(len(spaces))
    fused = np.delete(tokens, spaces)
    fused[at] += 4
    if sizes is None:
        return fused, None
    fused_sizes = np.delete(sizes, spaces)
    fused_sizes[at] += sizes[spaces]
    return fused, fused_sizes


def find_data(cfg: Config) -> Path:
    """DATA_PATH, or what the settings ask for in data/datasets: here, or above the script, as for a record's."""
    if cfg.data_path:
        return Path(cfg.data_path)
    recipe = "cpu" if cfg.size == "tiny" else cfg.recipe
    names = RECIPE_DATA[recipe]
    names_tokenmonster = cfg.tokenizer_path.endswith(".vocab") or cfg.tokenizer_meta_path
    hosted_size = cfg.vocab_size in (1024, 4096, 8192) and recipe != "cpu"
    is_caseops = cfg.vocab_size == 8192 and names == (CASEOPS,)
    if cfg.vocab_size == 998 or names_tokenmonster:
        names = (SCYLLA,)
    elif hosted_size and not is_caseops:
        names = (f"fineweb10B_sp{cfg.vocab_size}",)
    elif cfg.tokenizer_path:
        names = names[-1:]
    roots = (Path(), *Path(__file__).absolute().parents)
    folders = [root / "data/datasets" / name for name in names for root in roots]
    ready = (folder for folder in folders if any(folder.glob("*.bin")) and not (folder / "INCOMPLETE").exists())
    return next(ready, Path("data/datasets") / names[-1])


def find_tokenizer(cfg: Config, folder: Path, manifest: Json) -> Path:
    if cfg.tokenizer_path:
        return Path(cfg.tokenizer_path)
    hosted = folder.name.removeprefix("fineweb10B_sp").partition("_")
    name = manifest["tokenizer"]["file"] if manifest else f"fineweb_{hosted[0]}_bpe{hosted[1]}{hosted[2]}.model"
    places = [folder / name, folder.absolute().parent.parent / "tokenizers" / name]
    places += [] if manifest else [*folder.glob("*.model"), *folder.glob("*.vocab")]
    found = [place for place in places if place.is_file()]
    need(found, f"found no tokenizer for {folder}. Set TOKENIZER_PATH.")
    return found[0]


def read_manifest(folder: Path, lengths: dict[Path, int]) -> Json:
    """The data set's manifest, checked against its shards; empty for the challenge's plain shards."""
    path = folder / "manifest.json"
    if not path.exists():
        return {}
    with reading(path, "a data set's manifest"):
        manifest = json.loads(path.read_bytes())
        if manifest.get("format") != "golf-dataset":
            return {}
        check_version(path, manifest["version"], MANIFEST_VERSION)
        listed = {folder / name: shard["tokens"] for name, shard in manifest["shards"].items()}
        if differing := [shard for shard in listed | lengths if listed.get(shard) != lengths.get(shard)]:
            raise UserError(f"{min(differing)} is missing, or is not what {path} lists. {REFETCH}")
        train, val = (manifest["splits"][split].get("documents") or (0, 0) for split in ("train", "val"))
        need(max(train[0], val[0]) >= min(train[1], val[1]), f"{path}: validation documents are in the training set.")
        need(manifest["tokenizer"]["file"] and manifest["tokenizer"]["sha256"], f"{path} names no tokenizer.")
    return manifest


def missing_shards(paths: Sequence[Path]) -> list[str]:
    """The names that the shards' numbers skip."""
    numbers = {int(number) for path in paths for number in re.findall(r"_(\d{1,6})\.bin$", path.name)}
    kind = paths[0].name.rpartition("_")[0] if paths else ""
    return [f"{kind}_{number:06d}.bin" for number in range(max(numbers, default=0)) if number not in numbers]


class Dataset:
    """A folder of shards with its tokenizer. Opening it makes every check that is quick."""

    def __init__(self, cfg: Config, log: Log) -> None:
        self.folder = folder = find_data(cfg)
        need(folder.is_dir(), f"there is no data at {folder}. {REFETCH} Or set DATA_PATH.")
        need(not (folder / "INCOMPLETE").exists(), f"{folder} is unfinished. Run the command that makes it again.")
        self.train, sidecars = (sorted(folder.glob(f"fineweb_{kind}_*.bin")) for kind in ("train", "val_bytes"))
        val = sorted(set(folder.glob("fineweb_val_*.bin")) - set(sidecars))
        need(val, f"{folder} has no fineweb_val_*.bin. {REFETCH}")
        self.lengths = {path: shard_length(path) for path in (*self.train, *val, *sidecars)}
        self.manifest = read_manifest(folder, self.lengths)
        self.tokenizer_path = find_tokenizer(cfg, folder, self.manifest)
        self.tokenizer = self._open_tokenizer(cfg, first_token=sample_shard(val[0], 1)[0])
        self.fuses = cfg.fuse_case_tokens and self.tokenizer.caseops
        for path in self.train:
            self._check_ids(path, sample_shard(path, self.lengths[path]))
        if missing := missing_shards(val):
            log.caution(f"{folder} lacks {missing[0]}, so the score covers only part of the validation set. {REFETCH}")
        self.val_paths = val
        self.val = self.stored_validation()
        need(  # Ids from a smaller vocabulary are all in range, and would be credited with other pieces' bytes.
            len(self.val) < 100_000 or self.val.max() >= self.tokenizer.vocab_size // 2,
            f"{folder} never uses the upper half of {self.tokenizer_path}. Set TOKENIZER_PATH to the data's own.",
        )
        self._check_pairing(cfg, log)
        fused = self._fuse(self.val)
        self.checksum = zlib.crc32(fused.data)  # Of the whole text, however much is scored.
        self.is_cut = 0 < cfg.val_max_tokens < len(self.val) - 1
        whole = len(self.val)
        if self.is_cut:
            self.val = self.val[: cfg.val_max_tokens + 1]
        self.val_bytes = self._count_bytes(sidecars, whole, log)
        if cfg.tokenizer_meta_path:
            log.warn("TOKENIZER_META_PATH is not used: bytes come from the tokenizer. `golf data audit` checks it.")
        unfused = self.val
        self.val = self._fuse(unfused) if self.is_cut else fused
        self.fused_share = len(self.val) / len(unfused)  # Tokens that the model reads for each one in a shard.
        if len(self.val) < len(unfused) and ((unfused >= 8) & (unfused <= 10)).any():
            log.warn("the validation text has the bytes whose ids fused tokens take. Set FUSE_CASE_TOKENS=0.")

    def _open_tokenizer(self, cfg: Config, first_token: int) -> Tokenizer:
        path = self.tokenizer_path
        tokenizer = load_tokenizer(path)
        if path.suffix == ".vocab" and first_token == tokenizer.vocab_size:
            tokenizer = tokenizer.with_marker()
        size = tokenizer.vocab_size
        built_with = self.manifest.get("tokenizer", {}).get("sha256", tokenizer.sha256)
        need(cfg.vocab_size in (0, size), f"VOCAB_SIZE={cfg.vocab_size}, but {path} has {size} ids.")
        need(built_with == tokenizer.sha256, f"{self.folder} was not built with {path}. Unset TOKENIZER_PATH.")
        by_document = cfg.doc_mask or (cfg.ttt_enabled and cfg.ttt_mode == "lora")
        need(tokenizer.bos_id >= 0 or not by_document, f"{path} marks no documents. Set DOC_MASK=0 and TTT_MODE=sgd.")
        return tokenizer

    def _check_pairing(self, cfg: Config, log: Log) -> None:
        if self.manifest:  # It has the hashes of the shards and of the tokenizer that wrote them.
            return
        sample = sample_shards({path: self.lengths[path] for path in self.train})
        verdict, evidence = judge_pairing(self.tokenizer, self.val, sample)
        need(
            verdict != "wrong" or cfg.trust_tokenizer,
            f"{self.tokenizer_path} did not write the shards in {self.folder}, so a score would be false: {evidence}. "
            "Set TOKENIZER_PATH to the data's own, or TRUST_TOKENIZER=1 if you split words at random on purpose.",
        )
        if verdict != "ok":
            log.caution(f"nothing shows that {self.tokenizer.name} wrote these shards: {evidence}.")

    def _count_bytes(self, sidecars: list[Path], whole: int, log: Log) -> int:
        total = spelt = int(self.tokenizer.target_bytes(self.val).sum())
        source = self.manifest.get("splits", {}).get("val", {}).get("source_bytes")
        need(sidecars or not self.tokenizer.caseops, f"{self.folder} is not CaseOps data: it has no byte sidecar.")
        if sidecars:
            sizes = np.concatenate([self._read(path) for path in sidecars])
            need(len(sizes) == whole, f"{sidecars[0]} does not match the validation shards. {REFETCH}")
            total = int(sizes[1 : len(self.val)].sum())
            if not source and total > 1.01 * spelt:
                log.caution(f"the sidecar counts {total} bytes, but the tokens spell {spelt}. Run `golf data audit`.")
        need(total > 0, f"the validation shards of {self.folder} hold no text to score.")
        if source and not self.is_cut:
            log(f"val_bytes:{total} source_bytes:{source}")
            need(total <= 1.001 * source, f"{self.folder} counts {total} validation bytes in {source} bytes of text.")
        return total

    def _read(self, path: Path) -> np.ndarray:
        return read_shard(path, self.manifest.get("shards", {}).get(path.name, {}).get("sha256"))

    def _check_ids(self, path: Path, tokens: np.ndarray) -> np.ndarray:
        top = tokens.max()
        size = self.tokenizer.vocab_size
        need(
            top < size,
            f"{path} holds token id {top}, but {self.tokenizer_path} has {size} ids. Do they belong together?",
        )
        return tokens

    def stored_validation(self) -> np.ndarray:
        shards = {path: self._check_ids(path, self._read(path)) for path in self.val_paths}
        for first, second in itertools.combinations(shards, 2):
            is_copy = np.array_equal(shards[first], shards[second])
            need(not is_copy, f"{second} is a copy of {first.name}, and text seen twice scores too well. Remove one.")
        return np.concatenate(list(shards.values()))

    def _fuse(self, tokens: np.ndarray) -> np.ndarray:
        return fuse_case_tokens(tokens, self.tokenizer.space_id)[0] if self.fuses else tokens

    def training_tokens(self, path: Path) -> np.ndarray:
        return self._fuse(self._check_ids(path, self._read(path)))

    def describe(self) -> Json:
        shards = [(path.name, length) for path, length in self.lengths.items()]
        return {
            "name": self.folder.absolute().name,
            "tokenizer": self.tokenizer.name,
            "tokenizer_sha256": self.tokenizer.sha256,
            "train_shards": len(self.train),
            "val_tokens": len(self.val) - 1,
            "val_bytes": self.val_bytes,
            "fingerprint": digest([self.tokenizer.sha256, shards, self.checksum])[:16],
        }


class Overlaps:
    """Finds validation text that comes twice, or lies in the training shards, of which it reads a sample.

    Web pages share boilerplate and even whole documents. So it reports only a copied run of documents, or a large
    share of all different passages. `golf data audit` reads everything, and finds single documents too.
    """

    PASSAGE = 32  # Tokens that are hashed.
    SAMPLES = 8192  # From all training shards.
    REACH = 65536  # Tokens to which a match is followed each way. No run so long is one document that came twice.

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.val = data.stored_validation()
        self.spacing = max(8, len(self.val) >> 20)
        places, hashes = self.passages(self.val)
        self.hashes, firsts, self.kinds = np.unique(hashes, return_index=True, return_inverse=True)
        self.firsts = places[firsts]
        self.places = places

    def passages(self, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The starts and hashes of a few. Their own tokens choose them, so a copy has the same ones."""
        starts = tokens[: -self.PASSAGE] * np.uint16(40503) + tokens[1 : 1 - self.PASSAGE] * np.uint16(25033)
        places = np.flatnonzero(starts < 2**16 // self.spacing)
        hashes = np.zeros(len(places), np.uint64)
        for offset in range(self.PASSAGE):
            hashes = (hashes + tokens[places + offset]) * np.uint64(0x2545F4914F6CDD1D)
        return places, hashes

    def longest_run(self, source: np.ndarray, in_val: np.ndarray, in_source: np.ndarray) -> int:
        """The tokens in a copied run of documents around some of these matches; 0 if there is none."""
        _, firsts, counts = np.unique(in_source - in_val, return_index=True, return_counts=True)
        bos_id = self.data.tokenizer.bos_id
        enough = min(len(self.val) // 4, self.REACH if bos_id < 0 else math.inf)
        for match in firsts[np.argsort(-counts)[:16]]:  # A run's matches all lie at one distance.
            ours, theirs = in_val[match], in_source[match]
            back = min(ours, theirs, self.REACH)
            ahead = min(len(self.val) - ours, len(source) - theirs, self.REACH)
            text = self.val[ours - back : ours + ahead]
            breaks = np.flatnonzero(text != source[theirs - back : theirs + ahead])
            run = text[breaks[breaks < back].max(initial=-1) + 1 : breaks[breaks >= back].min(initial=len(text))]
            if len(run) >= 256 and (len(run) >= enough or np.count_nonzero(run == bos_id) >= 3):
                return len(run)
        return 0

    def in_shard(self, path: Path) -> tuple[int, np.ndarray]:
        """A copied run's length, and which passages were seen."""
        length = self.data.lengths[path]
        size = 128 * self.spacing
        stride = max(size, sum(self.data.lengths[shard] for shard in self.data.train) // self.SAMPLES)
        with path.open("rb") as file:
            reads = [os.pread(file.fileno(), 2 * size, SHARD_HEADER_BYTES + 2 * at) for at in range(0, length, stride)]
        places, hashes = self.passages(np.frombuffer(b"".join(reads), "<u2"))
        kinds = self.hashes.searchsorted(hashes).clip(max=len(self.hashes) - 1)
        seen = self.hashes[kinds] == hashes
        in_shard = places[seen] // size * stride + places[seen] % size
        shard = np.memmap(path, "<u2", "r", SHARD_HEADER_BYTES)
        return self.longest_run(shard, self.firsts[kinds[seen]], in_shard), kinds[seen]

    def findings(self) -> Iterator[str]:
        if len(self.hashes) < 32:  # Too few for a share to mean anything.
            return
        again = self.places != self.firsts[self.kinds]
        if run := self.longest_run(self.val, self.firsts[self.kinds[again]], self.places[again]):
            yield f"the validation text repeats a run of at least {run} tokens"
        elif (share := len(np.unique(self.kinds[again])) / len(self.hashes)) > 0.25:
            yield f"the validation text repeats {share:.0%} of its passages"
        with ThreadPoolExecutor(16) as pool:  # A network disk is slow to answer, but answers many at once.
            found = dict(zip(self.data.train, pool.map(self.in_shard, self.data.train)))
        seen = np.unique(np.concatenate([np.zeros(0, int), *(kinds for _, kinds in found.values())]))
        if copies := [(path.name, run) for path, (run, _) in found.items() if run]:
            yield "{} holds a run of at least {} tokens of the validation text".format(*copies[0])
        elif (share := len(seen) / len(self.hashes)) > 0.25:
            yield f"the training shards hold {share:.0%} of the validation text's passages"


Cursor = tuple[int, int]  # Groups of shards finished, and blocks taken from the current one.
RETRY_SECONDS = (0, 0.25, 0.5, 1, 2, 4)  # Between tries at a shard that cannot be read.


def block_length(cfg: Config) -> int:
    """A block cuts evenly into sequences of either length, so both draw on one stream."""
    return cfg.train_seq_len if cfg.start_from else math.lcm(*cfg._share_lengths)


class Loader:
    """An endless shuffled stream of blocks, the same on every rank, in which none repeats before all were used.

    Shards often sit on a network disk, so it reads a few whole ones at a time, a group ahead, and shuffles within them.
    """

    def __init__(self, cfg: Config, data: Dataset) -> None:
        self.cfg = cfg
        self.data = data
        self.block = block_length(cfg)
        self.seed = cfg.seed if cfg.data_seed < 0 else cfg.data_seed
        self.groups_per_epoch = -(-len(data.train) // cfg.shuffle_shards)
        self.too_short = f"{data.folder} has no fineweb_train_*.bin of more than {self.block} tokens. {REFETCH}"
        need(any(data.lengths[path] > self.block for path in data.train), self.too_short)
        self.reader = ThreadPoolExecutor(1)
        self.groups: dict[int, Future[tuple[list[np.ndarray], np.ndarray]]] = {}

    def _read_group(self, group: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The group's shards, and its blocks in their order as (shard, start)."""
        epoch, index = divmod(group, self.groups_per_epoch)
        order = np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.data.train))
        shards = [self.data.training_tokens(self.data.train[i]) for i in order[index :: self.groups_per_epoch]]
        starts = [np.arange(0, len(shard) - self.block, self.block) for shard in shards]
        blocks = np.concatenate([np.stack([np.full_like(start, i), start], 1) for i, start in enumerate(starts)])
        return shards, blocks[np.random.default_rng([self.seed, 1, group]).permutation(len(blocks))]

    def _await_group(self, group: int) -> tuple[list[np.ndarray], np.ndarray]:
        """A network disk can be gone for a moment."""
        for pause in RETRY_SECONDS:
            with suppress(OSError):
                return self.groups[group].result()
            time.sleep(pause)
            self.groups[group] = self.reader.submit(self._read_group, group)
        try:
            return self.groups[group].result()
        except OSError as error:
            raise UserError(f"cannot read the training data, after several tries ({error}). Bring it back.") from None

    def blocks_after(self, cursor: Cursor) -> Iterator[np.ndarray]:
        while True:
            block, cursor = self.take(cursor, 1)
            yield block

    def take(self, cursor: Cursor, count: int) -> tuple[np.ndarray, Cursor]:
        """The next blocks, [count, block + 1], and the cursor after them."""
        group, offset = cursor
        empty = 0  # Groups in a row that held no block.
        taken: list[np.ndarray] = []
        while True:
            wanted = (group, group + 1)
            self.groups = {g: self.groups.get(g) or self.reader.submit(self._read_group, g) for g in wanted}
            shards, blocks = self._await_group(group)
            chosen = blocks[offset : offset + count - len(taken)]
            taken += [shards[i][start : start + self.block + 1] for i, start in chosen]
            if len(taken) == count:
                return np.stack(taken), (group, offset + len(chosen))
            group += 1
            offset = 0
            empty = 0 if len(blocks) else empty + 1
            need(empty < 2 * self.groups_per_epoch, self.too_short)


class Prefetch:
    """The text of the next steps. When more cannot be read, it lasts until all ranks have agreed to save and stop."""

    def __init__(self, loader: Loader, cursor: Cursor, lead: int, interrupts: Interrupts) -> None:
        self.loader = loader
        self.cursor = cursor
        self.interrupts = interrupts
        self.unit = loader.cfg.virtual_gpus * loader.block  # The tokens of the smallest step.
        self.wanted = (1 + 2 * lead) * loader.cfg.train_batch_tokens // self.unit
        self.units = deque(self._read() for _ in range(self.wanted))

    def _read(self) -> tuple[np.ndarray, Cursor]:
        blocks, self.cursor = self.loader.take(self.cursor, self.loader.cfg.virtual_gpus)
        return blocks, self.cursor

    def pop(self, tokens: int) -> tuple[np.ndarray, Cursor]:
        blocks, cursors = zip(*(self.units.popleft() for _ in range(tokens // self.unit)))
        return np.concatenate(blocks), cursors[-1]

    def refill(self) -> None:
        try:
            while len(self.units) < self.wanted and not self.interrupts.fault:
                self.units.append(self._read())
        except UserError as error:
            self.interrupts.fault = str(error)


class Batch(NamedTuple):
    inputs: Tensor  # [B, T]
    targets: Tensor  # [B, T]; -1 where nothing is scored.
    bounds: Tensor | None  # Where rows hold several documents or sequences; see `segment_bounds`.


def segment_bounds(starts: Tensor) -> Tensor:
    """FlashAttention's cu_seqlens: where each row begins and `starts` [B, T] is true, then the flattened batch's end.

    The end is repeated up to a multiple of 64 entries, so that even a kernel that cannot be traced with a symbolic
    length leads to few graphs.
    """
    starts = starts.clone()
    starts[:, 0] = True
    bounds = starts.flatten().nonzero()[:, 0]
    return F.pad(bounds, (0, 64 - len(bounds) % 64), value=starts.numel()).int()


def document_bounds(tokens: Tensor, bos_id: int) -> Tensor:
    return segment_bounds(tokens == bos_id)


def make_batch(
    inputs: np.ndarray, targets: np.ndarray, bos_id: int | None, device: torch.device, cuts: np.ndarray | None = None
) -> Batch:
    """Rows are cut at `bos_id`, and where `cuts` [B, T] is true. On the host, that costs no device sync."""
    if bos_id is not None:
        cuts = inputs == bos_id if cuts is None else cuts | (inputs == bos_id)
    bounds = None
    if cuts is not None:
        bounds = send(segment_bounds(torch.from_numpy(cuts)), device)
        torch._dynamo.maybe_mark_dynamic(bounds, 0)
    tokens, wanted = (send(torch.from_numpy(ids.astype(np.int64)), device) for ids in (inputs, targets))
    return Batch(tokens, wanted, bounds)


def cut_sequences(blocks: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    return blocks[:, :-1].reshape(-1, length), blocks[:, 1:].reshape(-1, length)


def sequence_flops(cfg: Config, length: int, looped: bool = True) -> float:
    """Matrix FLOPs of a forward and backward pass over one sequence, without document masks."""
    route = layer_route(cfg, looped)
    width = cfg.model_dim
    weights = 2 * width * (width + cfg.num_kv_heads * cfg._head_dim + cfg._mlp_dim)
    reaches = [min(layer_window(cfg, layer) or length, length) for layer in route]
    keys = sum(reach * (1 - reach / (2 * length)) for reach in reaches)
    return 6 * length * (len(route) * weights + cfg.vocab_size * width + 2 * width * keys)


def deal_sequences(cfg: Config, ranks: int) -> list[list[tuple[int, int]]]:
    """For each rank, its sequences of a step as (length, offset in the step's tokens)."""
    share = cfg.train_batch_tokens // cfg.virtual_gpus
    sequences = [(n, at) for i, n in enumerate(cfg._share_lengths) for at in range(i * share, (i + 1) * share, n)]
    hands: list[list[tuple[int, int]]] = [[] for _ in range(ranks)]
    costs = {n: sequence_flops(cfg, n) for n in cfg._share_lengths}
    loads = np.zeros(ranks)
    for length, at in sorted(sequences, key=lambda sequence: -sequence[0]):
        place = at - at % share if ranks <= cfg.virtual_gpus else at
        rank = int(loads.argmin()) if cfg.mix_layout == "balanced" else place * ranks // cfg.train_batch_tokens
        hands[rank].append((length, at))
        loads[rank] += costs[length]
    return hands


def packs_sequences(cfg: Config) -> bool:
    """Whether short sequences share a long row, so that one pass takes both. `chunked` would pay for the whole row."""
    short = min(cfg._share_lengths)
    long = max(cfg._share_lengths)
    return cfg.mix_layout == "balanced" and cfg.attention != "chunked" and short < long and long % short == 0


def plan_microbatches(cfg: Config, rank: int, ranks: int) -> list[np.ndarray]:
    """A rank's forward passes, each as the positions [B, T] of its tokens in the step."""
    rows = [np.arange(at, at + length) for length, at in deal_sequences(cfg, ranks)[rank]]
    if packs_sequences(cfg):
        rows = pack_rows(rows, max(cfg._share_lengths))
    plan = []
    for length in sorted({len(row) for row in rows}):
        alike = np.stack([row for row in rows if len(row) == length])
        passes = math.ceil(len(alike) / max(1, cfg.micro_batch_tokens // length))
        plan += np.array_split(alike, passes)
    return plan


def attention_costs(starts: np.ndarray, longest: int) -> np.ndarray:
    """For each row of `starts` [rows, T], the tiles of 128 queries by 128 keys that attention visits."""
    rows, length = starts.shape
    edges = np.union1d(np.flatnonzero(starts), np.arange(rows + 1) * length)
    whole, rest = np.divmod(np.diff(edges), longest)

    def tiles(tokens: Any) -> Any:
        side = -(-tokens // 128)
        return side * (side + 3) // 2  # A triangle, and one for each tile of queries to start and end.

    return np.bincount(edges[:-1] // length, whole * tiles(longest) + tiles(rest))


def deal_by_cost(costs: np.ndarray, counts: Sequence[int]) -> list[list[int]]:
    """So many rows for each rank. The dearest that is left goes to the lightest that has room."""
    hands: list[list[int]] = [[] for _ in counts]
    loads = {rank: 0.0 for rank, count in enumerate(counts) if count}
    for row in np.argsort(-costs, kind="stable").tolist():
        rank = min(loads, key=loads.__getitem__)
        hands[rank].append(row)
        loads[rank] += costs[row]
        if len(hands[rank]) == counts[rank]:
            del loads[rank]
    return hands


def even_out_attention(job: Job, blocks: np.ndarray, plan: list[np.ndarray], bos_id: int | None) -> list[np.ndarray]:
    """Microbatches of the same shapes, with other rows. A rank that drew long documents would keep the rest waiting."""
    cfg = job.cfg
    length, *others = set(cfg._share_lengths)
    if bos_id is None or others or cfg.mix_layout != "balanced" or job.world.size == 1:
        return plan
    costs = attention_costs(blocks[:, :-1].reshape(-1, length) == bos_id, cfg.train_seq_len)
    counts = [len(range(rank, len(costs), job.world.size)) for rank in range(job.world.size)]
    rows = iter(deal_by_cost(costs, counts)[job.world.rank])
    return [np.array([next(rows) for _ in positions])[:, None] * length + np.arange(length) for positions in plan]


def pack_rows(rows: list[np.ndarray], length: int) -> list[np.ndarray]:
    """Join shorter rows up to this length. The last may stay short."""
    packed = [row for row in rows if len(row) == length]
    if short := [row for row in rows if len(row) < length]:
        joined = np.concatenate(short)
        packed += np.split(joined, range(length, len(joined), length))
    return packed


def sequence_lengths(cfg: Config, positions: np.ndarray) -> np.ndarray:
    """The length of the sequence that each of these positions of a step lies in."""
    return np.array(cfg._share_lengths)[positions // (cfg.train_batch_tokens // cfg.virtual_gpus)]


def cut_batch(job: Job, blocks: np.ndarray, positions: np.ndarray, bos_id: int | None) -> Batch:
    """The microbatch at these positions [B, T] of a step's blocks."""
    block, at = np.divmod(positions, blocks.shape[1] - 1)
    inputs = blocks[block, at]
    cuts = positions % sequence_lengths(job.cfg, positions) == 0 if packs_sequences(job.cfg) else None
    if job.cfg.train_row_len:
        cuts = places_in_documents(inputs == bos_id) % job.cfg.train_seq_len == 0
    return make_batch(inputs, blocks[block, at + 1], bos_id, job.world.device, cuts)


def places_in_documents(starts: np.ndarray) -> np.ndarray:
    """How far each position is from the last of `starts` [B, T], or from its row's beginning."""
    columns = np.arange(starts.shape[1])
    return columns - np.maximum.accumulate(starts * columns, axis=1)


LARGEST_MICROBATCH = 98304  # One of 8 GPUs' tokens in the recipes' step.


def fitting_microbatch(cfg: Config, device: torch.device) -> int:
    """Tokens whose activations fill 70% of a GPU, by an estimate that the rehearsal then puts to the test."""
    if device.type != "cuda":
        return 4096  # Larger ones fall out of a CPU's cache.
    block = 16 * cfg.model_dim + 2 * cfg._mlp_dim
    block *= 1 if cfg.compile else 3
    blocks = [block + chunked_values(cfg, layer) for layer in layer_route(cfg, True)]
    values = 2 * len(blocks) * cfg.model_dim + 2 * max(blocks) if cfg.recompute else sum(blocks)
    logits = (3 if cfg.compile else 10) * cfg.vocab_size
    token_bytes = (values + logits) * getattr(torch, cfg.compute_dtype).itemsize
    return min(LARGEST_MICROBATCH, int(0.7 * torch.cuda.get_device_properties(device).total_memory / token_bytes))


def chunked_values(cfg: Config, layer: int) -> int:
    """What `attend_chunked` keeps for each token: a row of its mask, and a share of its chunk's keys and values."""
    if cfg.attention != "chunked" or not (layer_window(cfg, layer) or cfg.doc_mask):
        return 0
    longest = cfg.train_seq_len if cfg.train_row_len else max(cfg._share_lengths) // 2
    reach = (layer_window(cfg, layer) or longest) + 256
    return reach + 2 * cfg.model_dim * reach // 256


def segment_starts(tokens: Tensor, bounds: Tensor | None) -> Tensor:
    """Where nothing came before, [B, T]: the inverse of `segment_bounds`."""
    if bounds is None:
        return (torch.arange(tokens.size(1), device=tokens.device) == 0).expand_as(tokens)
    starts = tokens.new_zeros(tokens.numel() + 1, dtype=torch.bool).index_fill(0, bounds.long(), True)
    return starts[:-1].view_as(tokens)


@functools.lru_cache(16)
def step_layout(job: Job, seq_len: int, batch_tokens: int) -> tuple[Job, list[np.ndarray]]:
    """The job of a step whose plan has this length and size, and this rank's microbatches in it."""
    check_length(job.cfg, seq_len)
    unit = job.cfg.virtual_gpus * block_length(job.cfg)
    need(
        batch_tokens in range(unit, job.cfg.train_batch_tokens + 1, unit),
        f"the schedule's batch of {batch_tokens} tokens must be a multiple of {unit}, up to TRAIN_BATCH_TOKENS.",
    )
    cfg = replace(job.cfg, train_seq_len=seq_len, train_batch_tokens=batch_tokens, train_seq_schedule=())
    return replace(job, cfg=cfg), plan_microbatches(cfg, job.world.rank, job.world.size)


def rank_batches(job: Job, blocks: np.ndarray, plan: Plan, bos_id: int | None) -> list[Batch]:
    job, microbatches = step_layout(job, plan.seq_len, plan.batch_tokens)
    microbatches = even_out_attention(job, blocks, microbatches, bos_id)
    return [cut_batch(job, blocks, positions, bos_id) for positions in microbatches]


def random_tokens(cfg: Config, bos_id: int, count: int, documents: int) -> np.ndarray:
    """For warm-up and rehearsal, which must not learn from real text."""
    rng = np.random.default_rng(documents)
    tokens = rng.integers(cfg.vocab_size, size=count)
    if bos_id >= 0:
        tokens[tokens == bos_id] = (bos_id + 1) % cfg.vocab_size
        tokens[rng.integers(count, size=documents)] = bos_id
    return tokens


# ---- Runtime ---------------------------------------------------------------------------------------------------------
# One process and many run the same code: with one, each collective is a copy or nothing.


class UserError(Exception):
    """A fault that the user can mend. The message names the cause and the fix."""


def need(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def launch_place(env: Mapping[str, str]) -> tuple[int, int, int]:
    """The rank, local rank and number of processes that torchrun gave. A lone process is rank 0, whatever RANK says."""
    words = [env.get(name, "").strip() or "0" for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")]
    advice = "Start several processes with torchrun, which sets these, or unset WORLD_SIZE."
    need(all(map(str.isdecimal, words)), f"RANK, LOCAL_RANK and WORLD_SIZE must be whole numbers. {advice}")
    rank, local, size = map(int, words)
    if size <= 1:
        return 0, local, 1
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not env.get(name)]
    need(not missing, f"WORLD_SIZE={size} is set without {', '.join(missing)}. {advice}")
    need(rank < size, f"RANK={rank} must be under WORLD_SIZE={size}. {advice}")
    return rank, local, size


Wait = Callable[[], object]  # Call it before reading the result of a collective.


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, env: Mapping[str, str], timeout: float, use_mps: bool = False) -> World:
        _, local, size = launch_place(env)
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        need(not gpus or local < gpus, f"this machine has {gpus} GPUs; launch with --nproc_per_node={gpus}.")
        device = torch.device("cuda", local) if gpus else torch.device("cpu")
        if gpus:
            torch.cuda.set_device(device)
            torch.set_float32_matmul_precision("high")
        if size == 1:
            return cls(torch.device("mps") if use_mps and torch.backends.mps.is_available() else device)
        # The compiler imports this, and its default arguments would then hold the group for ever. The group's threads
        # would outlive `leave`, and now and then abort the process as it exits.
        importlib.import_module("torch.distributed.nn")
        wait = timedelta(seconds=timeout)
        dist.init_process_group("nccl" if gpus else "gloo", timeout=wait, device_id=device if gpus else None)
        return cls(device, dist.get_rank(), size)

    def leave(self) -> None:
        if self.size > 1:
            dist.destroy_process_group()

    @property
    def lead(self) -> int:
        """The steps that the host may be ahead of the device."""
        return int(self.device.type == "cuda")

    @property
    def exact_device(self) -> torch.device:
        """One that has float64, as Apple's GPU has not."""
        return torch.device("cpu") if self.device.type == "mps" else self.device

    def seed(self, number: int) -> None:
        """Far quicker than torch.manual_seed, which seeds every kind of device."""
        torch.default_generator.manual_seed(number)
        if self.device.type in ("cuda", "mps"):
            getattr(torch, self.device.type).manual_seed(number)

    def upload(self, values: Any) -> Tensor:
        return send(torch.from_numpy(np.asarray(values)), self.device)

    def sum(self, tensor: Tensor) -> None:
        wait = self.start_sum(tensor)
        wait()

    def gather(self, whole: Tensor, part: Tensor) -> None:
        wait = self.start_gather(whole, part)
        wait()

    def joined(self, part: Tensor, alone: bool = False) -> Tensor:
        """Every rank's part, one after another. If this one is `alone`, zeros stand in for the others'."""
        whole = part.new_zeros(self.size * len(part), *part.shape[1:])
        if alone:
            whole.chunk(self.size)[self.rank].copy_(part)
        else:
            self.gather(whole, part.contiguous())
        return whole

    def start_sum(self, tensor: Tensor) -> Wait:
        return self._start("all_reduce", tensor)

    def start_scatter_sum(self, part: Tensor, whole: Tensor) -> Wait:
        """Sum `whole` over the ranks and leave this rank's slice of it in `part`."""
        if self.size == 1:
            part.copy_(whole)
        newer = hasattr(dist, "reduce_scatter_single")
        return self._start("reduce_scatter_single" if newer else "reduce_scatter_tensor", part, whole)

    def start_gather(self, whole: Tensor, part: Tensor) -> Wait:
        if self.size == 1:
            whole.copy_(part)
        newer = hasattr(dist, "all_gather_single")
        return self._start("all_gather_single" if newer else "all_gather_into_tensor", whole, part)

    def _start(self, name: str, *tensors: Tensor) -> Wait:
        return getattr(dist, name)(*tensors, async_op=True).wait if self.size > 1 else lambda: None

    def gather_numbers(self, *numbers: float) -> np.ndarray:
        """Every rank's numbers, [ranks, numbers]. It is also a barrier."""
        return self.gather_later(*numbers)()

    def largest(self, number: float) -> float:
        """The largest of the ranks' values, such as the slowest one's time."""
        return float(self.gather_numbers(number).max())

    def gather_later(self, *numbers: float) -> Callable[[], np.ndarray]:
        """Queue `gather_numbers` behind the device's work. The host waits only when it calls the result."""
        if self.size == 1:
            return lambda: np.array([numbers], float)
        part = send(torch.tensor(numbers, dtype=torch.float64), self.device)
        whole = part.new_empty(self.size * len(numbers))
        self.gather(whole, part)
        read = self.read_later(whole)
        return lambda: np.array(read()).reshape(self.size, -1)

    def read_later(self, tensor: Tensor) -> Callable[[], list[float]]:
        """Queue a copy to the host. Calling the result waits for that copy, and not for work queued after it."""
        if self.device.type != "cuda":
            return tensor.tolist
        host = tensor.to("cpu", non_blocking=True)
        copied = self.stamp()

        def read() -> list[float]:
            copied.synchronize()
            return host.tolist()

        return read

    def gather_objects(self, value: Any) -> list[Any]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def on_leader(self, work: Callable[[], Any]) -> Any:
        """Do `work` on rank 0, the only one with the run's files. Every rank gets its value or its UserError."""
        box = [None]
        try:
            box = [work() if self.rank == 0 else None]
        except UserError as error:
            box = [error]  # type: ignore[list-item]
        if self.size > 1:
            dist.broadcast_object_list(box)
        if isinstance(box[0], UserError):
            raise box[0]
        return box[0]

    def now(self) -> float:
        """The time, once the device has done all that was queued."""
        if self.device.type in ("cuda", "mps"):
            getattr(torch, self.device.type).synchronize()
        return time.perf_counter()

    def stamp(self) -> Any:
        """Mark a moment in the device's queue without waiting for it; see `seconds_between`."""
        if self.device.type != "cuda":
            return self.now()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain copy to a GPU would first wait for all its work."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def seconds_between(first: Any, second: Any) -> float:
    return second - first if isinstance(first, float) else first.elapsed_time(second) / 1000


def log_paths(folder: Path) -> dict[str, Path]:
    """The log is in the folder, so that the folder is the whole run. A copy is where other scripts have theirs."""
    copy_beside = folder.with_name(folder.name + ".txt")
    return {"log": folder / "log.txt", "copy": copy_beside, "metrics": folder / "metrics.jsonl"}


class Log:
    """The console, the log file and metrics.jsonl. A write that fails never ends a run."""

    def __init__(self, silent: bool = False) -> None:
        self.silent = silent
        self.files: dict[str, io.FileIO] = {}  # Held open, so that their text outlives their folder.
        self.unwritten = {"log": b"", "copy": b"", "metrics": b""}
        self.cautions: list[str] = []
        self.started: dict[str, tuple[float, float]] = {}
        self.drawn = 0.0
        self.stage_seconds: dict[str, float] = {}
        self.marked = time.perf_counter()

    def __call__(self, line: str, console: bool = True) -> None:
        if self.silent:
            return
        for kind in ("log", "copy"):
            self.unwritten[kind] += f"{line}\n".encode(errors="replace")
        if console:
            self.show(line)
        self.flush()

    def show(self, line: str) -> None:
        """On the console alone."""
        if not self.silent:
            self._draw("")
            with suppress(OSError):
                print(line, flush=True)

    def attach(self, folder: Path, heading: str) -> None:
        """Start writing to the run's files; lines logged so far follow the heading."""
        self.unwritten["log"] = self.unwritten["copy"] = heading.encode() + self.unwritten["log"]
        for kind, path in log_paths(folder).items():
            self.files[kind] = io.FileIO(path, "a+")
            if path.read_bytes()[-1:] not in b"\n":  # A kill cut its last line.
                self.unwritten[kind] = b"\n" + self.unwritten[kind]

    def save(self, folder: Path) -> None:
        """Make sure that this folder has the whole text, even if it is a new one. Raises OSError if it cannot."""
        for kind, path in log_paths(folder).items():
            if kind in self.files and not path.exists():
                self.files[kind].seek(0)
                write_atomically(path, self.files[kind].readall())
                self.files[kind].close()
                self.files[kind] = io.FileIO(path, "a+")
        self._write()

    def flush(self) -> None:
        with suppress(OSError):  # On a full disk the text waits for the next flush.
            self._write()

    def _write(self) -> None:
        for kind, file in self.files.items():
            while text := self.unwritten[kind]:
                self.unwritten[kind] = text[file.write(text) :]

    def close(self) -> None:
        self.flush()
        while self.files:
            self.files.popitem()[1].close()

    def warn(self, text: str) -> None:
        self(f"WARNING: {text}")

    def caution(self, text: str) -> None:
        """A warning that bears on the score, so that result.json keeps it."""
        self.cautions.append(text)
        self.warn(text)

    def metric(self, event: str, **values: object) -> None:
        if self.files:  # It waits for the next flush.
            self.unwritten["metrics"] += json.dumps({"event": event, **values}).encode() + b"\n"

    def progress(self, label: str, done: float) -> None:
        """On a terminal, show the share of a phase that is done and the time left."""
        now = time.perf_counter()
        if label not in self.started or done < self.started[label][1]:
            self.started = {label: (now, done)}
        since, before = self.started[label]
        if not self.silent and now - self.drawn > 0.2 and done > before:
            self._draw(f"{label} {done:.0%}, {(now - since) * (1 - done) / (done - before):.0f} s left")
            self.drawn = now

    def _draw(self, text: str) -> None:
        if (text or self.drawn) and sys.stderr.isatty():
            with suppress(OSError):  # The terminal may have hung up.
                print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        if not self.silent:
            self._draw(f"{phase} ...")
            self.drawn = start
        yield
        self(f"off_clock:{phase} seconds:{time.perf_counter() - start:.1f}")

    def mark(self, stage: str) -> None:
        """The time since the last mark went to this stage of the run."""
        now = time.perf_counter()
        self.stage_seconds[stage] = now - self.marked
        self.marked = now


@dataclass(frozen=True)
class Job:
    """What nearly every stage needs."""

    cfg: Config
    world: World
    log: Log


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UserError(f"this run needs {name} ({error}). Run: pip install {name}") from None


@functools.cache
def compiled(function: Callable[..., Any], enabled: bool, breaks: bool = False) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=not breaks, dynamic=False) if enabled else function


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """Leave the old file or the new one, whenever the process dies or the disk fills."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Turn whatever a parser raises on a bad file into a message that names the file."""
    need(path.is_file(), f"{path} is not a file; it should be {what}.")
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{path} is damaged or is not {what} ({first_line(error)}). Get a good copy.") from None


def check_version(path: Path, version: int, newest: int) -> None:
    need(1 <= version <= newest, f"{path} has format version {version}; use the newer train_gpt.py that reads it.")


def digest(value: Any) -> str:
    """A checksum of nested dicts, lists, tensors and plain values."""
    if isinstance(value, Tensor):
        value = (*value.shape, str(value.dtype), zlib.crc32(value.detach().reshape(-1).view(torch.uint8).numpy().data))
    elif isinstance(value, (dict, list, tuple)):
        value = [digest(item) for item in (value.items() if isinstance(value, dict) else value)]
    return hashlib.sha256(repr(value).encode()).hexdigest()


def copied_to(device: torch.device | str, value: Any) -> Any:
    return tree_map(lambda leaf: leaf.detach().to(device, copy=True) if isinstance(leaf, Tensor) else leaf, value)


def host_copy(value: Any) -> Any:
    return copied_to("cpu", value)


# Of weights.pt and checkpoints. Version 1 lacks "qat_grid", and 2 the weights' "notes". See also `optimizer_state`.
STATE_VERSION = 3


def state_bytes(kind: str, state: Json) -> memoryview:
    buffer = io.BytesIO()
    torch.save({"format": kind, "version": STATE_VERSION, "checksum": digest(state), **state}, buffer)
    return buffer.getbuffer()


def save_state(path: Path, kind: str, state: Json) -> None:
    write_atomically(path, state_bytes(kind, state))


def load_state(path: Path, kind: str) -> Json:
    with reading(path, f"a {kind} file"):
        state = torch.load(path, map_location="cpu", weights_only=True)  # Runs no pickled code.
        need(state.pop("format") == kind, f"{path} is not a {kind} file.")
        check_version(path, state.pop("version"), STATE_VERSION)
        need(state.pop("checksum") == digest(state), f"{path} is damaged: its checksum is wrong. Get a good copy.")
    return state


# ---- Clock -----------------------------------------------------------------------------------------------------------
# The time that counts against MAX_WALLCLOCK_SECONDS, and the reports of steps.

BLOW_UP_NATS = 1.0  # A rise of the training loss that is no noise.


class Diverged(UserError):
    """The one failure after which the weights are not worth saving."""


class Clock:
    """Training time. It only ever runs on: starting it again continues from the agreed value."""

    def __init__(self, world: World, seconds: float) -> None:
        self.world = world
        self.zero = 0.0
        self.start(seconds)

    def start(self, seconds: float) -> None:
        self.world.gather_numbers(0)  # Start together.
        self.zero = self.world.now() - seconds
        self.started_from = seconds
        self.started = self.world.stamp()

    def read(self) -> float:
        return time.perf_counter() - self.zero

    def read_at(self, stamp: Any) -> float:
        return self.started_from + seconds_between(self.started, stamp)


class Pace:
    """Where the time of the steps went, so that a slow machine shows early."""

    def __init__(self, job: Job, guess: float = 0.0) -> None:
        self.job = job
        self.steps = list[float]()
        self.recent = deque([guess] if guess else [], maxlen=10)
        self.spikes = deque[tuple[int, float]](maxlen=8)  # The last steps that were far slower, and their seconds.
        self.waited = 0.0
        self.busy = np.zeros(job.world.size)

    def usual(self) -> float:
        return statistics.median_low(self.recent) if self.recent else 0.0

    def slowest(self) -> float:
        """What the next step may take. One stall says nothing of that, but stalls that keep coming do."""
        stall = self._stall_seconds()
        slowest = max((seconds for seconds in self.steps[-10:] if seconds <= stall), default=self.usual())
        if len(self.spikes) < 3:
            return slowest
        (first, _), *_, (last, _) = self.spikes
        have_ended = len(self.steps) - last > last - first
        return slowest if have_ended else max(slowest, sorted(seconds for _, seconds in self.spikes)[-2])

    def _stall_seconds(self) -> float:
        return 3 * self.usual() + 0.5 if self.recent else math.inf

    def add(self, step: int, seconds: float, waited: float, busy: np.ndarray) -> None:
        if seconds > self._stall_seconds():
            self.job.log.warn(f"stall at step {step}: {seconds:.1f} s, of which {waited:.1f} s waiting for data.")
        if self.recent and seconds > 2 * self.usual():
            self.spikes.append((len(self.steps), seconds))
        self.steps.append(seconds)
        self.recent.append(seconds)
        self.waited = self.waited + waited
        self.busy = self.busy + busy
        if len(self.steps) == 50:
            self.report()

    def report(self) -> None:
        if not self.steps:
            return
        job = self.job
        busy = 1000 * self.busy / len(self.steps)
        job.log(
            f"pace: median:{1000 * np.median(self.steps):.1f}ms worst:{1000 * max(self.steps):.1f}ms "
            f"data_wait:{1000 * self.waited:.0f}ms compute_by_rank:{','.join(f'{ms:.1f}' for ms in busy)}ms"
        )
        work = [[length for length, _ in hand] for hand in deal_sequences(job.cfg, job.world.size)]
        for rank, ms in enumerate(busy):
            fastest = min(other for other, lengths in zip(busy, work) if lengths == work[rank])
            if ms > 1.2 * fastest + 1:
                job.log.warn(f"rank {rank} is slow: {ms:.0f} ms a step, where the same work takes {fastest:.0f} ms.")


class GridSearch(NamedTuple):
    run: Callable[[], float]  # Gives the coarseness that late QAT is to train on.
    seconds: float  # That it took in the rehearsal.


class QueuedStep(NamedTuple):
    """A step that the device may still be working on."""

    number: int
    plan: Plan
    waited: float  # Seconds, for the next step's data.
    stamps: tuple[Any, Any, Any]  # At its start, after its backward pass, and at its end.
    figures: Callable[[], list[float]]  # Its loss, the norms of the gradient and of the weights, and those of `names`.
    names: list[str]


class Monitor:
    """Keeps the loop's clock, logs its steps and saves its checkpoints.

    A GPU idles while the host reads a step's figures and queues the next. So the host stays a step ahead: it reads
    its own figures one step late, and all ranks' a step after that. `trainer.seconds` is that much behind, until it
    catches up wholly.
    """

    def __init__(self, trainer: Trainer, checkpoints: Checkpoints, interrupts: Interrupts) -> None:
        self.trainer = trainer
        self.job = trainer.job
        self.checkpoints = checkpoints
        self.interrupts = interrupts
        self.pace = Pace(trainer.job, trainer.step_seconds)
        self.agreed_step = trainer.step
        self.losses = deque[float](maxlen=10)
        self.lowest_loss = math.inf  # Of the mean of those.
        self.agreed_seconds = self.saved_at = trainer.seconds  # By this machine's clock.
        self.phases: set[str] = set()
        self.queued: deque[QueuedStep] = deque()
        self.reported: deque[tuple[QueuedStep, Callable[[], np.ndarray]]] = deque()
        self.interrupted = self.writing = False  # On any rank, as last agreed.
        self.clock = Clock(self.job.world, trainer.seconds)

    def announce(self, plan: Plan) -> None:
        active = {"warmdown": plan.lr_scale < 1, "looping": plan.looped, "swa": plan.swa, "late_qat": plan.qat}
        for name in (name for name, on in active.items() if on and name not in self.phases):
            self.phases.add(name)
            self.job.log(f"{name}:start step:{self.trainer.step} lr_scale:{plan.lr_scale:.4f}")
            self.job.log.metric("phase", step=self.trainer.step, name=name)

    def add(self, plan: Plan, figures: Tensor, began: Any, computed: Any, waited: float) -> None:
        world = self.job.world
        number = self.trainer.step
        stamps = began, computed, world.stamp()
        self.queued.append(
            QueuedStep(number, plan, waited, stamps, world.read_later(figures), list(self.trainer.figures))
        )
        if number % 16 == 0:
            self.job.log.flush()  # Here a slow disk overlaps the device's work.

    def catch_up(self, wholly: bool = False) -> None:
        """Take in the steps that are done, or all of them if what comes next needs that."""
        self._settle(self.job.world.lead)
        if wholly or self._should_save() or self._near_a_limit():
            self._settle(0)

    def expected_seconds(self) -> float:
        """The time once the steps that are not yet agreed are done."""
        return self.trainer.seconds + (self.trainer.step - self.agreed_step) * self.pace.usual()

    def step_margin(self) -> float:
        return self.pace.slowest()

    def is_out_of_time(self) -> bool:
        return out_of_time(self.job.cfg, self.trainer.seconds, self.step_margin())

    def advance(self, seconds: float, plan: Plan | None) -> None:
        """To this agreed time, after a step with this plan or after other work."""
        self.agreed_seconds = self.trainer.seconds = seconds

    def find_qat_grid(self, search: GridSearch) -> bool:
        """Returns whether the clock had room for the search."""
        if out_of_time(self.job.cfg, self.expected_seconds(), max(search.seconds, self.step_margin())):
            return False
        self._settle(0)
        trainer = self.trainer
        before = self.trainer.seconds
        trainer.qat_grid = search.run()
        self.advance(self.job.world.largest(self.clock.read()), None)
        self.job.log(f"qat_grid: coarseness:{trainer.qat_grid:.4f} on_clock:{1000 * (trainer.seconds - before):.0f}ms")
        return True

    def review(self, plan: Plan, reason: str) -> None:
        """Warn if training ended badly. `plan` is its last step's."""
        cfg = self.job.cfg
        log = self.job.log
        planned = plan_step(cfg, self.trainer.step, max(0, cfg._loop_seconds - 4 * self.pace.usual())).lr_scale
        if reason == "wallclock_cap" and plan.lr_scale > planned + 0.05 and not cfg.emulate_gpus:
            log.caution(
                f"a stall or slow steps ended training at {plan.lr_scale:.2f} of the full learning rate, where "
                f"{planned:.2f} was planned. A steady run would score better."
            )
        if self.losses and (final := statistics.fmean(self.losses)) > self.lowest_loss + BLOW_UP_NATS:
            log.caution(f"training blew up: its loss rose from {self.lowest_loss:.2f} to {final:.2f}. Lower the rates.")

    def save_if_due(self) -> None:
        if self._should_save():
            self.checkpoints.save(self.trainer)
            self.saved_at = self.agreed_seconds

    def _should_save(self) -> bool:
        due = 0 < self.job.cfg.checkpoint_every_seconds <= self.agreed_seconds - self.saved_at
        return self.interrupted or (due and not self.writing)

    def _near_a_limit(self) -> bool:
        """Whether the decision to take another step needs the exact time."""
        if not self.pace.steps or self.trainer.step == self.job.cfg.iterations:
            return True
        return out_of_time(self.job.cfg, self.expected_seconds(), 2 * self.step_margin())

    def _settle(self, lead: int = 0) -> None:
        """Wait for all but the last `lead` steps and report them to the other ranks; then the same for the reports."""
        while len(self.queued) > lead:
            step = self.queued.popleft()
            figures = step.figures()[:3]
            began, computed, ended = step.stamps
            seconds = self.clock.read_at(ended) if self.queued else self.clock.read()  # Limits go by the wall clock.
            times = seconds_between(began, computed), step.waited, seconds
            flags = self.interrupts.due(self.job.cfg), self.checkpoints.busy()
            self.reported.append((step, self.job.world.gather_later(*figures, *times, *flags)))
        while len(self.reported) > lead:
            step, reports = self.reported.popleft()
            self._agree(step, reports())

    def _agree(self, step: QueuedStep, ranks: np.ndarray) -> None:
        """Take in every rank's report of a step. The slowest one's time is the run's."""
        _, grad_norm, weight_norm, _, waited, seconds, interrupted, writing = ranks.max(0).tolist()
        self.pace.add(step.number, seconds - self.agreed_seconds, waited, ranks[:, 3])
        self.advance(seconds, step.plan)
        self.agreed_step = step.number
        self.interrupted |= interrupted > 0
        self.writing = writing > 0
        self._record(step._replace(waited=waited), float(ranks[:, 0].sum()), grad_norm, weight_norm)

    def _record(self, step: QueuedStep, loss: float, grad_norm: float, weight_norm: float) -> None:
        cfg = self.job.cfg
        log = self.job.log
        seconds = self.trainer.seconds
        if not math.isfinite(loss + grad_norm + weight_norm):
            raise Diverged(f"the loss or its gradient is not finite at step {step.number}. Lower the learning rates.")
        named = dict(zip(step.names, step.figures()[3:])) if step.names else {}
        self.losses.append(loss)
        self.lowest_loss = min(self.lowest_loss, statistics.fmean(self.losses))
        log.metric(
            "step", step=step.number, train_seconds=seconds, train_loss=loss, lr_scale=step.plan.lr_scale,
            step_ms=1000 * self.pace.steps[-1], data_wait_ms=1000 * step.waited, grad_norm=grad_norm,
            param_norm=weight_norm, **{f"figure_{name}": value for name, value in named.items()},
        )  # fmt: skip
        if cfg.train_log_every and (step.number <= 10 or step.number % cfg.train_log_every == 0):
            line = step_line(cfg, step.number, seconds, f"train_loss:{loss:.4f}")
            log(" ".join([line, *(f"{name}:{value:.4g}" for name, value in named.items())]))
        log.progress("training", step.plan.progress)


class EmulatedMonitor(Monitor):
    """Its clock adds up a price for each step, so the run is the same on any machine, stalls and all."""

    def price(self, plan: Plan) -> float:
        return self.prices.get(graph_of(plan), self.step_margin())

    @functools.cached_property
    def prices(self) -> dict[tuple[Any, ...], float]:
        cfg = self.job.cfg
        return {graph_of(plan): ms / 1000 for plan, ms in zip(schedule_phases(cfg), cfg.emulate_step_ms)}

    def expected_seconds(self) -> float:
        seconds = self.trainer.seconds
        for step in (*(step for step, _ in self.reported), *self.queued):
            seconds += self.price(step.plan)
        return seconds

    def step_margin(self) -> float:
        return max(self.job.cfg.emulate_step_ms) / 1000

    def advance(self, seconds: float, plan: Plan | None) -> None:
        self.agreed_seconds = seconds
        self.trainer.seconds += self.price(plan) if plan else 0


def step_line(cfg: Config, step: int, seconds: float, figures: str) -> str:
    ms = 1000 * seconds
    return f"step:{step}/{cfg.iterations} {figures} train_time:{ms:.0f}ms step_avg:{ms / max(1, step):.2f}ms"


def log_validation(job: Job, step: int, seconds: float, score: Score) -> None:
    job.log.metric("val", step=step, train_seconds=seconds, val_loss=score.loss, val_bpb=score.bpb)
    job.log(step_line(job.cfg, step, seconds, f"val_loss:{score.loss:.4f} val_bpb:{score.bpb:.4f}"))


# ---- Stages ----------------------------------------------------------------------------------------------------------
# What `complete` calls. Each leaves its product on disk and notes it in run.json, so RESUME=1 repeats none.


def chosen_operations(cfg: Config) -> Operations:
    return PLAIN._replace(**{name: KERNELS[name] for name in named_kernels(cfg)})


def build_model(job: Job, bos_id: int) -> GPT:
    """On the device, with the back end and the kernels that `fit_machine` settled."""
    ops = chosen_operations(job.cfg)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # Stock modules draw their own weights, and ranks must agree.
        return GPT(job.cfg, bos_id, BACKENDS[job.cfg.attention](), ops).to(job.world.device)


class Trained(NamedTuple):
    """What training found. The defaults are for a model that START_FROM supplies."""

    steps: int = 0
    loop_seconds: float = 0.0
    stop_reason: str = "start_from"
    final_lr_scale: float | None = None
    recompiles: int = 0
    tokens_seen: int | None = None  # Older runs did not count, since all their steps were alike.


class Exported(NamedTuple):
    float_plain_bpb: float | None = None
    calibration_seconds: float = 0.0
    tensors: Sequence[Json] = ()


def eval_limit(job: Job) -> float:
    """MAX_EVAL_SECONDS, or under emulation what it comes to on these H100s. Other machines' times say nothing of it."""
    cfg = job.cfg
    if not cfg.emulate_gpus:
        return cfg.max_eval_seconds
    return cfg.max_eval_seconds * cfg.emulate_gpus / job.world.size if on_h100s(job.world) else 0.0


class Run:
    """What the stages of a run share."""

    def __init__(self, job: Job, data: Dataset, folder: RunFolder, interrupts: Interrupts) -> None:
        self.job = job
        self.data = data
        self.folder = folder
        self.interrupts = interrupts
        self.description = describe_model(job.cfg, data.tokenizer)
        self.budget = job.cfg.artifact_bytes - len(SOURCE)  # For model.bin.
        self.scorer = build_model(job, data.tokenizer.bos_id).eval()
        self.levels = export_levels(self.scorer)
        will_loop = bool(job.cfg.start_from) or "training" in folder.notes or job.cfg.enable_looping_at < 1
        self.follow_route(folder.notes.get("loops_enabled", will_loop))
        self.rehearsed_loops = self.loops_enabled

    @functools.cached_property
    def loader(self) -> Loader:
        return Loader(self.job.cfg, self.data)

    @functools.cached_property
    def initial(self) -> Weights:
        return self.job.world.on_leader(lambda: initial_weights(self.job.cfg))

    def fresh_model(self) -> GPT:
        model = build_model(self.job, self.data.tokenizer.bos_id)
        set_weights(weights_of(model), self.initial)
        return model

    def follow_route(self, looped: bool) -> None:
        """Score and save the route that was trained: weights that never looped do badly when they are made to."""
        cfg = self.job.cfg
        self.loops_enabled = cfg.loops_enabled and (looped or not cfg.num_loops)
        self.scorer.routes[True] = layer_route(cfg, self.loops_enabled)
        self.description["config"]["loops_enabled"] = self.loops_enabled

    def saved_part(self, weights: Weights) -> Weights:
        return {name: weights[name] for name in self.levels}

    def evaluate(self, weights: Weights, mode: str, spent: float = 0.0) -> Score:
        """Earlier passes have `spent` so much of MAX_EVAL_SECONDS."""
        limit = eval_limit(self.job)
        set_weights(saved_weights(self.scorer), weights)
        # Only the route that was rehearsed has a graph, and compiling another would take longer than it saves.
        compiles = self.job.cfg.compile and self.loops_enabled == self.rehearsed_loops
        job = with_knobs(self.job, compile=compiles, max_eval_seconds=limit and max(1e-9, limit - spent))
        return evaluate(job, self.scorer, self.data, mode)

    def validate(self, weights: Weights, step: int, seconds: float) -> float:
        with self.job.log.timed("validation"):
            score = self.evaluate(weights, "plain")
            log_validation(self.job, step, seconds, score)
        return score.bpb

    def find_grid(self, weights: Weights) -> float:
        return fitting_grid(self.job, self.saved_part(weights), self.levels, self.description, self.budget)


def start_trainer(run: Run, rehearsal: Rehearsal, checkpoints: Checkpoints) -> tuple[Trainer, float | None]:
    """A trainer that is ready for the clock, and the steps that it should reach, where that can be told."""
    job = with_calibration_reserve(run.job, rehearsal.microbatch_seconds)
    cfg = job.cfg
    world = job.world
    trainer = Trainer(job, run.fresh_model())
    with job.log.timed("compile_and_warmup"):  # Last, so that the clock finds the allocator as a step leaves it.
        step_seconds = warm_up(trainer)
    if cfg.emulate_gpus:
        trainer.job = with_prices(run, trainer)
    if state := world.on_leader(checkpoints.load_newest):
        restore(trainer, state)
        job.log(f"resumed step:{trainer.step} train_time:{1000 * trainer.seconds:.0f}ms")
        restarts = ", and most of Muon's momentum began again from zero" if state.get("lacks_momentum") else ""
        if restarts or not cfg.emulate_gpus:  # An emulated clock does not mind.
            job.log.caution(f"training was stopped and resumed, so it was not one run against the clock{restarts}.")
        run.folder.note(warnings=run.folder.warnings())
    trainer.step_seconds = world.largest(step_seconds or trainer.seconds / max(1, trainer.step))
    if cfg.emulate_gpus:
        shares = zip(schedule_phases(cfg).values(), trainer.job.cfg.emulate_step_ms)
        step_seconds = 1 / sum(1000 * share / ms for share, ms in shares)
    if step_seconds:
        return trainer, min(cfg.iterations, cfg._loop_seconds / step_seconds)
    return trainer, None if cfg.max_wallclock_seconds else cfg.iterations


@contextmanager
def frozen_heap() -> Iterator[None]:
    """A full collection of what importing and compiling made would stall every rank for most of a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def train(run: Run, rehearsal: Rehearsal) -> bool:
    """Save the averaged weights as weights.pt. Returns False if the run was paused first."""
    checkpoints = Checkpoints(run.job, run.folder.path, run.folder.notes)
    trainer, expected_steps = start_trainer(run, rehearsal, checkpoints)
    warn_of_repeats(run.job, run.data, expected_steps or 0)
    warn_of_few_gpus(run.job, expected_steps or math.inf)
    graphs = graphs_compiled()
    run.job.log.mark("start")
    loop = Loop(trainer, run.loader, checkpoints, run.interrupts)

    def validate() -> float:
        run.follow_route(loop.plan.looped)
        return run.validate(trainer.averages.result(), trainer.step, trainer.seconds)

    with frozen_heap(), saving_on_error(run, loop):
        grid_search = GridSearch(lambda: run.find_grid(trainer.averages.result()), rehearsal.grid_seconds)
        reason = loop.run(validate, grid_search)
        run.job.log.mark("training")
        checkpoints.finish()
        loop.monitor.pace.report()
        if reason == "paused":
            pause(run, loop)
            return False
        if expected_steps is None:
            warn_of_repeats(run.job, run.data, trainer.step)
        end_training(run, loop, reason, int(run.job.world.largest(graphs_compiled() - graphs)))
        return True


def training_position(trainer: Trainer) -> str:
    return f"train_time:{1000 * trainer.seconds:.0f}ms step:{trainer.step}/{trainer.job.cfg.iterations}"


def end_training(run: Run, loop: Loop, reason: str, recompiles: int) -> None:
    trainer = loop.trainer
    cfg = run.job.cfg
    log = run.job.log
    if reason != "iterations":
        log(f"stopping_early: {reason} {training_position(trainer)}")
    averaged = "+".join(trainer.averages.means) or "last"
    log(f"trained: final_lr_scale:{loop.plan.lr_scale:.4f} weights:{averaged} recompiles:{recompiles}")
    loop.monitor.review(loop.plan, reason)
    run.follow_route(loop.plan.looped)
    if run.loops_enabled != cfg.loops_enabled:
        log.caution("training ended before ENABLE_LOOPING_AT, so the model is saved and scored without its loops.")
    weights = host_copy(run.saved_part(trainer.averages.result()))
    grid = {"coarseness": trainer.qat_grid, "artifact_bytes": cfg.artifact_bytes}
    trained = Trained(trainer.step, trainer.seconds, reason, loop.plan.lr_scale, recompiles, trainer.tokens_seen)
    keep(run, weights, trained, trainer.cursor, grid)
    if fault := reload_fault(trainer, run.scorer, loop.plan):  # The rehearsal's steps do not go through the loop.
        log.caution(fault)
        run.folder.note(warnings=run.folder.warnings())


def keep(run: Run, weights: Weights, trained: Trained, cursor: Cursor, qat_grid: Json | None) -> None:
    """Save weights.pt. `qat_grid` has the coarseness that late QAT trained on, and the cap that called for it."""
    folder = run.folder
    facts = {"training": trained._asdict(), "cursor": cursor, "qat_grid": qat_grid, "loops_enabled": run.loops_enabled}
    folder.notes |= {"files": {"weights.pt": {"sha256": "", "script": sha256(SOURCE)}}, "warnings": folder.warnings()}
    folder.notes.pop("export", None)
    facts["trained_on"] = None if run.job.cfg.start_from else describe_machine(run.job.world, SOURCE)
    state = run.description | {"weights": weights, "qat_grid": qat_grid, "notes": folder.notes | facts}
    folder.store_stage("weights.pt", lambda: state_bytes("golf-weights", state), **facts)
    run.interrupts.unsaved = False
    if run.interrupts.requested:
        run.interrupts.handle()


def trained_grid(run: Run) -> float | None:
    """Under another cap or method than the weights were trained for, their grid is not the one that fits."""
    cfg = run.job.cfg
    grid = run.folder.notes.get("qat_grid")
    fits = grid and cfg.export == "int6" and grid["artifact_bytes"] == cfg.artifact_bytes
    return grid["coarseness"] if fits else None


def run_calibration(run: Run, weights: Weights, rehearsal: Rehearsal) -> tuple[Curvature, float]:
    """The curvature and its seconds, on what is left of the clock; or those that STOP_AFTER=train kept."""
    job = run.job
    cfg = run.job.cfg
    notes = run.folder.notes
    if not cfg._calibrates:
        return {}, 0.0
    if kept := job.world.on_leader(run.folder.kept_calibration):
        return copied_to(job.world.device, kept["curvature"]), kept["seconds"]
    set_weights(saved_weights(run.scorer), weights)
    left = min(cfg.gptq_reserve_ms / 1000, cfg.max_wallclock_seconds - notes["training"]["loop_seconds"])
    allowed = left if cfg.max_wallclock_seconds and not cfg.emulate_gpus else math.inf
    cursor = tuple(notes["cursor"])
    curvature, seconds = calibrate(job, run.scorer, run.loader, cursor, allowed, rehearsal.microbatch_seconds)
    if cfg.emulate_gpus:
        seconds = min(left, CALIBRATION_SECONDS * cfg.gptq_calibration_batches / cfg.emulate_gpus)
    return curvature, seconds


def stop_after_training(run: Run, rehearsal: Rehearsal) -> None:
    """Calibration is on training's clock, so it is done on this machine and kept for the next."""
    folder = run.folder
    if "model.bin" not in folder.whole:
        curvature, seconds = run_calibration(run, folder.load("weights.pt"), rehearsal)
        state = {"curvature": curvature, "seconds": seconds, "of": folder.notes["files"]["weights.pt"]["sha256"]}
        folder.store("curvature.pt", lambda: state_bytes("golf-curvature", host_copy(state)))
    folder.note(warnings=folder.warnings())
    run.job.log(f"stopped after training. To export and score {folder.path}, here or on another machine:")
    run.job.log(f"  {run.interrupts.way_back()}")
    run.job.log("Give it as many processes as that machine has GPUs; ./run.sh with those variables does.")


def export(run: Run, weights: Weights, rehearsal: Rehearsal) -> None:
    """Calibrate, score the floats, and write model.bin."""
    job = run.job
    cfg = run.job.cfg
    trained = Trained(**run.folder.notes["training"])
    curvature, seconds = run_calibration(run, weights, rehearsal)
    float_bpb = run.validate(weights, trained.steps, trained.loop_seconds)
    with job.log.timed("export"):
        exporter = Exporter(job, weights, run.levels, curvature, run.description)
        artifact, packed = exporter.export(run.budget, trained_grid(run))
    tensors = []
    for name, weight in weights.items():
        size = len(packed[name].blob)
        damage = packed[name].damage
        tensors.append({"name": name, "weights": weight.numel(), "bytes": size, "damage": damage})
        if run.levels[name]:
            line = f"tensor:{name} bytes:{size} bits_per_weight:{8 * size / weight.numel():.3f}"
            job.log(line if damage is None else f"{line} damage:{damage:.2e}", console=False)
    facts = Exported(float_bpb, seconds, tensors)._asdict()
    scored_at = {"float_seq_len": cfg.eval_seq_len, "float_cut": cfg.val_max_tokens}
    run.folder.store_stage("model.bin", lambda: artifact, export=facts, **scored_at)
    job.log.mark("export")


def score(run: Run, weights: Weights, rehearsal: Rehearsal) -> Json:
    """Score the weights that were read back from model.bin, and write result.json."""
    rescore_floats(run)
    job = run.job
    cfg = run.job.cfg
    log = run.job.log
    size = job.world.on_leader(lambda: (run.folder.path / "model.bin").stat().st_size)
    attempts = begin_attempt(run)
    log(f"Code size: {len(SOURCE)} bytes")
    log(f"Total submission size {cfg.export}: {len(SOURCE) + size} bytes")
    scores = score_modes(run, weights)
    log.mark("evaluation")
    attempts[-1]["val_bpb"] = scores[-1].bpb
    run.folder.note(evaluations=attempts)
    result = summarise(run, scores, size)
    review_result(job, result)
    if run.data.is_cut:
        log.caution(f"this score is of the first {cfg.val_max_tokens} validation tokens alone (VAL_MAX_TOKENS).")
    result |= {"probes": rehearsal.probes, "evaluations": attempts, "warnings": run.folder.warnings()}
    log(f"result:{json.dumps({key: result[key] for key in result if key != 'tensors'})}", console=False)
    report(log, result)
    result |= {"environment": describe_machine(job.world, SOURCE), "data": run.data.describe(), "config": asdict(cfg)}
    job.world.on_leader(lambda: (run.folder.path / "losses.npy").unlink(missing_ok=True))
    run.folder.store_json("result.json", result)
    job.world.on_leader(lambda: save_losses(run, scores[-1].losses))
    return result


def score_modes(run: Run, weights: Weights) -> list[Score]:
    """The plain score first, and the final one last."""
    job = run.job
    graphs = graphs_compiled()
    scores: list[Score] = []
    for mode in reported_modes(job.cfg):
        with frozen_heap():
            scores.append(run.evaluate(weights, mode, job.world.largest(sum(score.seconds for score in scores))))
        if (unmixed := scores[-1].unmixed) and model_mode(job.cfg) != "plain":  # Else that line stands already.
            log_score(job.log, f"{job.cfg.export}_{mode_label(model_mode(job.cfg))}", unmixed)
        log_score(job.log, f"{job.cfg.export}_{mode_label(mode)}", scores[-1])
    if job.world.largest(graphs_compiled() - graphs):
        job.log.warn("the evaluation's time includes a recompile.")
    if job.world.device.type == "cuda":
        job.log(f"peak memory allocated: {torch.cuda.max_memory_allocated() >> 20} MiB")
    return scores


def summarise(run: Run, scores: list[Score], model_bytes: int) -> Json:
    plain, final = scores[0], scores[-1]
    all_seconds = sum(score.seconds for score in scores)
    cfg = run.job.cfg
    notes = run.folder.notes
    trained = Trained(**notes["training"])
    exported = Exported(**notes["export"])
    train_seconds = trained.loop_seconds + exported.calibration_seconds
    total_bytes = len(SOURCE) + model_bytes
    seen = trained.tokens_seen or trained.steps * cfg.train_batch_tokens
    return {
        "format_version": RUN_VERSION,
        "run_id": run.folder.path.name,
        "run_key": notes["run_key"],
        "files": notes["files"],
        "val_bpb": final.bpb,
        "val_loss": final.loss,
        "val_tokens": len(run.data.val) - 1,
        "val_bytes": run.data.val_bytes,
        "artifact_plain_bpb": plain.bpb,
        "unmixed_bpb": final.unmixed and final.unmixed.bpb,
        "train_seconds": train_seconds,
        "eval_seconds": final.seconds,
        "all_eval_seconds": all_seconds,
        "step_avg_ms": 1000 * trained.loop_seconds / max(1, trained.steps),
        "tokens_per_second": seen / (trained.loop_seconds or 1),
        "model_params": notes["model_params"],
        "bytes_code": len(SOURCE),
        "bytes_model": model_bytes,
        "bytes_total": total_bytes,
        "bits_per_weight": bits_per_weight(run.scorer, model_bytes),
        "resumes": notes["resumes"],
        "overlaps": notes["overlaps"],
        "val_max_tokens": cfg.val_max_tokens if run.data.is_cut else None,
        "emulated": notes.get("emulated"),
        "trained_on": notes.get("trained_on"),
        "stage_seconds": dict(run.job.log.stage_seconds),
        **trained._asdict(),
        **exported._asdict(),
        "tokens_seen": seen,
        "verdict": {
            "size": total_bytes <= cfg.artifact_bytes,
            "train_time": train_seconds <= (cfg.max_wallclock_seconds or math.inf),
            "eval_time": all_seconds <= (eval_limit(run.job) or math.inf),
        },
    }


def log_score(log: Log, label: str, score: Score) -> None:
    log(f"final_{label} val_loss:{score.loss:.4f} val_bpb:{score.bpb:.4f} eval_time:{1000 * score.seconds:.0f}ms")
    log(f"final_{label}_exact val_loss:{score.loss:.8f} val_bpb:{score.bpb:.8f}")


def report(log: Log, result: Json) -> None:
    figures = {"size": "bytes_total", "train_time": "train_seconds", "eval_time": "all_eval_seconds"}
    result = {"all_eval_seconds": result["eval_seconds"]} | result  # Older results lack it.
    verdicts = (f"{k}:{'ok' if ok else 'OVER'}({round(result[figures[k]], 1)})" for k, ok in result["verdict"].items())
    log(f"verdict: {' '.join(verdicts)} val_tokens:{result['val_tokens']} val_bytes:{result['val_bytes']}")
    # Some harnesses read the last line with the starter script's label, whatever the codec.
    log(f"final_int8_zlib_roundtrip_exact val_loss:{result['val_loss']:.8f} val_bpb:{result['val_bpb']:.8f}")


def bill(stage_seconds: Mapping[str, float], price_per_hour: float) -> str:
    total = sum(stage_seconds.values())
    stages = ", ".join(f"{stage} {seconds / 60:.1f}" for stage, seconds in stage_seconds.items())
    cost = f"; ${total / 3600 * price_per_hour:.2f} at ${price_per_hour:g} an hour" if price_per_hour else ""
    return f"this launch took {total / 60:.1f} minutes ({stages}){cost}"


def conclusion(result: Json, folder: Path) -> str:
    lost = export_loss(result)
    export = "" if lost is None else f"; the export lost {lost:.4f}"
    return f"done: {result['val_bpb']:.4f} bits per byte{export}; the model is {folder / 'model.bin'}"


# ......................................................................................................................
# Nothing below decides a score. A reviewer can stop here.
# ......................................................................................................................

# ---- Checkpoints -----------------------------------------------------------------------------------------------------
# Signals, and all that a step changes.

PAUSED = 75  # The exit status after a signal: sysexits.h's "try again".


class Interrupts:
    """Reasons to stop. While there is unsaved training they only set a flag, which the ranks then agree on."""

    def __init__(self) -> None:
        self.launched = time.perf_counter()
        self.requested = False  # By a signal.
        self.fault = ""  # An error that can wait for the end of a step.
        self.unsaved = False
        self.silent = False
        self.way_back: Callable[[], str] = lambda: ""  # Gives the command that goes on, if anything is saved.

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take every signal that would end the process. One that is ignored, as SIGHUP is under nohup, stays so."""
        others = signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM
        numbers = [signal.SIGTERM, signal.SIGINT, *(n for n in others if signal.getsignal(n) == signal.SIG_DFL)]
        handlers = {number: signal.signal(number, self.handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def handle(self, *_: object) -> None:
        self.requested = True
        if not self.unsaved:  # Every file is written atomically, so there is nothing to tidy.
            self.unsaved = True  # A second signal must not cut this short.
            with suppress(OSError, UserError):
                self._say_farewell()
            os._exit(PAUSED)

    def _say_farewell(self) -> None:
        if not self.silent:
            command = self.way_back()
            advice = f"; RESUME=1 goes on from the last saved stage:\n  {command}" if command else ""
            os.write(2, os.fsencode(f"\ninterrupted{advice}\n"))

    def due(self, cfg: Config) -> bool:
        timed_out = 0 < cfg.exit_after_seconds <= time.perf_counter() - self.launched
        return self.requested or bool(self.fault) or timed_out


def checkpoint_state(trainer: Trainer, alone: bool = False) -> Json:
    """Unsharded, so that any number of ranks can load it. Every rank must call this, unless one must save `alone`."""
    states = [updater.save(alone) for updater in trainer.optimizer.updaters]
    return {
        "optimizer_state": {name: own for state in states for name, own in state.items()},
        "averages": {"means": trainer.averages.means, "counts": trainer.averages.counts},
        "weights": weights_of(trainer.model),
        "position": [trainer.step, trainer.seconds, *trainer.cursor],
        "qat_grid": trainer.qat_grid,
        "tokens_seen": trainer.tokens_seen,
        "lacks_momentum": alone and trainer.job.world.size > 1,
    }


def restore(trainer: Trainer, state: Json) -> None:
    weights = weights_of(trainer.model)
    device = trainer.job.world.device
    fits = {name: w.shape for name, w in state["weights"].items()} == {name: w.shape for name, w in weights.items()}
    need(fits, "the checkpoint holds other tensors than this script's model. Resume with the script in its folder.")
    set_weights(weights, state["weights"])
    saved = optimizer_state(trainer.optimizer, state)
    for updater in trainer.optimizer.updaters:
        updater.load(saved)
    trainer.averages.counts = dict(state["averages"]["counts"])
    for kind, mean in state["averages"]["means"].items():
        trainer.averages.means[kind] = {name: mean[name].to(device, copy=True) for name in weights}
    trainer.step, trainer.seconds, group, offset = state["position"]
    trainer.cursor = group, offset
    trainer.qat_grid = state.get("qat_grid")
    trainer.tokens_seen = state.get("tokens_seen", trainer.step * trainer.job.cfg.train_batch_tokens)


def optimizer_state(optimizer: Optimizer, state: Json) -> dict[str, Json]:
    """By weight. Before version 3, a checkpoint held Muon's momentum by stack."""
    if "optimizer_state" in state:
        return state["optimizer_state"]
    adam, *muons = optimizer.updaters
    saved = state["optimizer"]["adam"]
    if 0 in saved:  # Version 1 numbered them: the tables, an untied head, then the rest.
        order = sorted(adam.weights, key=lambda name: (not name.endswith("table.weight"), name != "head.weight"))
        saved = {name: saved[i] for i, name in enumerate(order)}
    for muon, stack in zip(muons, state["optimizer"]["muon"].values(), strict=True):
        saved |= {name: {"momentum": row} for name, row in zip(muon.weights, stack.split(1), strict=True)}
    return saved


def checkpoint_name(step: int) -> str:
    return f"checkpoint_{step:08d}.pt"


class Checkpoints:
    """Rank 0 writes them in the background. An older one is deleted only when two good ones stand."""

    def __init__(self, job: Job, folder: Path, notes: Json | None = None) -> None:
        self.job = job
        self.folder = folder
        self.notes = notes or {}  # Each carries them, which ties it to its run.
        self.writer = ThreadPoolExecutor(1)
        self.pending: Future[str] | None = None
        self.last_good: Path | None = None
        self.unwritten: Json = {}  # The newest one, if the disk refused it.

    def load_newest(self) -> Json | None:
        for path in sorted(self.folder.glob("checkpoint_*.pt"), reverse=True):
            try:
                state = load_state(path, "golf-checkpoint")
                key = self.notes.get("run_key")
                need(state.get("notes", {}).get("run_key", key) == key, f"{path} is another run's.")
                self.last_good = path
                return state
            except UserError as error:
                self.job.log.warn(f"falling back past a checkpoint: {error}")
        return None

    def save(self, trainer: Trainer) -> None:
        state = checkpoint_state(trainer) | {"notes": self.notes}
        if self.job.world.rank == 0:
            self.finish()
            path = self.folder / checkpoint_name(trainer.step)
            self.pending = self.writer.submit(self._write, path, host_copy(state))

    def _write(self, path: Path, state: Json) -> str:
        self.unwritten = state
        try:
            save_state(path, "golf-checkpoint", state)
            self.unwritten = {}
            for old in set(self.folder.glob("checkpoint_*")) - {path, self.last_good}:
                old.unlink()
        except OSError as error:
            return f"could not write {path} ({error.strerror}); earlier checkpoints are kept."
        self.last_good = path
        return ""

    def busy(self) -> bool:
        if self.pending and self.pending.done():
            self.finish()
        return self.pending is not None

    def finish(self) -> None:
        if self.pending and (fault := self.pending.result()):
            self.job.log.warn(fault)
        self.pending = None


# ---- Settings --------------------------------------------------------------------------------------------------------
# A setting is used, refused or named in a warning. None is passed over in silence.


def knob_names(*scopes: str) -> list[str]:
    return [spec.name for spec in fields(Config) if spec.metadata["scope"] in scopes]


def base_knobs() -> Json:
    return {spec.name: spec.metadata["base"] for spec in fields(Config)}


def given_knobs(env: Mapping[str, str]) -> Json:
    given = {spec.name: parse_knob(spec, env[spec.name.upper()]) for spec in fields(Config) if spec.name.upper() in env}
    paths = matching(given, "*_path out_dir start_from")
    given |= {name: os.path.expanduser(given[name]) for name in paths}  # A shell leaves a quoted ~ as it is.
    return {name: value for name, value in given.items() if value != ""}


def resolve_knobs(env: Mapping[str, str], stored: Json | None) -> Json:
    base = base_knobs()
    given = given_knobs(env)
    saved: Json = {name: tuple(value) if isinstance(value, list) else value for name, value in (stored or {}).items()}
    shape = {name: saved.get(name, base[name]) for name in knob_names("model")} if stored else {}
    chosen: Json = base | (saved or {"recipe_edition": Config.recipe_edition}) | given
    values: Json = sized_recipe(chosen["recipe"], chosen["size"], chosen["recipe_edition"]) | saved | given | shape
    if "warmdown_iters" in given and "warmdown_frac" not in given:
        values["warmdown_frac"] = 0.0
    values = base | derived_defaults(base | values, values.get("compile")) | values
    for spec in fields(Config):
        check_knob(spec, values[spec.name])
    if "train_row_len" not in given and rows_give_way(values):
        values["train_row_len"] = 0
    return values | whole_rows(values)


def sized_recipe(name: str, size: str, edition: int) -> Json:
    recipe = RECIPES.get(name, {}) | {"recipe_edition": edition}
    if edition == 1:
        recipe |= FIRST_EDITION.get(name, {})
    if size != "tiny":
        return recipe
    full = base_knobs() | recipe
    return recipe | {knob: TINY[knob] for knob in TINY if full[knob]} | {"val_max_tokens": 8192, "compile": False}


def rows_give_way(values: Json) -> bool:
    """Whether the recipe's rows do not suit the batch that was asked for, and no schedule of lengths needs them."""
    row = values["train_row_len"]
    if not row or values["train_seq_schedule"] or values["recipe_edition"] == 1:
        return False
    mixed = values["num_gpus_long"] and values["train_seq_len_long"]
    return bool(mixed or row < values["train_seq_len"] or values["train_batch_tokens"] % (values["virtual_gpus"] * row))


def whole_rows(values: Json) -> Json:
    """For a batch that the shares cannot split: the most whole rows that it holds, and shares that suit those."""
    tokens = values["train_batch_tokens"]
    shares = values["virtual_gpus"]
    length = values["train_seq_len"]
    long = values["num_gpus_long"] if values["train_seq_len_long"] else 0
    row = values["train_row_len"] or length
    block = math.lcm(*[row] * (long < shares), *[values["train_seq_len_long"]] * (long > 0))
    if values["start_from"] or tokens % (shares * block) == 0 or tokens < length or long > shares:
        return {}  # It fits, or `check_config` will say what is wrong.
    if tokens < block:
        tokens -= tokens % length
        row_len = values["train_row_len"] and tokens
        return {"train_batch_tokens": tokens, "train_row_len": row_len, "virtual_gpus": 1, "num_gpus_long": 0}
    count = tokens // block
    fewer = count if long else math.gcd(count, shares)
    return {"train_batch_tokens": count * block, "virtual_gpus": fewer, "num_gpus_long": round(long * fewer / shares)}


def native_dtype() -> str:
    if torch.cuda.is_available():
        oldest = min(torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count()))
        return "bfloat16" if oldest >= (8, 0) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"


def derived_defaults(values: Json, compiles: bool | None) -> Json:
    """Defaults that follow the machine or another knob."""
    compiles = torch.cuda.is_available() and not values["compile_blocks"] if compiles is None else compiles
    is_short = 0 < values["max_wallclock_seconds"] <= 600 and not values["emulate_gpus"]
    return {
        "compile": compiles,
        "compute_dtype": native_dtype(),
        "run_id": f"{values['recipe']}{'_tiny' * (values['size'] == 'tiny')}_s{values['seed']}",
        "embed_wd": values["adam_wd"],
        "checkpoint_every_seconds": 0.0 if is_short else 300.0,
        "dist_timeout_seconds": 900.0 if compiles else 300.0,
    }


def parse_switch(text: str) -> bool:
    return {"0": False, "1": True, "false": False, "true": True}[text.lower()]


PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "bool": (parse_switch, "0 or 1"),
    "int": (int, "a whole number"),
    "float": (float, "a number"),
    "str": (str, "text"),
}


def parse_knob(spec: Field[Any], text: str) -> Any:
    """By the knob's annotation: a key of PARSERS, or a tuple of one."""
    setting = f"{spec.name.upper()}={text.strip()}"
    words = re.findall(r"\w+", str(spec.type))
    kinds = [word for word in words if word in PARSERS]
    need(kinds, f"{spec.name.upper()} is declared as {spec.type}; a knob is a {', '.join(PARSERS)} or a tuple of one.")
    parse, form = PARSERS[kinds[0]]
    is_list = words[0] in ("tuple", "list")
    try:
        return tuple(map(parse, text.replace(",", " ").split())) if is_list else parse(text.strip())
    except (KeyError, ValueError):
        raise UserError(f"{setting} must be {'a list such as 2,4,6' if is_list else form}.") from None


def check_config(cfg: Config) -> None:
    for spec in fields(cfg):
        check_knob(spec, getattr(cfg, spec.name))
    check_model(cfg)
    check_run(cfg)


def check_knob(spec: Field[Any], value: Any) -> None:
    low, high, choices = (spec.metadata[key] for key in ("low", "high", "choices"))
    setting = f"{spec.name.upper()}={value}"
    need(not choices or value in choices, f"{setting} must be one of {', '.join(choices)}.")
    if type(value) in (int, float):
        need(value >= low, f"{setting} must be at least {low}.")
        need(value <= high, f"{setting} must be at most {high}.")


def check_model(cfg: Config) -> None:
    need(cfg.model_dim % cfg.num_heads == 0, f"MODEL_DIM={cfg.model_dim} must divide by NUM_HEADS={cfg.num_heads}.")
    need(cfg.num_heads % cfg.num_kv_heads == 0, f"NUM_HEADS must divide by NUM_KV_HEADS={cfg.num_kv_heads}.")
    rotated = cfg.rope_dims or cfg._head_dim
    need(
        rotated % 2 == 0 and rotated <= cfg._head_dim,
        f"ROPE_DIMS ({rotated}) must be even and at most MODEL_DIM / NUM_HEADS = {cfg._head_dim}.",
    )
    need(cfg._mlp_dim, f"MLP_MULT={cfg.mlp_mult} leaves the MLP no width; raise it.")
    need(cfg.bigram_vocab_size != 1, "BIGRAM_VOCAB_SIZE must be 0 or at least 2.")
    gated = cfg.smear_gate_enabled or cfg.sparse_attn_gate_enabled
    need(not gated or cfg.gate_window <= cfg.model_dim, "GATE_WINDOW must be at most MODEL_DIM.")
    need(not cfg.num_loops or cfg.loop_start <= cfg.loop_end, "LOOP_START must be at most LOOP_END.")
    layers = {
        "WINDOW_ATTN_LAYERS": cfg.window_attn_layers if cfg.window_attn_size else (),
        "VE_LAYERS": cfg._value_layers,
        "LOOP_END": (cfg.loop_end,) if cfg.num_loops else (),
        "PARALLEL_START_LAYER": (cfg.parallel_start_layer,),
    }
    in_reach = all(0 <= layer < cfg.num_layers - 1 for layer in cfg.dense_sources)
    need(in_reach, f"DENSE_SOURCES must name layers before the last, which is {cfg.num_layers - 1}.")
    for name, indices in layers.items():
        for i in indices:
            need(0 <= i < cfg.num_layers, f"{name} names layer {i}, but NUM_LAYERS gives 0 to {cfg.num_layers - 1}.")


def length_schedule(cfg: Config) -> list[tuple[int, float]]:
    """TRAIN_SEQ_SCHEDULE as each length with the progress up to which it holds."""
    try:
        entries = [entry.split("@") for entry in cfg.train_seq_schedule]
        return [(int(length), float(until)) for length, until in entries]
    except ValueError:
        raise UserError("TRAIN_SEQ_SCHEDULE must be a list such as 1024@0.1,2048@0.7.") from None


def check_length(cfg: Config, length: int) -> None:
    longest = f"TRAIN_SEQ_LEN={cfg.train_seq_len}"
    need(1 < length <= cfg.train_seq_len, f"the schedule's length {length} must be from 2 to {longest}.")
    fits = cfg.train_row_len or cfg.train_seq_len % length == 0
    need(fits, f"the schedule's length {length} must divide {longest}, unless TRAIN_ROW_LEN is set.")


def check_lengths(cfg: Config) -> None:
    for length, _ in length_schedule(cfg):
        check_length(cfg, length)
    ends = [0, *(until for _, until in length_schedule(cfg))]
    rising = all(earlier < later <= 1 for earlier, later in itertools.pairwise(ends))
    need(rising, "in TRAIN_SEQ_SCHEDULE, the numbers after @ must rise from above 0 to at most 1.")
    if cfg.train_row_len:
        need(not (cfg.num_gpus_long and cfg.train_seq_len_long), "TRAIN_ROW_LEN needs NUM_GPUS_LONG=0.")
        need(cfg.train_row_len >= cfg.train_seq_len, "TRAIN_ROW_LEN must be 0, or at least TRAIN_SEQ_LEN.")


def check_run(cfg: Config) -> None:
    need("/" not in cfg.run_id and cfg.run_id not in (".", ".."), "RUN_ID must be a name; the folder is OUT_DIR.")
    for mode in (cfg.eval_mode, model_mode(cfg)):
        fault = EVALUATORS[mode].fault(cfg)
        need(not fault, fault)
    if chosen_corrections(cfg):
        splits = model_mode(cfg) == "sgd"
        need(not splits, "the mixer needs each document on one rank, and TTT_MODE=sgd splits them. Set TTT_MODE=lora.")
        need(min(cfg.mixer_learn_at, default=0) > 0, "MIXER_LEARN_AT must list counts of targets, each at least 1.")
    if cfg.start_from:
        return
    long = cfg.num_gpus_long if cfg.train_seq_len_long else 0
    need(long <= cfg.virtual_gpus, f"NUM_GPUS_LONG={long} must be at most VIRTUAL_GPUS={cfg.virtual_gpus}.")
    check_lengths(cfg)
    need(cfg.train_batch_tokens >= cfg.train_seq_len, "TRAIN_BATCH_TOKENS must be at least TRAIN_SEQ_LEN.")
    need(cfg.max_wallclock_seconds or not cfg.emulate_gpus, "EMULATE_GPUS needs MAX_WALLCLOCK_SECONDS above 0.")
    need(all(0 < ms < math.inf for ms in cfg.emulate_step_ms), "EMULATE_STEP_MS must list times above 0.")
    unit = cfg.virtual_gpus * math.lcm(*cfg._share_lengths)
    need(
        cfg.train_batch_tokens % unit == 0,
        f"TRAIN_BATCH_TOKENS={cfg.train_batch_tokens} must be a multiple of {unit}, so that each of the "
        f"VIRTUAL_GPUS={cfg.virtual_gpus} shares holds whole "
        + ("rows of TRAIN_ROW_LEN." if cfg.train_row_len else "sequences of TRAIN_SEQ_LEN and TRAIN_SEQ_LEN_LONG."),
    )
    need(
        cfg._loop_seconds > 0, f"GPTQ_RESERVE_MS={cfg.gptq_reserve_ms} leaves none of MAX_WALLCLOCK_SECONDS; lower it."
    )
    need(cfg.val_loss_every or not cfg.target_val_bpb, "TARGET_VAL_BPB needs VAL_LOSS_EVERY above 0.")


# Variables of the leaderboard's scripts that this one does not read, with what does their job here and the recipe
# that is nearest to the scripts which have them.
LINEAGE = {
    "CASEOPS_ENABLED": ("RECIPE=frontier", "frontier"),
    "*_CLIP_SIGMAS EMBED_BITS MATRIX_BITS COMPRESSOR LQER_* AWQ_*": ("EXPORT=trellis", "frontier"),
    "PHASED_TTT_* GLOBAL_TTT_*": ("TTT_ENABLED=1 TTT_MODE=lora", "frontier"),
    "TTT_EVAL_SEQ_LEN": ("EVAL_SEQ_LEN", ""),
    "GPTQ_RESERVE_SECONDS": ("GPTQ_RESERVE_MS", ""),
    "DATA_DIR MATCHED_FINEWEB_*": ("DATA_PATH", ""),
    "WINDOW_SIZE": ("WINDOW_ATTN_SIZE", "window"),
    "*SEQS_PER_GPU": ("TRAIN_SEQ_LEN_LONG and NUM_GPUS_LONG", "window"),
    "TTT_*_LORA TTT_SHORT_* TTT_MASK TTT_LOCAL_* TTT_LORA_EMA_* TTT_UPDATE_* TTT_WARM_* NGRAM_* TOKEN_ORDER *_BOOST "
    "TOKEN_THRESHOLD *_TAU *_LR_LATE ASYM_LOGIT_* GATED_ATTN_* SMEAR_GATE_BOS_* FUSED_CE_* ROPE_TRAIN_* ROPE_YARN "
    "TRAIN_SEQ_SCHEDULE_* SEQ_CHANGE_* EVAL_INCLUDE_TAIL VAL_BATCH_*": ("", ""),
}


def matching(names: Iterable[str], patterns: str) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split())]


def unread_variables(env: Mapping[str, str], recipe: str) -> Iterator[str]:
    """A warning for all that come from the leaderboard's scripts, and one for each that is nearly a knob's name."""
    knobs = [spec.name.upper() for spec in fields(Config)]
    unknown = sorted(set(env) - set(knobs))
    groups = []
    suggested = set()
    for patterns, (ours, nearest) in LINEAGE.items():
        if names := matching(unknown, patterns):
            unknown = [name for name in unknown if name not in names]
            groups.append(f"{', '.join(names)} ({f'here: {ours}' if ours else 'no equivalent'})")
            suggested.add(nearest)
    if groups:
        hints = [
            f" They suggest RECIPE={name}, but this run has {recipe}." for name in sorted(suggested - {"", recipe})
        ]
        yield f"these variables of other scripts are not read: {'; '.join(groups)}.{''.join(hints)}"
    for name in (name for name in unknown if "_" in name or name.isupper()):
        for match in difflib.get_close_matches(name.upper(), knobs, n=1, cutoff=0.87):
            yield f"{name} is not a knob and is ignored. Did you mean {match}?"


def why_inert(cfg: Config, name: str) -> str:
    """The first of a knob's `needs` that this run does not meet, in words; "" if it has an effect."""

    def unmet(condition: str) -> str:
        other, _, wanted = condition.lstrip("!").partition("=")
        value = getattr(cfg, other)
        if value == wanted if wanted else bool(value) != condition.startswith("!"):
            return ""
        words = {"start_from": " skips training", "warmdown_frac": " is set", "window_attn_layers": " is empty"}
        return other.upper() + words.get(other, f"={int(value) if isinstance(value, bool) else value}")

    needs = cfg.__dataclass_fields__[name].metadata["needs"].split()
    reasons = ([unmet(condition) for condition in either.split("|")] for either in needs)
    return next((" and ".join(words) for words in reasons if all(words)), "")


def as_variables(env: Mapping[str, str]) -> str:
    """The knobs among these, as a shell would take them."""
    return " ".join(f"{name.upper()}={shlex.quote(env[name.upper()].strip())}" for name in given_knobs(env))


def report_settings(env: Mapping[str, str], cfg: Config, log: Log) -> None:
    given = given_knobs(env)
    log(f"recipe:{cfg.recipe} overrides: {as_variables({**env, 'RECIPE': ''}) or 'none'}")
    for warning in unread_variables(env, cfg.recipe):
        log.warn(warning)
    groups: dict[str, list[str]] = {}
    for name, value in given.items():
        if value != getattr(cfg, name) and not cfg.start_from:
            log.warn(f"{name.upper()}={value} is run as {getattr(cfg, name)}, so that a step holds whole rows.")
        elif value != getattr(cfg, name):
            groups.setdefault("START_FROM's file sets the model", []).append(name)
        elif value and (reason := why_inert(cfg, name)):  # To turn off is no mistake.
            groups.setdefault(reason, []).append(name)
    for reason, names in groups.items():
        log.warn(f"{', '.join(names).upper()} {'has' if len(names) == 1 else 'have'} no effect, since {reason}.")


def usage() -> str:
    lines = [
        "usage: [NAME=value ...] python train_gpt.py, or the same with torchrun --standalone --nproc_per_node=8",
        "",
        "Trains a GPT against a wall clock, exports it under a byte cap, and scores the export.",
        f"RECIPE picks the defaults ({', '.join(RECIPES)}), and other variables override them. These are window's:",
        "",
    ]
    declared = re.findall(r"(?:# (.*\.)\n)?    (\w+): .*_knob\(.*\)(?:  # (.*))?\n", SOURCE.decode())
    comments = {name: beside or above for above, name, beside in declared}
    for name, value in asdict(Config()).items():
        shown = ",".join(map(str, value)) if isinstance(value, tuple) else "" if value is None else value
        lines.append(f"  {f'{name.upper()}={shown}':36} {comments.get(name, '')}".rstrip())
    return "\n".join(lines)


# ---- Rehearsal -------------------------------------------------------------------------------------------------------
# What would fail after training, or make its score false, must show before the paid minutes. All of this runs on
# random tokens, at the run's own settings.

LEAK_TOLERANCE = 1e-3  # Nats. With equal shapes a sound model repeats its losses to the bit.
GRADIENT_TOLERANCE = 0.02  # Relative error of a tensor's gradient, beyond that of rounding.
PROBE_STEPS = 4  # A weight behind two that start at zero gets its first gradient in the third step.


def randomise(model: GPT, seed: int, only_training: bool = False, tables: float = 1) -> None:
    """A fresh model's zeros would hide any fault, so give every weight an effect. Large tables give sharp logits."""
    generator = torch.Generator(model.rotation.device).manual_seed(seed)
    for declared in declarations(model, model.cfg).values():
        weight = declared.weight.detach()
        if weight.is_floating_point() and (declared.training_only or not only_training):
            noise = torch.randn(weight.shape, generator=generator, device=weight.device)
            noise *= tables if declared.role in ("table", "head") else 1
            is_matrix = weight.ndim > 1 and declared.role != "scalar"
            weight.copy_(noise / weight.size(-1) ** 0.5 if is_matrix else weight + 0.3 * noise)


def largest_gap(first: Tensor, second: Tensor) -> float:
    return (first - second).masked_fill(first == second, 0).abs().nan_to_num(math.inf).max().item()


def probe_batch(model: GPT, seed: int = 0) -> Batch:
    """Two short rows of random tokens, each with a document's start in its middle."""
    length = min(64, model.cfg.train_seq_len)
    tokens = np.random.default_rng(seed).integers(model.cfg.vocab_size, size=2 * length + 1)
    tokens[length // 2 :: length] = max(0, model.bos_id)
    return make_batch(*cut_sequences(tokens[None], length), model.mask_id, model.rotation.device)


@torch.no_grad()
def probe_determinism(job: Job, model: GPT) -> None:
    batch = probe_batch(model)
    before = token_losses(model, batch, Pass())
    need(before.isfinite().all(), "the loss is not finite on random weights. Look at the model.")
    randomise(model, seed=1, only_training=True)
    need(
        job.world.largest(largest_gap(token_losses(model, batch, Pass()), before)) <= LEAK_TOLERANCE,
        "scoring the same text twice gave other losses. Dropout, other noise, anything that learns from its inputs "
        "and weights that are declared training_only must be under `if self.training`.",
    )


@torch.no_grad()
def probe_normalisation(job: Job, model: GPT) -> None:
    """Score every possible target after one text. A CPU takes a thousand, and the model's word for the rest."""
    cfg = job.cfg
    ids = np.random.default_rng(0).permutation(cfg.vocab_size)
    text = np.array([max(0, model.bos_id), ids[0], ids[-1], ids[0]])
    ids = np.unique(np.r_[text, ids[: None if job.world.device.type == "cuda" else 1024]])
    excess = torch.zeros(len(text), device=job.world.device)
    gap = 0.0
    for some in np.array_split(ids, math.ceil(len(ids) / 1024)):
        inputs, targets = np.broadcast_arrays(text, some[:, None])
        batch = make_batch(inputs, targets, model.mask_id, job.world.device)
        logits = softcap(forward_pass(model, batch.inputs, batch.bounds, Pass()).logits, cfg.logit_softcap)
        true = logits.log_softmax(2).gather(2, batch.targets[..., None])[..., 0]
        scored = -token_losses(model, batch, Pass())
        excess += (scored.exp() - true.exp()).sum(0)
        gap = max(gap, largest_gap(scored, true))
    worst = max(excess.cpu().tolist(), key=abs)
    need(
        job.world.largest(gap) <= LEAK_TOLERANCE,
        f"`token_losses` is up to {gap:.2g} nats off the model's own distribution, and its probabilities sum to "
        f"{1 + worst:.3f}, so the score would be false. A weighted, clipped or extra loss "
        "belongs in `training_loss`. A better prediction belongs in `forward_pass`, which cannot see the target.",
    )


@torch.no_grad()
def documents_are_apart(model: GPT) -> bool:
    """Whether a document's losses stay as they are when the one before it changes, as DOC_MASK promises."""
    batch = probe_batch(model)
    middle = batch.inputs.size(1) // 2
    inputs = batch.inputs.clone()
    inputs[:, :middle] = inputs[:, :middle].flip(0)
    before, after = (token_losses(model, batch._replace(inputs=ids), Pass()) for ids in (batch.inputs, inputs))
    return largest_gap(before[:, middle:], after[:, middle:]) <= LEAK_TOLERANCE


class Recorder(Scorecard):
    """Also keeps the distribution that each target was scored by."""

    def __init__(self, tokens: np.ndarray, world: World, stages: Stages | None = None) -> None:
        super().__init__(tokens, world, stages)
        self.parts: list[tuple[np.ndarray, Tensor]] = []

    def add_distributions(self, log_probs: Tensor, rows: np.ndarray, positions: np.ndarray) -> None:
        self.parts.append((positions, log_probs[self.world.upload(rows)]))
        super().add_distributions(log_probs, rows, positions)

    def look_up(self, log_q: Tensor, positions: np.ndarray) -> None:
        self.parts.append((positions, log_q))
        super().look_up(log_q, positions)

    def distributions(self, vocab_size: int) -> Tensor:
        whole = self.nats.new_zeros(len(self.nats), vocab_size)
        for positions, log_probs in self.parts:
            whole[self.world.upload(positions)] = log_probs.detach()
        self.world.sum(whole)
        return whole


def traced_distributions(job: Job, model: GPT, tokens: np.ndarray) -> Tensor:
    """At each position, the final evaluation's distribution of the next token."""
    return filled_scorecard(job, model, tokens, final_mode(job.cfg), Recorder).distributions(job.cfg.vocab_size)


def traced_losses(job: Job, model: GPT, tokens: np.ndarray) -> Tensor:
    """At each position, the plain evaluation's loss of its own token."""
    return F.pad(target_losses(job, model, tokens, "plain"), (1, 0))


def first_entries(job: Job, model: GPT, tokens: np.ndarray) -> list[int]:
    """The first position of each batch that the final evaluation enters. It may have learned just before."""
    parts = filled_scorecard(job, model, tokens, final_mode(job.cfg), Recorder).parts
    return sorted(set(itertools.chain(*job.world.gather_objects([int(positions[0]) for positions, _ in parts]))))


def traced(trace: Callable[..., Any], job: Job, model: GPT, *arguments: Any) -> Any:
    """What an evaluation gives, with the model left as it was, although the evaluation may train it."""
    weights = copied_to(job.world.device, weights_of(model))
    job.world.seed(0)
    rows = trace(job, model, *arguments)
    set_weights(weights_of(model), weights)
    return rows


def beyond_noise(gap: float, first: Tensor, again: Callable[[], Tensor]) -> float:
    """A GPU's gradients differ a little from one run to the next, and so does whatever learns from them."""
    return gap - 4 * largest_gap(again(), first) if gap > LEAK_TOLERANCE and not first.is_cpu else gap


def measure_leak(job: Job, model: GPT, trace: Any, tokens: np.ndarray, other: np.ndarray, cuts: Iterable[int]) -> float:
    """How far the rows of a trace up to a cut move, when the tokens after it become the other text's."""
    rows_of = functools.partial(traced, trace, job, model)
    before = rows_of(tokens)
    moved = ((rows_of(np.r_[tokens[: t + 1], other[t + 1 :]])[: t + 1], before[: t + 1]) for t in cuts)
    return beyond_noise(max(itertools.starmap(largest_gap, moved)), before, lambda: rows_of(tokens))


def measure_detour(job: Job, model: GPT, tokens: np.ndarray) -> float:
    """How far the final evaluation's losses are from those of the distributions that it gives when asked."""
    true = -traced(traced_distributions, job, model, tokens).log_softmax(1)
    losses = functools.partial(traced, target_losses, job, model, tokens, final_mode(job.cfg))
    entered = losses()
    gap = largest_gap(entered, true.gather(1, job.world.upload(tokens[1:, None]))[:, 0])
    return beyond_noise(gap, entered, losses)


def in_float32(job: Job, model: GPT) -> tuple[Job, GPT] | None:
    """The same model, eager and plain, unless it cannot run so."""
    job = with_kernels(with_knobs(job, compile=False, compute_dtype="float32", attention="chunked"), [])
    twin = build_model(job, model.bos_id).eval()
    twin.routes = model.routes
    set_weights(weights_of(twin), weights_of(model))
    with suppress(Exception):
        token_losses(twin, probe_batch(twin), Pass())
        return job, twin
    return None


def refuse_gap(job: Job, model: GPT, measure: Callable[..., float], arguments: Sequence[Any], message: str) -> None:
    gap = measure(job, model, *arguments)
    if gap > LEAK_TOLERANCE and job.cfg.compute_dtype != "float32" and (exact := in_float32(job, model)):
        gap = measure(*exact, *arguments)  # Where later tokens change a product's shape, they change its rounding.
    need(gap <= LEAK_TOLERANCE, message.format(gap))


def without_kernels(model: GPT) -> GPT:
    """With the same weights. Each kernel would be compiled again for a probe's shapes, but the loss is no such one."""
    plain = copy.copy(model)
    plain.ops = PLAIN._replace(loss=model.ops.loss)
    return plain


def in_miniature(job: Job) -> Job:
    """The same evaluation, eager, with windows and chunks that a hundred tokens fill, at rates that soon show."""
    length = min(24, job.cfg.eval_seq_len)
    job = with_knobs(job, eval_seq_len=length, eval_stride=min(8, length), ttt_chunk_size=min(16, length))
    job = with_knobs(job, ttt_chunk_tokens=32, ttt_batch_size=2, ttt_lr=0.01, ttt_lora_lr=1e-3)
    return with_knobs(job, mixer_learn_at=(1,), mixer_steps=1, mixer_lr=2.0, compile=False)


def probe_causality(job: Job, model: GPT, longest: int) -> None:
    """The plain evaluation at its real length, and then the whole final one in miniature."""
    cfg = job.cfg
    mode = final_mode(cfg)
    rng = np.random.default_rng(0)
    job = replace(with_knobs(job, max_eval_seconds=0), log=Log(silent=True))
    leak = (
        "the model is not causal: in the %s evaluation, changing later tokens moved an earlier prediction by {:.2g} "
        "nats. It can see what it is to predict, so its score would be false. Look for %sa shift in the wrong "
        "direction, a convolution that is padded on both sides, or a mean over positions or rows."
    )
    count = min(cfg.eval_seq_len, longest) + 1
    texts = [random_tokens(cfg, model.bos_id, count, documents) for documents in (1, 2)]
    cuts = rng.integers(count, size=3)  # A leak inside a block of positions misses a cut at its edge.
    refuse_gap(job, model, measure_leak, (traced_losses, *texts, cuts), leak % ("plain", ""))

    job = in_miniature(job)
    model = without_kernels(model)
    few = rng.permutation(np.setdiff1d(range(cfg.vocab_size), model.bos_id))[:20]  # So that contexts recur.
    picks = rng.integers(len(few), size=97)
    tokens = few[picks]
    other = few[(picks + 1) % len(few)]
    tokens[::32] = other[::32] = max(0, model.bos_id)
    edges = traced(first_entries, job, model, tokens)
    advice = "learning from a target before it is scored, a lookup that reaches one position too far, "
    test = traced_distributions, tokens, other, [13, 41, *edges[1:][:3]]
    refuse_gap(job, model, measure_leak, test, leak % (mode, advice))
    detour = (
        f"the {mode} evaluation enters losses that are up to {{:.2g}} nats off its own distributions, so the score "
        "would be false. Look for a choice by the target, such as the lower of two losses. Mix distributions instead."
    )
    refuse_gap(job, model, measure_detour, [tokens], detour)


def dead_weights(trainer: Trainer) -> list[str]:
    """Those that get no gradient in a few steps from the start. It leaves the model changed."""
    model = trainer.model
    batch = probe_batch(model)
    declared = declarations(model, model.cfg).items()
    dead = {name: d.weight for name, d in declared if d.weight.requires_grad and d.weight.numel() and not d.may_idle}
    for _, plan in itertools.product(range(PROBE_STEPS), probed_plans(trainer.job.cfg)):
        if dead:
            trainer.backward([batch], plan)
            dead = {name: weight for name, weight in dead.items() if weight.grad is None or not weight.grad.any()}
            for weight, gradient in zip(weights_of(model).values(), gradients(model.parameters())):
                weight.sub_(0.01 * gradient.sign())
            model.zero_grad()
    return list(dead)


def contents(value: Any, path: str = "", within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every tensor and number that this script's objects and torch's modules hold, by its path."""
    parts: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, (Tensor, int, float)):
        yield re.sub(r"\._(modules|parameters|buffers)\b", "", path)[1:], value
    elif isinstance(value, (dict, list, tuple, deque)):
        parts = value.items() if isinstance(value, dict) else enumerate(value)
    elif isinstance(value, nn.Module) or (type(value).__module__ == __name__ and not isinstance(value, (Job, Config))):
        passed_over = {"training", "qat", "routes", *getattr(value, "scratch", ())}
        parts = [item for item in getattr(value, "__dict__", {}).items() if item[0] not in passed_over]
    for key, part in parts if id(value) not in within else ():
        yield from contents(part, f"{path}.{key}", (*within, id(value)))


def lost_state(whole: Any, rebuilt: Any) -> str:
    """The first few tensors and numbers that the one has and the other lacks."""
    kept = dict(contents(rebuilt))

    def same(path: str, value: Any) -> bool:
        ours, theirs = torch.as_tensor(value), torch.as_tensor(kept.get(path, ()))
        return ours.shape == theirs.shape and torch.equal(ours.nan_to_num(), theirs.to(ours.device).nan_to_num())

    return ", ".join(itertools.islice((path for path, value in contents(whole) if not same(path, value)), 3))


@torch.no_grad()
def reload_fault(trainer: Trainer, scorer: GPT, plan: Plan) -> str:
    """How the model that trained differs from the one that is rebuilt from what would be saved, or ""."""
    trained = trainer.model
    trainer.qat[0].zero_()
    set_weights(weights_of(scorer), weights_of(trained))
    how = Pass(looped=plan.looped)
    gap = largest_gap(*(token_losses(model.eval(), probe_batch(model), how) for model in (trained, scorer)))
    trained.train()
    if trainer.job.world.largest(gap) <= LEAK_TOLERANCE / 10:
        return ""
    return (
        f"the model that is saved is not the one that trains: it lacks {lost_state(trained, scorer) or 'some state'}. "
        "Make a value that changes nn.Parameter(..., requires_grad=False), and a switch a `Scheduled`."
    )


def probe_training(run: Run, scorer: GPT) -> dict[str, bool]:
    """A few eager steps, from the first plan to the last. Then: does each kind of file hold all that they changed?"""
    job = uncompiled(run.job)
    trainer = Trainer(job, without_kernels(run.fresh_model()))
    if dead := max(job.world.gather_objects(dead_weights(trainer))):
        job.log.warn(f"no gradient reaches {', '.join(dead)} in {PROBE_STEPS} steps. Unused, or zero times zero?")
    randomise(trainer.model, seed=0)
    first, *_, last = probed_plans(job.cfg)
    for plan in (first, last):
        trainer.backward([probe_batch(trainer.model, job.world.rank)], plan)
        trainer.update(plan._replace(lr_scale=0.0))
    fault = reload_fault(trainer, scorer, last)
    need(not fault, fault)
    resumed = Trainer(job, run.fresh_model())
    restore(resumed, checkpoint_state(trainer))
    if lost := max(job.world.gather_objects(lost_state(trainer, resumed))):
        job.log.warn(
            f"a checkpoint would lack {lost}, so a resumed run would differ. Keep an optimiser's in its `state`, "
            "and the model's in a parameter with requires_grad=False."
        )
    return {"gradients": not dead, "reload": True, "checkpoint": not lost}


def check_weights(job: Job, model: GPT) -> None:
    """Only parameters are saved, so a buffer must follow from the settings."""
    persistent = model.state_dict()
    rebuilt = dict(GPT(model.cfg).named_buffers())
    for name, buffer in model.named_buffers():
        need(
            name not in persistent and torch.equal(buffer.cpu(), rebuilt[name]),
            f"the buffer {name} would not be saved. Make it a parameter, or a constant with persistent=False.",
        )
    small = {name: d.weight for name, d in declarations(model, model.cfg).items() if d.role == "scalar"}
    for name, weight in small.items():
        need(weight.is_floating_point(), f"{name} is not of floats, and could not be saved. Make it a constant buffer.")
    if large := [name for name, w in small.items() if sum(n >= 32 for n in w.shape) > 1 and not hasattr(w, "declared")]:
        job.log.warn(f"{', '.join(large[:3])} will train under AdamW and take 16 bits a weight. `declare` its role.")


def nudged(weights: Weights, strength: float, seed: int, relative: bool = False) -> Weights:
    """With noise that is in proportion to each value, or else large enough to give every weight an effect."""
    result = {}
    for index, (name, weight) in enumerate(weights.items()):
        generator = torch.Generator(weight.device).manual_seed(2**16 * seed + index)
        noise = strength * torch.randn(weight.shape, generator=generator, device=weight.device)
        size = weight if relative else weight.size(-1) ** -0.5 if weight.ndim > 1 else 1
        result[name] = weight + size * noise
    return result


def random_batches(trainer: Trainer, plan: Plan, document_length: int = 1000) -> list[Batch]:
    cfg = trainer.job.cfg
    count = plan.batch_tokens
    tokens = random_tokens(cfg, trainer.model.bos_id, count + 1, count // document_length)
    return trainer.batches(tokens[None], plan)


def loss_and_gradients(trainer: Trainer, weights: Weights, batch: Batch, plan: Plan) -> Weights:
    model = trainer.model
    set_weights(weights_of(model), weights)
    found = {"the loss": trainer.backward([batch], plan), **dict(zip(weights, gradients(model.parameters())))}
    model.zero_grad()
    return found


def wrong_results(tuned: Trainer, plain: Trainer, weights: Weights, batch: Batch, plan: Plan) -> list[str]:
    """Those that differ by more than rounding or dropout explains. The plain model, run twice, shows what they do."""
    got = loss_and_gradients(tuned, weights, batch, plan)
    wanted = loss_and_gradients(plain, weights, batch, plan)
    again = loss_and_gradients(plain, nudged(weights, 2**-12, 0, relative=True), batch, plan)
    wrong = []
    for name, value in wanted.items():
        tolerance = GRADIENT_TOLERANCE / 10 if name == "the loss" else GRADIENT_TOLERANCE
        margin = 2 + 6 / max(1, value.numel()) ** 0.5  # One sample says little of a small tensor's noise.
        allowed = tolerance * value.norm() + margin * (again[name] - value).norm()
        is_lost = value.any() and not got[name].any()
        if value.isfinite().all() and (is_lost or not (got[name] - value).norm() <= allowed):
            wrong.append(name)
    return wrong


def wrong_gradients(job: Job, initial: Weights, bos_id: int) -> list[str]:
    """What this job's form of the model gets wrong on any rank, in any graph, on a whole microbatch."""
    cfg = job.cfg
    # Uncompiled, such a microbatch fits a GPU only if its blocks are run again.
    eager = with_knobs(uncompiled(job), recompute=cfg.recompute or job.world.device.type == "cuda")
    tuned, plain = (Trainer(form, build_model(form, bos_id)) for form in (job, with_kernels(eager, [])))
    wrong: list[str] = []
    for plan in probed_plans(cfg):
        for batch in {batch.inputs.shape: batch for batch in random_batches(tuned, plan)}.values():
            suspects = ["the loss", *initial]
            for seed in range(1, 5):  # Chance does not strike one tensor every time.
                if suspects:
                    # Near the first values: far from them a deep model is chaotic, and rounding would hide any fault.
                    weights = nudged(initial, 0.1, seed)
                    suspects = [name for name in wrong_results(tuned, plain, weights, batch, plan) if name in suspects]
            wrong += suspects
    return list(dict.fromkeys(itertools.chain(*job.world.gather_objects(wrong))))


def slower_forms(job: Job, wrong_in: Callable[[Job], list[str]]) -> Iterator[tuple[str, Job]]:
    """The forms to fall back on, fastest first, each with the part that it does without."""
    cfg = job.cfg
    kernels = named_kernels(cfg)
    eager = fit_microbatch(uncompiled(job), cfg.micro_batch_tokens)

    def fails_alone(name: str) -> bool:
        faults = job.world.gather_objects(probe_kernel(name, cfg, job.world.device, cfg._compiles))
        return any(faults) or bool(wrong_in(with_kernels(eager, [name])))

    faulty = [name for name in kernels if fails_alone(name)]
    sound = [name for name in kernels if name not in faulty]
    if faulty:
        yield f"the {' and the '.join(faulty)} kernel", with_kernels(job, sound)
    if sound:
        yield "the kernels", with_kernels(job, [])
    yield "torch.compile", with_kernels(eager, sound)
    yield "torch.compile and the kernels", with_kernels(eager, [])


def is_tuned(cfg: Config) -> bool:
    return cfg._compiles or bool(named_kernels(cfg))


def check_tuned_form(run: Run) -> bool:
    """Whether the model, compiled and with its kernels, is the plain one. If not, the run takes a form that is."""
    initial = {name: weight.to(run.job.world.device) for name, weight in run.initial.items()}

    def wrong_in(job: Job) -> list[str]:
        return wrong_gradients(job, initial, run.scorer.bos_id) if is_tuned(job.cfg) else []

    if not (wrong := wrong_in(run.job)):
        return True
    torch.compiler.reset()  # The other forms need room for their graphs.
    part, job = next((part, job) for part, job in slower_forms(run.job, wrong_in) if not wrong_in(job))
    others = f" and {len(wrong) - 3} more" if len(wrong) > 3 else ""
    job.log.caution(
        f"the tuned model differs from the plain one in the loss or the gradients ({', '.join(wrong[:3])}{others}). "
        f"They agree without {part}, so this run goes on that way, more slowly."
    )
    job.log(f"kernels:{job.cfg.kernels}")
    job.log(f"config:{json.dumps(asdict(job.cfg))}", console=False)
    run.job = job
    run.scorer.ops = chosen_operations(job.cfg)
    return False


def time_calibration(job: Job, model: GPT) -> tuple[Curvature, float]:
    """The curvature of one microbatch, and its seconds on the slowest rank."""
    cfg = job.cfg
    world = job.world
    block = random_tokens(cfg, model.bos_id, block_length(cfg) + 1, block_length(cfg) // 1024)
    batch = make_batch(*next(calibration_batches(cfg, itertools.repeat(block[None]))), model.mask_id, world.device)
    for _ in range(2):  # The first pass loads kernels, which the real one will find loaded.
        start = world.now()
        curvature = measure_curvature(model, [batch], cfg.export)
        seconds = world.now() - start
    return curvature, world.largest(seconds)


def probe_export(job: Job, model: GPT, curvature: Curvature) -> None:
    """Write every tensor to a file and read it back. A corner stands for a matrix, which is quick."""
    levels = export_levels(model)
    side = 16
    weights = saved_weights(model)
    weights |= {name: w.flatten(0, -2)[:side, :side].contiguous() for name, w in weights.items() if levels[name]}
    corners = {name: [x[(slice(side),) * x.ndim] for x in sides] for name, sides in curvature.items()}
    alone = Job(job.cfg, World(job.world.device), Log(silent=True))
    artifact, _ = Exporter(alone, weights, levels, corners, {}).export(2**40)
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(Path(folder, "model.bin"), artifact)
        read_artifact(Path(folder, "model.bin"))  # It checks the values against those that were written.


def project_evaluation(job: Job, model: GPT, val: np.ndarray, mode: str) -> float:
    """Score random tokens, which also compiles the mode. Returns the seconds that it should take on `val`."""
    cfg = job.cfg
    quiet = Job(replace(cfg, max_eval_seconds=0, mixer_learn_at=(1,)), job.world, Log(silent=True))
    evaluator = evaluator_for(job, model, mode)
    tokens = evaluator.rehearsal_tokens()
    real = None
    if mode in CORRECTIONS:
        real = CorrectedStages(evaluator, val, chosen_corrections(cfg).values())  # Held, so that its memory counts.
        tokens = np.r_[random_tokens(cfg, model.bos_id, UNMARKED_SPAN, 0), max(model.bos_id, 0), tokens[1:]]
    if cfg.compile:
        target_losses(quiet, model, tokens, mode)
    else:
        tokens = tokens[: len(val)]
    start = job.world.now()
    rehearsed = filled_scorecard(quiet, model, tokens, mode).stages
    seconds = job.world.now() - start
    if real is None:
        return seconds * evaluator.work(val) / evaluator.work(tokens)

    def work(text: np.ndarray, stages: Stages) -> float:
        timed_batch = evaluator.frozen.rows * evaluator.frozen.length
        return timed_batch + sum(evaluator.work(text[stage.start : stage.stop + 1]) for stage in stages.ranges)

    # The model's time follows its work, the mixing the targets, and the learning the steps.
    setup, mixing, learning = rehearsed.seconds.values()
    seconds = (seconds - setup - mixing - learning) * work(val, real) / work(tokens, rehearsed)
    mixing *= real.own_targets / max(1, rehearsed.mixed)
    learning *= real.planned_steps / max(1, rehearsed.steps)
    return seconds + real.seconds["setup"] + mixing + learning


def rehearse_evaluation(job: Job, model: GPT, val: np.ndarray) -> None:
    cfg = job.cfg
    probe_causality(job, model, len(val))
    projected = {}
    for mode in reported_modes(cfg) if cfg.stop_after == "score" else ["plain"]:
        try:
            projected[mode] = project_evaluation(job, model, val, mode)
        except (MemoryError, RuntimeError) as error:
            advice = "Lower MIXER_CANDIDATES, MIXER_STEPS or MICRO_BATCH_TOKENS, or set MIXER_STORE=0."
            need(not (mode in CORRECTIONS and is_out_of_memory(error)), f"the mixer would run out of memory. {advice}")
            raise
    job.log("projected_eval_seconds: " + " ".join(f"{name}:{seconds:.0f}" for name, seconds in projected.items()))
    if projected[mode] > (eval_limit(job) or math.inf):
        remedy = "It will stop adapting and mixing early. Lower MIXER_CANDIDATES"
        job.log.warn(
            f"the {mode} evaluation needs about {projected[mode]:.0f} s here, over MAX_EVAL_SECONDS="
            f"{cfg.max_eval_seconds:g}. {remedy if mode in CORRECTIONS else EVALUATORS[mode].remedy}, or use more GPUs."
        )


def probe_model(run: Run, trains: bool) -> dict[str, bool]:
    """The probes that need no compiler, so that they answer in seconds."""
    job = run.job
    scorer = without_kernels(run.scorer)
    probes = dict.fromkeys(["causality", "determinism", "normalisation"], True)
    check_weights(job, scorer)
    randomise(scorer, seed=0, tables=6)  # A clipped loss shows only where the model is sure and wrong.
    probe_determinism(job, scorer)
    probe_normalisation(job, scorer)
    if trains:
        probes |= probe_training(run, scorer)
    randomise(scorer, seed=0)
    if job.cfg.doc_mask:
        probes["documents"] = all(job.world.gather_objects(documents_are_apart(scorer)))
        if not probes["documents"]:
            job.log.warn(
                "under DOC_MASK=1, one document moves the next one's losses, so training and the evaluation give a "
                "token other contexts. Stop what mixes tokens at `context.document_start`, as `previous` does."
            )
    return probes


class Rehearsal(NamedTuple):
    probes: dict[str, bool]  # By name, whether each passed. One that would make the score false stops the run.
    microbatch_seconds: float  # Of calibration.
    grid_seconds: float  # Of the search for late QAT's grid.


def rehearse(run: Run, trains: bool, exports: bool) -> Rehearsal:
    log = run.job.log
    if trains and not run.folder.notes["resumes"]:
        run.loader.take((0, 0), 1)  # A bad shard shows before any compile.
    with log.timed("probes"):
        probes = probe_model(run, trains)
    if trains and is_tuned(run.job.cfg):
        with log.timed("gradient_check"):  # This compiles the training graphs.
            probes["tuned_form"] = check_tuned_form(run)
    job = run.job
    cfg = run.job.cfg
    microbatch_seconds = grid_seconds = 0.0
    with log.timed("rehearsal"):
        if exports:
            curvature, microbatch_seconds = time_calibration(job, run.scorer) if cfg._calibrates else ({}, 0.0)
            probe_export(job, run.scorer, curvature)
            probes["export"] = True
        if trains and cfg._late_qat and cfg.max_wallclock_seconds and not cfg.emulate_gpus:
            start = job.world.now()
            run.find_grid(weights_of(run.scorer))
            grid_seconds = job.world.largest(job.world.now() - start)
        rehearse_evaluation(job, run.scorer, run.data.val)
        words = {name: "ok" if ok else "dead" if name == "gradients" else "failed" for name, ok in probes.items()}
        log("probes: " + " ".join(f"{name}:{word}" for name, word in words.items()))
    if not trains:
        log.mark("start")
    return Rehearsal(probes, microbatch_seconds, grid_seconds)


def graph_of(plan: Plan) -> tuple[Any, ...]:
    """Equal for the steps of one phase."""
    return tuple(value for value in plan._replace(qat=False, swa=False) if not isinstance(value, float))


def schedule_phases(cfg: Config, samples: int = 1000) -> dict[Plan, float]:
    """The first plan that needs each training graph, and that graph's share of the run."""
    firsts: dict[tuple[Any, ...], Plan] = {}
    shares: dict[Plan, float] = {}
    for sample in range(samples):
        progress = sample / samples
        seconds = progress * cfg._loop_seconds if cfg.max_wallclock_seconds else 0.0
        plan = plan_step(cfg, int(progress * cfg.iterations), seconds)
        first = firsts.setdefault(graph_of(plan), plan)
        shares[first] = shares.get(first, 0) + 1 / samples
    return shares


def probed_plans(cfg: Config) -> list[Plan]:
    """A plan for each graph, and the run's last, which has every late switch on."""
    last = plan_step(cfg, max(0, cfg.iterations - 1), 0.999 * cfg._loop_seconds if cfg.max_wallclock_seconds else 0)
    return [*schedule_phases(cfg), last]


def plan_graphs(job: Job) -> None:
    """Raise the compiler's limit on graphs a function, past which it is an error, to what this run will need."""
    cfg = job.cfg
    spare = 8
    phases = () if cfg.start_from else schedule_phases(cfg)
    training = sum(len({at.shape for at in step_layout(job, plan.seq_len, plan.batch_tokens)[1]}) for plan in phases)
    scoring = Plain.graphs + EVALUATORS[model_mode(cfg)].graphs + 1
    training *= cfg.num_layers if cfg.compile_blocks else 1  # At worst no two blocks are alike.
    torch._dynamo.config.recompile_limit = 2 * (training + scoring + 1) + spare


def graphs_compiled() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def warm_up(trainer: Trainer) -> float | None:
    """Take throwaway steps through every graph, then put everything back. Returns a step's mean seconds, if seen."""
    cfg = trainer.job.cfg
    world = trainer.job.world
    model = trainer.model
    initial = copied_to(world.device, weights_of(model) | dict(model.named_buffers()))
    phases = schedule_phases(cfg)
    for plan in phases:
        step_layout(trainer.job, plan.seq_len, plan.batch_tokens)  # A fault must show now, even with no steps.
    rounds = list(itertools.product(phases, range(max(cfg.warmup_steps, 2 * cfg._compiles))))
    fastest = dict.fromkeys(phases, math.inf)
    for done, (plan, turn) in enumerate(rounds):
        batches = random_batches(trainer, plan, (500, 1000, 2000)[turn % 3])  # Bounds come in several lengths.
        start = world.now()
        trainer.backward(batches, plan)
        trainer.update(plan._replace(swa=cfg.swa_enabled and cfg.swa_every > 0))
        fastest[plan] = min(fastest[plan], world.now() - start)
        trainer.job.log.progress("warm-up", (done + 1) / len(rounds))
    set_weights(weights_of(model) | dict(model.named_buffers()), initial)
    trainer.reset()
    return 1 / sum(share / max(1e-6, fastest[plan]) for plan, share in phases.items()) if rounds else None


UPDATE_MS = 3.0  # What 8 H100s are predicted to spend on a step's update and collectives,
CALIBRATION_SECONDS = 0.05  # and a guess at their time for a microbatch of calibration.


def on_h100s(world: World) -> bool:
    """The challenge's kind. Those for PCIe slots are slower."""
    name = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else ""
    return all(world.gather_objects(bool(re.search(r"H100(?!.*(PCIe|NVL))", name))))


def check_emulation(job: Job) -> None:
    cfg = job.cfg
    count = len(schedule_phases(cfg))
    can_measure = on_h100s(job.world) and cfg.compile
    need(
        len(cfg.emulate_step_ms) == count or (can_measure and not cfg.emulate_step_ms),
        f"EMULATE_GPUS needs a step's time in each of this run's {count} phase(s), and only a compiled run on an H100 "
        "can measure them. List them in EMULATE_STEP_MS, or use ./run.sh, which gets them from tests/h100/estimate.",
    )


def measure_prices(trainer: Trainer, loader: Loader) -> list[float]:
    """Each phase's milliseconds on EMULATE_GPUS of this card: its slowest share of a real step, and the update."""
    job = trainer.job
    world = job.world
    prices = []
    for plan in schedule_phases(job.cfg):
        blocks, _ = loader.take((0, 0), plan.batch_tokens // loader.block)
        times = []
        for rank in range(job.cfg.emulate_gpus):
            other = replace(job, world=World(world.device, rank, job.cfg.emulate_gpus))
            batches = rank_batches(other, blocks, plan, trainer.model.mask_id)
            marks = []
            for _ in range(5):  # Back to back, so that the host is ahead, as it is in a run.
                trainer.backward(batches, plan)
                trainer.model.zero_grad()
                marks.append(world.stamp())
            world.now()
            times.append(statistics.median(itertools.starmap(seconds_between, itertools.pairwise(marks))))
        prices.append(1000 * max(times) + UPDATE_MS)
    return world.gather_numbers(*prices).mean(0).round(2).tolist()


def with_prices(run: Run, trainer: Trainer) -> Job:
    """They are stored, so that a resumed run keeps them."""
    cfg = trainer.job.cfg
    if "emulated" not in run.folder.notes:
        prices = list(cfg.emulate_step_ms) or measure_prices(trainer, run.loader)
        run.folder.note(emulated={"gpus": cfg.emulate_gpus, "step_ms": prices, "measured": not cfg.emulate_step_ms})
    run.job.log(f"emulated:{json.dumps(run.folder.notes['emulated'])}")
    return with_knobs(trainer.job, emulate_step_ms=tuple(run.folder.notes["emulated"]["step_ms"]))


def warn_of_few_gpus(job: Job, steps: float) -> None:
    cfg = job.cfg
    times = 8 / job.world.size
    is_the_challenge = cfg.max_wallclock_seconds == 600 and job.world.device.type == "cuda"
    if is_the_challenge and times > 1 and steps < cfg.iterations and not cfg.emulate_gpus:
        job.log.warn(
            f"{job.world.size} GPU(s) will take about {steps:.0f} steps, and 8 would take {times * steps:.0f}. The "
            "score will be far worse, and can rank ideas wrongly. EMULATE_GPUS=8 makes the run of 8 H100s here, in "
            f"{10 * times:.0f} minutes on H100s. To stop, press Ctrl-C."
        )


def warn_of_repeats(job: Job, data: Dataset, steps: float) -> None:
    """A model learns less from text that it has seen, and nothing else in the log would show it."""
    wanted = steps * job.cfg.train_batch_tokens
    held = sum(data.lengths[path] for path in data.train) * data.fused_share
    if wanted > held:
        shards = math.ceil(len(data.train) * wanted / held)
        job.log.caution(
            f"the data repeats: about {steps:.0f} steps make {wanted / held:.1f} passes over {len(data.train)} "
            f"training shard(s). One pass needs {shards}: see TRAIN_SHARDS, or `golf data fetch --train-shards`."
        )


def with_calibration_reserve(job: Job, microbatch_seconds: float) -> Job:
    """Keep twice the time that calibration should need, up to GPTQ_RESERVE_MS. Training gets the rest."""
    cfg = job.cfg
    if not (cfg._calibrates and cfg.max_wallclock_seconds):
        return job
    microbatch_seconds = CALIBRATION_SECONDS if cfg.emulate_gpus else microbatch_seconds
    microbatches = math.ceil(cfg.gptq_calibration_batches / (cfg.emulate_gpus or job.world.size)) + 1
    reserve = min(cfg.gptq_reserve_ms, math.ceil(250 + 2000 * microbatch_seconds * microbatches))
    job.log(f"calibration_reserve:{reserve}ms ceiling:{cfg.gptq_reserve_ms}ms")
    return replace(job, cfg=replace(cfg, gptq_reserve_ms=reserve))


# ---- Launch ----------------------------------------------------------------------------------------------------------
# The run's folder, what RESUME=1 finds in it, the machine, and errors.

RUN_VERSION = 1  # Of run.json and result.json.


def describe_machine(world: World, code: bytes) -> Json:
    device = platform.machine()
    with suppress(OSError, IndexError):
        device = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    return {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "device": torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else device,
        "device_type": world.device.type,
        "processes": world.size,
        "threads": torch.get_num_threads(),
        "code_sha256": sha256(code),
    }


def claim_folder(cfg: Config) -> Path:
    """A folder that is this run's alone. The lock lasts as long as the process, however that ends."""
    root = Path(cfg.out_dir)
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = root / (cfg.run_id if number == 1 else f"{cfg.run_id}_{number}")
        with suppress(FileExistsError):
            if cfg.resume or not folder.with_name(folder.name + ".txt").exists():
                folder.mkdir(exist_ok=cfg.resume)
                break
        need(not cfg.resume, f"{folder} is not a run's folder. Choose another RUN_ID.")
    lock_folder(moved_to(folder))
    return moved_to(folder)


def moved_to(folder: Path) -> Path:
    """See RunFolder."""
    return moved_to((folder / "moved").resolve()) if (folder / "moved").is_dir() else folder


def lock_folder(folder: Path) -> None:
    try:
        fcntl.lockf(os.open(folder / "lock", os.O_CREAT | os.O_WRONLY, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise UserError(f"another process is running {folder}. Wait for it, or choose another RUN_ID.") from None
    except OSError as error:
        print(f"WARNING: cannot lock {folder} ({error.strerror}); start only one run in it.")


def read_json(path: Path, key: str) -> Json:
    """Empty if the file is missing or damaged, or is of another kind than those that have this key."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        content = json.loads(path.read_bytes())
        check_version(path, content["format_version"], RUN_VERSION)
        return content if isinstance(content[key], dict) else {}
    return {}


def content_of(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def knob_values(values: Json, *scopes: str) -> Json:
    """As JSON would hold them. A knob that `values` is too old to have was off."""
    values = base_knobs() | values
    return json.loads(json.dumps({name: values[name] for name in knob_names(*scopes)}))


def checked_notes(cfg: Config, data: Dataset, folder: Path, notes: Json) -> Json:
    """run.json: what must not change during this run, and what its finished stages found."""
    settings = knob_values(asdict(cfg), "model", "maths")
    settings["data_path"] = f"(fingerprint {data.describe()['fingerprint']})"
    source = sha256(Path(cfg.start_from).read_bytes()) if cfg.start_from else None
    fresh: Json = {"format_version": RUN_VERSION, "settings": settings, "recipe_edition": cfg.recipe_edition}
    notes = notes or fresh | {"start_from_sha256": source, "resumes": -1}
    started = knob_values({}, "model", "maths") | notes["settings"]
    changed = [f"{name.upper()}={old}" for name, old in started.items() if settings.get(name, old) != old]
    shards = " That covers every shard, training's too." if started["data_path"] != settings["data_path"] else ""
    need(
        not changed, f"{folder} was started with {', '.join(changed)}.{shards} Restore that, or choose another RUN_ID."
    )
    need(
        notes.get("start_from_sha256", source) == source,
        f"{cfg.start_from} has changed since {folder} was started from it. Choose another RUN_ID to score the new one.",
    )
    return {"files": {}} | notes | {"resumes": notes["resumes"] + 1}


STAGE_OF = {"weights.pt": "training", "model.bin": "export"}  # Each file's key in run.json.


class Survey:
    """What a folder holds that is its run's own. Making one writes nothing.

    run.json gives the hash of each stage's file and of the script that wrote it. Weights and checkpoints carry a copy.
    """

    def __init__(self, cfg: Config, data: Dataset, path: Path) -> None:
        self.path = path
        self.hashes = {name: sha256(content_of(path / name)) for name in (*STAGE_OF, "train_gpt.py")}
        self.result = read_json(path / "result.json", "config")
        stored = read_json(path / "run.json", "settings")
        self.has_notes = "export" in stored
        self.notes = checked_notes(cfg, data, path, self._find_notes(stored))
        self._pin_older_files()
        files = self.notes["files"]
        self.whole = {name for name in files if files[name]["sha256"] == self.hashes[name]}
        ours = self.notes["settings"]
        theirs = knob_values(self.result.get("config", {}), "model", "maths")
        key = self.notes.get("run_key")
        is_whole = isinstance(self.result.get("val_bpb"), float)
        if (
            not is_whole
            or self.result.get("run_key", key) != key
            or any(ours.get(name, theirs[name]) != theirs[name] for name in theirs)
        ):
            self.result = {}
        mark = f"\nrun_key:{key}" if key else "\nenvironment:{"
        logs = [content_of(log_paths(path)[kind]) for kind in ("log", "copy")]
        self.log = max((log for log in logs if mark.encode() in log), key=len, default=b"")
        if not (self.whole or cfg.start_from):
            self._refuse_to_train_again()

    def _read(self, name: str, kind: str = "golf-weights") -> Json:
        with suppress(UserError):
            path = self.path / name
            return read_artifact(path) if name == "model.bin" else load_state(path, kind)
        return {}

    def _find_notes(self, notes: Json) -> Json:
        """If run.json is lost, or a kill came before it was told of the weights, those and the result stand in."""
        kept = {} if "training" in notes else self._read("weights.pt").get("notes", {})
        if not (kept or notes):
            checkpoints = (self._read(path.name, "golf-checkpoint") for path in self.path.glob("checkpoint_*.pt"))
            return next((state["notes"] for state in checkpoints if state.get("notes")), {})
        if not kept or notes.get("run_key", kept["run_key"]) != kept["run_key"]:
            return notes
        kept["files"]["weights.pt"]["sha256"] = self.hashes["weights.pt"]
        if self.result.get("run_key") == kept["run_key"]:
            kept |= {key: self.result[key] for key in ("files", "evaluations", "resumes")}
            kept["export"] = {key: self.result[key] for key in Exported._fields}
            kept["float_seq_len"] = self.result["config"]["eval_seq_len"]
            kept["float_cut"] = self.result["config"]["val_max_tokens"]
        return kept

    def _pin_older_files(self) -> None:
        """Older scripts noted no hashes. Their files are taken if they are sound, and a model.bin has its size."""
        for name, stage in STAGE_OF.items():
            if stage in self.notes and name not in self.notes["files"] and self._read(name):
                size = (self.path / name).stat().st_size
                if name == "weights.pt" or self.result.get("bytes_model", size) == size:
                    self.notes["files"][name] = {"sha256": self.hashes[name], "script": self.hashes["train_gpt.py"]}

    def _refuse_to_train_again(self) -> None:
        for name in filter(self._read, STAGE_OF):
            raise UserError(
                f"{self.path / name} is sound, but nothing in its folder shows that it is this run's. To score it, "
                "give it as START_FROM with another RUN_ID. To train here, move it away."
            )
        need(not self.result, f"{self.path} has no model left to score again. Choose another RUN_ID to train.")

    def is_finished(self, cfg: Config) -> bool:
        """Whether the result is of this model under these settings, and the log shows it."""
        result = self.result
        if not (result and "model.bin" in self.whole and f"val_bpb:{result['val_bpb']:.8f}".encode() in self.log):
            return False
        scored = (result.get("files") or self.notes["files"])["model.bin"]["sha256"]
        same_knobs = knob_values(result["config"], "evaluation") == knob_values(asdict(cfg), "evaluation")
        return same_knobs and scored == self.hashes["model.bin"]


def with_own_edition(env: Mapping[str, str], stored: Json | None) -> Config:
    """A run that RESUME=1 takes up keeps the values that its recipe had when it began."""
    cfg = Config.from_env(env, stored)
    folder = Path(cfg.out_dir, cfg.run_id)
    notes = read_json(moved_to(folder) / "run.json", "settings") if cfg.resume and folder.is_dir() else {}
    return Config.from_env({"RECIPE_EDITION": str(notes.get("recipe_edition", 1)), **env}, stored) if notes else cfg


def prepare(env: Mapping[str, str], log: Log, code: bytes) -> tuple[Config, Dataset, Json | None]:
    """Check all that can be checked without a device. Returns the settings, the data and any START_FROM model."""
    source = given_knobs(env).get("start_from", "")
    saved = read_model(Path(source)) if source else None
    cfg = with_own_edition(env, saved["config"] if saved else None)
    report_settings(env, cfg, log)
    named_kernels(cfg)
    data = Dataset(cfg, log)
    if saved:
        trained_with = saved["tokenizer"]
        need(trained_with["sha256"] == data.tokenizer.sha256, f"{source} needs the tokenizer {trained_with['name']}.")
        own_script = Path(source).with_name("train_gpt.py")
        if own_script.with_name("run.json").exists() and content_of(own_script) not in (b"", code):
            log.caution(f"{source} was written by {own_script}. If its forward pass differs, this score is not its.")
    cfg = replace(
        cfg, vocab_size=data.tokenizer.vocab_size, data_path=str(data.folder), tokenizer_path=str(data.tokenizer_path)
    )
    least = len(code) + smallest_artifact(outline(cfg))
    need(
        least <= cfg.artifact_bytes or (source and is_artifact(Path(source))),
        f"ARTIFACT_BYTES={cfg.artifact_bytes} is too small: the script and this model need at least {least}.",
    )
    return cfg, data, saved


def keep_compile_cache(cfg: Config) -> None:
    """Beside the logs, not in /tmp: on a rented machine that is the disk that lasts."""
    if not cfg._compiles:
        return
    folders = library("torch._inductor.runtime.cache_dir_utils")
    if folders.cache_dir() == folders.default_cache_dir():  # Importing the compiler sets the variable to that.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(cfg.out_dir, ".compile_cache").absolute())
    # On a shared disk, one machine's Triton can replace a file while another's reads it.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path(folders.cache_dir(), "triton", platform.node())))


def configure_compiler() -> None:
    """The compiler read its variables when it was imported, so these go to its settings."""
    from torch._inductor import config

    # This fusion, new in torch 2.10, can return memory that it never wrote as a gradient.
    if hasattr(config.triton, "mix_order_reduction") and "TORCHINDUCTOR_MIX_ORDER_REDUCTION" not in os.environ:
        config.triton.mix_order_reduction = False


def configure_allocator() -> None:
    """Phases of a run differ in their shapes, which fragments fixed segments. This must precede any use of CUDA."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def with_knobs(job: Job, **values: Any) -> Job:
    return replace(job, cfg=replace(job.cfg, **values))


def uncompiled(job: Job) -> Job:
    return with_knobs(job, compile=False, compile_blocks=False)


def with_kernels(job: Job, names: Sequence[str]) -> Job:
    return with_knobs(job, kernels=",".join(names) or "none", fused_mlp="mlp" in names)


def fit_microbatch(job: Job, most: int = 2**62) -> Job:
    """What fits the smallest card. If that is less than a row, blocks are run again in the backward pass."""
    cfg = job.cfg
    tokens = min(job.world.gather_objects(fitting_microbatch(cfg, job.world.device)))
    if tokens < max(cfg._share_lengths) and job.world.device.type == "cuda" and not (cfg.recompute or cfg.start_from):
        job.log.warn("one row's activations would not fit a GPU, so this run takes RECOMPUTE=1.")
        return fit_microbatch(with_knobs(job, recompute=True), most)
    return with_knobs(job, micro_batch_tokens=max(1, min(most, tokens)))


def fit_machine(job: Job) -> Job:
    """Settle the knobs that depend on the device, alike on every rank, though their cards may differ."""
    if "float32" in job.world.gather_objects(job.cfg.compute_dtype):
        job = with_knobs(job, compute_dtype="float32")
    job = with_knobs(job, attention=choose_backend(job))
    asked = min(job.world.gather_objects(job.cfg.micro_batch_tokens))
    job = with_knobs(job, micro_batch_tokens=asked) if asked else fit_microbatch(job)
    if job.cfg._compiles:
        configure_compiler()
        plan_graphs(job)
    return with_kernels(job, choose_kernels(job))


RESCUE_PLACES = (None, "/dev/shm")  # The temporary folder, or else memory.


class RunFolder:
    """A run's files, which rank 0 alone reads and writes.

    If the disk fills or the folder goes, the whole run moves to a rescue folder, and a link named `moved` points there.
    """

    def __init__(self, job: Job, data: Dataset, path: Path) -> None:
        self.job = job
        self.path = path
        self.found: Survey = job.world.on_leader(lambda: Survey(job.cfg, data, path))
        self.notes = self.found.notes
        self.whole = self.found.whole  # The files of finished stages.
        self.loaded: dict[str, Weights] = {}
        self.written: dict[str, bytes | memoryview] = {}  # Kept, since the folder may be gone when they must move.

    def write(self, name: str, content: bytes | memoryview) -> None:
        """On rank 0, with no word to the others."""
        self.written[name] = content
        fault = self._fault_in(self.path, [name])
        if fault and ("weights.pt" in self.written or "weights.pt" in self.whole):
            for path in self.path.glob("checkpoint_*"):  # The weights supersede them.
                with suppress(OSError):
                    path.unlink()
            fault = self._fault_in(self.path, [name])
        if fault:
            self._rescue(fault)

    def _fault_in(self, folder: Path, names: Iterable[str]) -> str:
        """Write these files and the log there. Returns what went wrong, or ""."""
        try:
            for name in names:
                if "/" in name and folder.exists():
                    (folder / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(folder / name, self.written[name])
            self.job.log.save(folder)
        except OSError as error:
            return error.strerror or str(error)
        return ""

    def _rescue(self, fault: str) -> None:
        earlier = [*self.path.glob("scores/*/*"), *self.path.glob("scripts/*")]
        saved = {*STAGE_OF, "result.json", "train_gpt.py", "train_gpt.source.py"}
        saved |= {str(path.relative_to(self.path)) for path in earlier if path.suffix != ".npy"}
        if "training" not in self.notes and not any(name.startswith("checkpoint_") for name in self.written):
            saved |= {path.name for path in sorted(self.path.glob("checkpoint_*.pt"))[-1:]}
        for name in saved - set(self.written):
            with suppress(OSError):  # An earlier launch may have left them.
                self.written[name] = (self.path / name).read_bytes()
        for place in RESCUE_PLACES:
            with suppress(OSError):
                folder = Path(tempfile.mkdtemp(prefix="golf_", dir=place), self.path.name)
                folder.mkdir()
                if not self._fault_in(folder, self.written):
                    return self._move_to(folder, fault)
                shutil.rmtree(folder.parent)
        raise UserError(f"cannot write to {self.path} ({fault}), nor to the temporary folder. Free some space.")

    def _move_to(self, folder: Path, fault: str) -> None:
        lock_folder(folder)
        with suppress(OSError):
            (self.path / "moved").symlink_to(folder)
        self.job.log.warn(f"could not write to {self.path} ({fault}), so the run is now in {folder}. Copy it soon.")
        self.path = folder

    def store(self, name: str, content: Callable[[], bytes | memoryview]) -> None:
        """On every rank, though only rank 0 makes the content."""

        def write() -> Path:
            self.write(name, content())
            return self.path

        self.path = self.job.world.on_leader(write)

    def store_json(self, name: str, content: Json) -> None:
        self.store(name, lambda: json.dumps(content, indent=1).encode() + b"\n")

    def note(self, **facts: Any) -> None:
        self.notes |= facts
        self.store_json("run.json", self.notes)

    def warnings(self) -> list[str]:
        """Those that bear on the score: of earlier launches, and of this one so far."""
        return list(dict.fromkeys([*self.notes.get("warnings", ()), *self.job.log.cautions]))

    def set_aside(self, path: Path, successor: bytes | memoryview) -> None:
        """On rank 0. What a new file does not continue keeps its content, under another name."""
        old = content_of(path)
        if old != successor[: len(old)]:
            aside = self.path / f"{path.name}.{sha256(old)[:8]}.old"
            shutil.move(path, aside)
            self.job.log.warn(f"{path} is being replaced. What it held is kept as {aside}.")

    def store_stage(self, name: str, content: Callable[[], bytes | memoryview], **facts: Any) -> None:
        """A stage's file, and then what the stage found."""

        def fresh() -> bytes | memoryview:
            self.set_aside(self.path / name, made := content())
            return made

        self.store(name, fresh)
        stamp = {"sha256": self.job.world.on_leader(lambda: sha256(self.written[name])), "script": sha256(SOURCE)}
        self.whole.add(name)
        self.note(**facts, files=self.notes["files"] | {name: stamp}, warnings=self.warnings())

    def load(self, name: str) -> Weights:
        if name not in self.loaded:
            self.loaded[name] = self.job.world.on_leader(lambda: read_model(self.path / name)["weights"])
        return self.loaded[name]

    def kept_calibration(self) -> Json:
        """On rank 0. Empty unless it is sound and of these weights."""
        with suppress(UserError):
            kept = load_state(self.path / "curvature.pt", "golf-curvature")
            return kept if kept["of"] == self.notes["files"]["weights.pt"]["sha256"] else {}
        return {}

    def trained_by_another(self) -> bool:
        first = "weights.pt" if "weights.pt" in self.notes["files"] else "model.bin"
        return bool(self.whole) and self.notes["files"][first]["script"] != sha256(SOURCE)

    def mend(self) -> None:
        """On rank 0: put back the log and its copy from whichever is whole, and this script if it is the run's."""
        for kind in ("log", "copy"):
            if content_of(path := log_paths(self.path)[kind]) != self.found.log:
                self.set_aside(path, self.found.log)
                write_atomically(path, self.found.log)
        stem = f"scripts/{sha256(SOURCE)[:12]}" if self.trained_by_another() else "train_gpt"
        readable = content_of(Path(__file__).with_suffix(".source.py"))  # `golf pack` leaves it beside a packed script.
        for name, content in {f"{stem}.py": SOURCE, f"{stem}.source.py": readable}.items():
            if content and content_of(self.path / name) != content:
                self.set_aside(self.path / name, content)
                self.write(name, content)

    def keep_score(self, number: int) -> None:
        """On rank 0, before another is taken: copy the last result to scores/NUMBER, which is a whole run's folder."""
        result = self.found.result
        seconds = result["eval_seconds"]  # No two scores have the same.
        while read_json(self.path / f"scores/{number}/result.json", "config").get("eval_seconds", seconds) != seconds:
            number += 1  # The count of attempts was lost with run.json.
        script = result["environment"]["code_sha256"]
        stem = f"scripts/{script[:12]}" if (self.path / f"scripts/{script[:12]}.py").exists() else "train_gpt"
        sources = {"losses.npy": "losses.npy", "train_gpt.py": f"{stem}.py", "train_gpt.source.py": f"{stem}.source.py"}
        if result.get("files", self.notes["files"]).get("model.bin") == self.notes["files"]["model.bin"]:
            sources["model.bin"] = "model.bin"
        copies = {name: content_of(self.path / source) for name, source in sources.items()}
        copies |= {"log.txt": self.found.log, "result.json": content_of(self.path / "result.json")}
        for name, content in copies.items():
            if content and not (self.path / f"scores/{number}/{name}").exists():
                self.write(f"scores/{number}/{name}", content)

    def holds_training(self) -> bool:
        """Whether there is anything for RESUME=1 to take up. If the folder has gone, this rescues it first."""
        if "weights.pt" in self.written and not self.path.exists():
            self._rescue("it is gone")
        return any(any(self.path.glob(pattern)) for pattern in ("checkpoint_*.pt", "weights.pt", "model.bin"))


def resume_command(env: Mapping[str, str], folder: RunFolder) -> str:
    """The command that takes up this run; "" if it has saved nothing."""
    if not folder.holds_training():
        return ""
    place = {"RESUME": "1", "RUN_ID": folder.path.name, "OUT_DIR": str(folder.path.parent)}
    if "weights.pt" in folder.whole:
        env = {name: value for name, value in env.items() if name != "STOP_AFTER"}
    processes = int(env.get("LOCAL_WORLD_SIZE", 1))
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"] if processes > 1 else []
    devices = (
        f"CUDA_VISIBLE_DEVICES={shlex.quote(env['CUDA_VISIBLE_DEVICES'])} " if "CUDA_VISIBLE_DEVICES" in env else ""
    )
    return f"{devices}{as_variables({**env, **place})} {shlex.join([sys.executable, *torchrun, __file__])}"


def open_log(run: Run) -> None:
    job = run.job
    folder = run.folder
    notes = folder.notes
    count = sum(weight.numel() for weight in saved_weights(run.scorer).values())
    known = sha256(SOURCE).encode() in folder.found.log

    def start() -> str:
        free = shutil.disk_usage(folder.path).free
        wanted = 6 * count
        need(free > wanted or "training" in notes, f"OUT_DIR has {free} bytes free and needs {wanted}.")
        if not (known or folder.whole) and folder.found.log and folder.holds_training():
            job.log.caution("the script changed between launches. The log has both; the folder has the newer one.")
        folder.mend()
        job.log.attach(folder.path, "" if known else f"{SOURCE.decode(errors='replace')}\n{'=' * 100}\n")
        return notes.get("run_key") or uuid.uuid4().hex

    key = job.world.on_leader(start)
    job.log(f"log:{folder.path}.txt" + (f" resumes:{notes['resumes']}" if notes["resumes"] else ""))
    job.log(f"run_key:{key}", console=False)
    job.log(f"environment:{json.dumps(describe_machine(job.world, SOURCE))}")
    job.log(f"config:{json.dumps(asdict(job.cfg))}", console=False)
    job.log(f"data:{json.dumps(run.data.describe())}")
    if source := notes.get("start_from_sha256"):
        job.log(f"start_from_sha256:{source}")
    job.log(f"model_params:{count}")
    job.log(
        f"bits_per_weight:{min(MOST_BITS, bits_per_weight(run.scorer, run.budget)):.2f} at most, under ARTIFACT_BYTES"
    )
    report_losses(run)
    with job.log.timed("overlap_check"):
        overlaps = job.world.on_leader(lambda: list(Overlaps(run.data).findings()))
    for overlap in overlaps:
        job.log.caution(f"{overlap}, so the score is too good and is no record. `golf data audit` shows where.")
    folder.note(run_key=key, model_params=count, overlaps=overlaps, warnings=folder.warnings())


def report_losses(run: Run) -> None:
    """Say what the folder lacks, and what this launch will do about it."""
    folder = run.folder
    log = run.job.log
    for name, stage in STAGE_OF.items():
        if stage in folder.notes and folder.whole.isdisjoint([name, "model.bin"]):
            log.warn(f"repeating the {stage}: {folder.path / name} is missing, damaged or another run's.")
    if folder.whole and not run.job.cfg.start_from and b"\ntrained: " not in folder.found.log:
        log.caution("the log of the training is lost, so this run cannot be recorded.")
    if folder.trained_by_another():
        log.warn(
            f"this script is not the one that trained the model, {folder.path / 'train_gpt.py'}, so its score cannot "
            "be recorded. Every earlier score is kept, and `golf record` takes one that can."
        )


SALVAGE_STEPS = 20  # Fewer are cheaper to take again than the momentum that a lone rank lacks.


def salvage(run: Run, loop: Loop) -> None:
    """Save after an error, when other ranks may be dead. Each that sees the folder tries, and the first one does it."""
    trainer = loop.trainer
    world = run.job.world
    loop.monitor.checkpoints.finish()
    good_enough = checkpoint_name(max(1, trainer.step - SALVAGE_STEPS * (world.size > 1)))
    if not trainer.step or any(path.name >= good_enough for path in run.folder.path.glob("checkpoint_*.pt")):
        return
    trainer.seconds = loop.monitor.expected_seconds()
    state = host_copy(checkpoint_state(trainer, alone=True) | {"notes": run.folder.notes})
    if all(weight.isfinite().all() for weight in state["weights"].values()):
        name = checkpoint_name(trainer.step)
        content = state_bytes("golf-checkpoint", state)
        if world.rank == 0:
            run.folder.write(name, content)
        else:
            write_atomically(run.folder.path / name, content)


@contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Among the ranks that see this folder, if its file system has such locks."""
    with ExitStack() as held:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextmanager
def saving_on_error(run: Run, loop: Loop) -> Iterator[None]:
    run.interrupts.unsaved = True
    try:
        yield
    except Diverged:
        raise
    except Exception:
        try:
            with taking_turns(run.folder.path):
                salvage(run, loop)
        except Exception as error:  # The first error is the one to show.
            run.job.log.warn(f"could not save the training so far ({first_line(error)}).")
        raise


def pause(run: Run, loop: Loop) -> None:
    """Say how to go on, once the checkpoint is on some disk. A fault of any rank's then ends the run as an error."""
    job = run.job
    checkpoints = loop.monitor.checkpoints
    if job.world.on_leader(lambda: bool(checkpoints.unwritten)):
        name = checkpoint_name(loop.trainer.step)
        run.folder.store(name, lambda: state_bytes("golf-checkpoint", checkpoints.unwritten))
    job.log(f"paused: {training_position(loop.trainer)}; RESUME=1 RUN_ID={shlex.quote(run.folder.path.name)} goes on")
    fault = max(job.world.gather_objects(run.interrupts.fault))
    need(not fault, fault)
    job.log(f"  {run.interrupts.way_back()}")


def adopt(run: Run, saved: Json) -> None:
    """Take the START_FROM file as the product of the stages that it skips."""
    source = Path(run.job.cfg.start_from)
    if run.folder.whole:
        return
    if is_artifact(source):
        run.folder.store_stage(
            "model.bin", source.read_bytes, training=Trained()._asdict(), export=Exported()._asdict()
        )
    else:
        keep(run, saved["weights"], Trained(), (0, 0), saved.get("qat_grid"))


def rescore_floats(run: Run) -> None:
    """What the export lost is the gap between two scores, which must be taken at one length, on one text."""
    notes = run.folder.notes
    length = run.job.cfg.eval_seq_len
    scored_at = notes.get("float_seq_len", notes["settings"].get("eval_seq_len"))
    cut = run.job.cfg.val_max_tokens
    if notes["export"]["float_plain_bpb"] and (scored_at, notes.get("float_cut", 0)) != (length, cut):
        has_floats = "weights.pt" in run.folder.whole  # Else the gap is unknown.
        bpb = run.evaluate(run.folder.load("weights.pt"), "plain").bpb if has_floats else None
        run.folder.note(export=notes["export"] | {"float_plain_bpb": bpb}, float_seq_len=length, float_cut=cut)


def begin_attempt(run: Run) -> list[Json]:
    """Count this evaluation before it starts, so that one which fails is on record too. Returns all of them."""
    folder = run.folder
    earlier = folder.found.result
    before = folder.notes.get("evaluations", [])
    if earlier and not before:  # Older scripts kept no list.
        before = [{"settings": knob_values(earlier["config"], "evaluation"), "val_bpb": earlier["val_bpb"]}]
    attempts = [*before, {"settings": knob_values(asdict(run.job.cfg), "evaluation"), "val_bpb": None}]
    run.job.log(f"evaluation_attempt:{len(attempts)}")
    if earlier:
        finished = [number for number, attempt in enumerate(earlier.get("evaluations", ()), 1) if attempt["val_bpb"]]
        run.job.world.on_leader(lambda: folder.keep_score(max(finished, default=1)))
    else:
        run.job.world.on_leader(lambda: folder.set_aside(folder.path / "result.json", b""))
    folder.note(evaluations=attempts)
    if earlier:
        folder.store_json("result.json", earlier | {"evaluations": attempts})
    return attempts


def save_losses(run: Run, losses: Tensor) -> None:
    """For `golf diff`. They are not worth moving the run for."""
    buffer = io.BytesIO()
    np.save(buffer, losses.cpu().numpy())
    try:
        write_atomically(run.folder.path / "losses.npy", buffer.getbuffer())
    except OSError as error:
        run.job.log.show(f"WARNING: could not write losses.npy ({error.strerror}), which only `golf diff` needs.")


def export_loss(result: Json) -> float | None:
    floats = result["float_plain_bpb"]
    return None if floats is None else result["artifact_plain_bpb"] - floats


def review_result(job: Job, result: Json) -> None:
    """Warn of scores that are true, but are not what anyone meant to get."""
    cfg = job.cfg
    plain = result["artifact_plain_bpb"]
    chance = bits_per_byte(math.log(cfg.vocab_size) * result["val_tokens"], result["val_bytes"])
    lost = export_loss(result) or 0
    if plain - lost > 1.02 * chance:
        advice = "Is START_FROM's model of these settings?" if cfg.start_from else "Lower the rates."
        job.log.caution(f"training blew up: the model is worse than the {chance:.2f} of guessing. {advice}")
    if lost > (0.012 if result["model_params"] > 10**7 else 0.05):  # Small models have less to spare.
        job.log.caution(f"the export lost {lost:.3f} bits per byte. Raise ARTIFACT_BYTES, or train a smaller model.")
    unmixed = result["unmixed_bpb"] or result["val_bpb"]
    if cfg.ttt_enabled and unmixed > plain + 0.001:
        job.log.caution(
            f"adapting scored {unmixed:.4f}, worse than the frozen model's {plain:.4f}. "
            "Lower its rate, and score again with RESUME=1."
        )
    if result["val_bpb"] > unmixed + 0.001:
        job.log.caution(
            f"mixing scored {result['val_bpb']:.4f}, worse than the {unmixed:.4f} without it. "
            "Lower MIXER_LR, and score again with RESUME=1."
        )


def recall(job: Job, folder: RunFolder) -> Json | None:
    """Repeat a finished run's result."""
    result = folder.found.result
    job.log(f"{folder.path} is finished")
    if result["environment"]["code_sha256"] != sha256(SOURCE):
        job.log.warn("this score is another script's: your edit has not run. Choose another RUN_ID to try it.")
    if "weights.pt" in folder.notes["files"].keys() - folder.whole:
        job.log.warn(f"{folder.path / 'weights.pt'} is missing, damaged or another run's. The score is model.bin's.")
    job.world.on_leader(folder.mend)
    if not folder.found.has_notes:
        folder.note()
    report(job.log, result)
    return result


def warn_of_nohup(env: Mapping[str, str], log: Log) -> None:
    with suppress(OSError):
        under_nohup = fcntl.fcntl(0, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY  # So it leaves a terminal's input.
        is_blocked = signal.SIGHUP in signal.pthread_sigmask(signal.SIG_BLOCK, [])  # As run.sh has it.
        is_detached = os.getsid(os.getppid()) == os.getppid()
        if under_nohup and "TORCHELASTIC_RUN_ID" in env and not (is_blocked or is_detached):
            log.warn("torchrun undoes nohup, so a hang-up would pause this run. Use `nohup ./run.sh`, setsid or tmux.")


def launch(env: Mapping[str, str], log: Log, interrupts: Interrupts) -> int:
    configure_allocator()
    cfg, data, saved = prepare(env, log, SOURCE)
    warn_of_nohup(env, log)
    keep_compile_cache(cfg)
    world = World.join(env, cfg.dist_timeout_seconds, cfg.use_mps and not cfg._compiles)
    need(
        len(set(world.gather_objects(digest(SOURCE)))) == 1, "the ranks run different scripts. Give all the same file."
    )
    editions = world.gather_objects(cfg.recipe_edition)
    need(len(set(editions)) == 1, f"some ranks cannot see the run's folder. Give all RECIPE_EDITION={editions[0]}.")
    job = fit_machine(Job(cfg, world, log))
    path = world.on_leader(lambda: claim_folder(cfg))
    job = replace(job, cfg=replace(job.cfg, run_id=path.name))
    folder = RunFolder(job, data, path)
    interrupts.way_back = lambda: resume_command(env, folder)
    if folder.found.is_finished(cfg):
        result = recall(job, folder)
    else:
        if cfg.emulate_gpus and not (folder.whole or cfg.start_from or "emulated" in folder.notes):
            check_emulation(job)
        for name in sorted(folder.whole)[:1]:  # If this script cannot read it, nothing has been changed yet.
            folder.load(name)
        result = complete(Run(job, data, folder, interrupts), saved)
    world.leave()
    if log.stage_seconds:
        log.show(bill(log.stage_seconds, cfg.price_per_hour))
    if not result:
        return PAUSED if interrupts.requested else 0
    log.show(conclusion(result, folder.path))
    return 0 if result["verdict"]["size"] and result["verdict"]["train_time"] else 3  # Evaluation can be redone.


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "can't allocate memory" in str(error)


def explain(error: Exception) -> str:
    """The message for a failure that is no bug in this script; "" for any other, which keeps its traceback."""
    text = str(error).strip().partition("\n")[0]
    if is_out_of_memory(error):
        return (
            "out of memory. Lower MICRO_BATCH_TOKENS or set RECOMPUTE=1; neither changes the maths. If that does not "
            f"help, the model, a sequence length or the batch is too large for this machine. ({text[:200]})"
        )
    if type(error).__module__ == "torch._dynamo.exc" and type(error).__name__ in ("Unsupported", "UserError"):
        places = re.findall(r"line \d+, in \w+", str(error).partition("from user code")[2])
        return f"the model cannot be compiled whole ({', '.join([text[:200], *places[-1:]])}). Set GRAPH_BREAKS=1."
    if isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in text):
        return f"another rank died, or gave no answer within DIST_TIMEOUT_SECONDS. RESUME=1 goes on. ({text[:300]})"
    return text if isinstance(error, (UserError, OSError)) else ""


def fail(error: Exception, env: Mapping[str, str], log: Log, interrupts: Interrupts) -> None:
    """Say what went wrong, unless a traceback is to, and how to go on."""
    lines = [f"error: {explain(error) or first_line(error)}"]
    with suppress(OSError, UserError):
        if command := interrupts.way_back():
            lines.append(f"The training so far is saved. Mend the cause, then go on with:\n  {command}")
    log("\n".join(lines), console=False)
    if env.get("LOCAL_RANK", "0") != "0" and log.silent:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        time.sleep(2 if explain(error) else 0)  # If all ranks fail alike, the first says so and torchrun ends the rest.
    with suppress(OSError):
        print("\n".join(lines), file=sys.stderr, flush=True)


def main(env: Mapping[str, str] = os.environ) -> int:
    """Run with these variables. Returns 0, or 2 on an error, 3 over the size or training limit, 75 if interrupted."""
    log = Log()
    interrupts = Interrupts()
    with interrupts.listening(), closing(log):
        try:
            log.silent = interrupts.silent = launch_place(env)[0] > 0
            return launch(env, log, interrupts)
        except Exception as error:
            fail(error, env, log, interrupts)
            if not explain(error):
                raise
            if dist.is_initialized():
                os._exit(2)  # A normal exit would wait for ranks that may be gone.
            return 2


if __name__ == "__main__":
    if {"-h", "--help"} & set(sys.argv):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error.
        print(usage())
        sys.exit()
    if sys.argv[1:]:
        print(f"WARNING: the arguments {shlex.join(sys.argv[1:])} are ignored. Settings are variables; see --help.")
    sys.exit(main())
