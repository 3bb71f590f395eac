"""Made-up text, tokenizers and shards for the data tests, written without the code under test."""

import functools
import io
import json
import lzma
import random
import struct
from pathlib import Path

import numpy as np
import sentencepiece

from golf.cli import main

CASEOPS_MODEL = "tokenizers/fineweb_8192_bpe_lossless_caps_caseops_v1_reserved.model"
HELPER = "_tokenmonster/tokenmonsterserver"  # Under the home folder.
MARKERS = ["\ue001", "\ue002", "\ue003", "\ue004"]


def golf(*words):
    return main([str(word) for word in words])


def prose(count, seed=0, words=120):
    """Documents over a fixed stock of words, in mixed case and with some that are not ASCII."""
    stock_rng, rng = random.Random(0), random.Random(seed)
    syllables = [first + second for first in "bdfgklmnprstv" for second in "aeiou"]
    stock = ["".join(stock_rng.choices(syllables, k=stock_rng.randint(1, 3))) for _ in range(400)]
    stock += [word.title() for word in stock[:60]] + ["NASA", "McKay", "café", "中文", "42.", "end.\nNext"]
    return [" ".join(rng.choices(stock, k=words)) for _ in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def read_corpus(reference_data, split):
    with lzma.open(reference_data / f"corpus/{split}.jsonl.xz", "rt", encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines]


@functools.cache
def _trained(seed, options):
    model = io.BytesIO()
    challenge = {"byte_fallback": True, "add_dummy_prefix": False, "pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.lower() for text in prose(30, seed)),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": 400, "minloglevel": 2, **challenge, **dict(options)},
    )
    return model.getvalue()


def write_model(path, seed=0, **options):
    """A small SentencePiece model that normalises as the challenge's do."""
    path.write_bytes(_trained(seed, tuple(options.items())))
    return path


def write_caseops_model(path, **options):
    return write_model(path, user_defined_symbols=",".join(MARKERS), **options)


def encode(model, texts):
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    return np.concatenate(processor.encode(texts, add_bos=True, num_threads=1))


def write_vocab(path, pieces, capcode=0):
    """A TokenMonster .vocab file that gives each piece its position as id."""
    none, count = b"\xff" * 3, len(pieces).to_bytes(3, "little")
    header = bytes([capcode, 1, 0, 1, 0x30, 0, 0, 0]) + none + count * 3 + none + bytes([max(map(len, pieces))])
    entries = [
        bytes([len(piece)]) + piece + bytes(2) + none * 2 + index.to_bytes(3, "little") + struct.pack("<f", 0)
        for index, piece in sorted(enumerate(pieces), key=lambda pair: (len(pair[1]), pair[1]))
    ]
    path.write_bytes(header + b"".join(entries) + bytes(256) + bytes(3))
    return path


def read_vectors(reference_data, name="vectors.jsonl"):
    return [json.loads(line) for line in (reference_data / "scylla" / name).read_bytes().splitlines()]


def shard_bytes(tokens):
    return struct.pack("<3i", 20240520, 1, len(tokens)).ljust(1024, b"\0") + np.asarray(tokens, "<u2").tobytes()


def write_shards(folder, **kinds):
    folder.mkdir(parents=True, exist_ok=True)
    for kind, tokens in kinds.items():
        (folder / f"fineweb_{kind}_000000.bin").write_bytes(shard_bytes(tokens))
    return folder


def tokens_of(folder, kind):
    paths = sorted(Path(folder).glob(f"fineweb_{kind}_[0-9]*.bin"))
    return np.concatenate([np.fromfile(path, "<u2", offset=1024) for path in paths])


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def visible_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}
