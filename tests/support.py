"""Tiny data, tiny models and tiny real runs for the tests."""

import ast
import functools
import importlib
import inspect
import io
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import sentencepiece
import torch

import train_gpt as gpt

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = ROOT / "train_gpt.py"
VOCAB = 384

# Every feature of `window`, in a model that takes a step in milliseconds.
TINY = {
    "NUM_LAYERS": 3, "MODEL_DIM": 32, "NUM_HEADS": 4, "NUM_KV_HEADS": 2, "ROPE_DIMS": 4, "VE_LAYERS": "1,2",
    "VE_DIM": 8, "BIGRAM_DIM": 8, "WINDOW_ATTN_LAYERS": "1", "WINDOW_ATTN_SIZE": 8, "TRAIN_BATCH_TOKENS": 512,
    "TRAIN_SEQ_LEN": 32, "TRAIN_SEQ_LEN_LONG": 64, "EVAL_SEQ_LEN": 64, "EVAL_STRIDE": 32, "ITERATIONS": 12,
    "WARMDOWN_ITERS": 8, "WARMUP_STEPS": 1, "MAX_WALLCLOCK_SECONDS": 0, "EMA_DECAY": 0.8, "SWA_EVERY": 1,
    "GPTQ_CALIBRATION_BATCHES": 3, "BIGRAM_VOCAB_SIZE": 64, "COMPUTE_DTYPE": "float32", "RUN_ID": "run",
}  # fmt: skip
# On top of TINY: every feature of `frontier`.
FRONTIER = {
    "RECIPE": "frontier", "LOOP_START": 0, "LOOP_END": 1, "NUM_LOOPS": 1, "PARALLEL_START_LAYER": 2,
    "TTT_LORA_RANK": 4, "TTT_CHUNK_SIZE": 16, "TTT_CHUNK_TOKENS": 256,
}  # fmt: skip
# And of `contender`.
CONTENDER = FRONTIER | {
    "RECIPE": "contender", "DENSE_SOURCES": "0,1", "TRAIN_ROW_LEN": 64, "TRAIN_SEQ_SCHEDULE": "8@0.1,24@0.7",
}  # fmt: skip


def write_shard(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = 20240520, 1, len(tokens)
    Path(path).write_bytes(header.tobytes() + np.asarray(tokens, "<u2").tobytes())


@functools.cache
def documents():
    """Real English that every machine has: documentation strings of the standard library."""
    names = ["argparse", "statistics", "difflib", "inspect", "logging", "doctest", "ipaddress", "smtplib", "threading"]
    # From the sources, since libraries patch these modules as they are imported, which would change the text.
    trees = [ast.parse(inspect.getsource(importlib.import_module(name))) for name in names]
    members = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    texts = {" ".join((ast.get_docstring(member) or "").split()) for member in members}
    texts = [text for text in texts if len(text) > 60 and text.isascii()]
    kept, seen = [], set()
    for text in sorted(texts, key=lambda text: zlib.crc32(text.encode())):  # Nearly one order in every Python.
        passages = {text[at : at + 50] for at in range(len(text) - 50)}
        if not passages & seen:  # Many are near copies, which a run would report as leaks.
            kept.append(text)
            seen |= passages
    return kept


@functools.cache
def tokenizer_model():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents()), model_writer=model, vocab_size=VOCAB, model_type="bpe",
        byte_fallback=True, add_dummy_prefix=False, pad_id=0, bos_id=1, eos_id=2, unk_id=3, minloglevel=2,
        num_threads=1,
    )  # fmt: skip
    return model.getvalue()


def make_dataset(folder, val_documents=12, train_shards=3):
    """Write shards and their tokenizer. Returns the folder, for DATA_PATH."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.model").write_bytes(tokenizer_model())
    encoded = sentencepiece.SentencePieceProcessor(model_proto=tokenizer_model()).encode(documents(), add_bos=True)
    write_shard(folder / "fineweb_val_000000.bin", np.concatenate(encoded[:val_documents]))
    for i, part in enumerate(np.array_split(np.concatenate(encoded[val_documents:]), train_shards)):
        write_shard(folder / f"fineweb_train_{i:06d}.bin", part)
    return folder


def tiny_env(**settings):
    return {name: str(value) for name, value in (TINY | settings).items()}


def tiny_config(**settings):
    defaults = {"VOCAB_SIZE": VOCAB, "MICRO_BATCH_TOKENS": 4096, "ATTENTION": "chunked", "COMPILE": 0}
    return gpt.Config.from_env(tiny_env(**defaults | settings))


def local_job(cfg, log=None):
    return gpt.Job(cfg, gpt.World(torch.device("cpu")), log or gpt.Log(silent=True))


def is_matrix(name):
    """The roles of the stock model's weights, told from their names and so apart from what the script declares."""
    return name.endswith(".weight")


def is_block_matrix(name):
    return name.startswith("blocks.") and is_matrix(name)


def levels_by_name(weights):
    return {name: 31 if is_block_matrix(name) else 127 if is_matrix(name) else 0 for name in weights}


def losses_of(model, batch):
    return gpt.token_losses(model, batch, gpt.Pass())


def random_model(cfg, attend=gpt.attend_chunked):
    """Fully random weights: a fresh model's zero projections would pass any test of a mask."""
    model, generator = gpt.GPT(cfg, bos_id=1, attend=attend), torch.Generator().manual_seed(0)
    for name, weight in gpt.weights_of(model).items():
        noise = torch.randn(weight.shape, generator=generator)
        weight.copy_(noise / weight.size(1) ** 0.5 if is_matrix(name) else weight + 0.3 * noise)
    return model


def launcher(processes=1):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc_per_node={processes}",
    ]
    return [sys.executable, *(torchrun if processes > 1 else [])]


def process_env(env):
    """The machine's environment without any knob of its own, on the CPU, with these variables."""
    knobs = {name.upper() for name in gpt.knob_names("model", "maths", "evaluation", "local")}
    inherited = {name: value for name, value in os.environ.items() if name not in knobs}
    return inherited | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"} | env


def run_script(env, processes=1, script=SCRIPT, cwd=None):
    command = [*launcher(processes), str(script)]
    return subprocess.run(command, env=process_env(env), cwd=cwd, capture_output=True, text=True, timeout=600)


def train(data, out_dir, **settings):
    """A whole tiny run in this process. Returns its result.json."""
    env = tiny_env(DATA_PATH=data, OUT_DIR=out_dir, **settings)
    assert gpt.main(env) == 0
    return read_result(Path(out_dir) / env["RUN_ID"])


def read_result(folder):
    return json.loads((folder / "result.json").read_text())
