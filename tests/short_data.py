"""Data for a short run: the start of a real set, with its validation text cut to what one GPU scores in a short time.

usage: python -m short_data FOLDER VAL_TOKENS LONGEST_DOCUMENT, with the script's variables
"""

import itertools
import os
import shutil
import sys
from pathlib import Path

import numpy as np
from support import write_shard

import train_gpt as gpt
from golf import cli
from golf.data.audit.leaks import BLOCK, window_hashes
from golf.data.layout import find_shards, shard_name
from golf.launch.python_docs import write_python_docs

TRAIN_SHARDS = 2


def python_docs(folder):
    if not (folder / "manifest.json").exists():
        write_python_docs(text := folder.with_suffix(".jsonl"))
        options = "--vocab-size=8192", "--caseops", "--val-docs=100"
        status = cli.main(["data", "build", str(text), "--out", str(folder), *options])
        gpt.need(status == 0, "there is no data, and none could be built; the cause is above. Set DATA_PATH.")
    return folder


def open_source(env, spare):
    """The data that the variables ask for, or else Python's documentation, built in the folder `spare`."""
    cfg = gpt.Config.from_env(env)
    if not cfg.data_path and not gpt.find_data(cfg).is_dir():
        cfg = gpt.Config.from_env(env | {"DATA_PATH": str(python_docs(spare / "python_docs"))})
    return gpt.Dataset(cfg, gpt.Log(silent=True))


def read_validation(folder, tokens):
    """The first tokens as row 0, and their byte counts as row 1 if the set has those."""
    kinds = filter(None, (find_shards(folder, "val"), find_shards(folder, "val_bytes")))
    return np.stack([np.concatenate([gpt.read_shard(shard) for shard in shards])[:tokens] for shards in kinds])


def write_validation(folder, val):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for kind, row in zip(("val", "val_bytes"), val):
        write_shard(folder / shard_name(kind, 0), row)


def document_edges(tokens, bos_id):
    return np.unique([0, *np.flatnonzero(tokens == bos_id), len(tokens)])


def with_long_document(val, bos_id, length):
    """Join the last documents into one of at least this length, unless there is one."""
    edges = document_edges(val[0], bos_id)
    if np.diff(edges).max() >= length:
        return val
    starts = edges[:-1]
    joined = edges[-1] - starts - np.arange(len(starts))[::-1]  # From each start to the end, less the later markers.
    first = np.flatnonzero(joined >= length).max(initial=0)
    return np.delete(val, starts[first + 1 :], axis=1)


def without_repeats(val, bos_id, train):
    """Drop each document that shares a block of tokens with the training text or with earlier validation text."""
    hashes = window_hashes(val[0])
    is_new = np.zeros(len(hashes), bool)
    is_new[np.unique(hashes, return_index=True)[1]] = True
    is_new &= ~np.isin(hashes, window_hashes(train))
    kept = np.zeros(val.shape[1], bool)
    for start, end in itertools.pairwise(document_edges(val[0], bos_id)):
        kept[start:end] = end - start > BLOCK and is_new[start : end - BLOCK + 1].all()
    return val[:, kept]


def write_portable(data, folder, train_tokens, val_tokens, longest):
    """A small set that needs no other file. Returns its validation tokens."""
    gpt.need(data.train, f"{data.folder} has no training shards. Fetch one, or name some text.")
    bos_id = data.tokenizer.bos_id
    train = gpt.read_shard(data.train[0])[:train_tokens]
    val = without_repeats(read_validation(data.folder, 4 * val_tokens), bos_id, train)
    gpt.need(val.size, "every validation document repeats other text. Give more varied text.")
    spare = longest // BLOCK  # Joining documents takes their markers away.
    val = with_long_document(val[:, : val_tokens + spare], bos_id, longest)
    val[1:, 1:] = data.tokenizer.target_bytes(val[0])  # With no manifest, counts must be of what the tokens spell.
    write_validation(folder, val)
    write_shard(folder / shard_name("train", 0), train)
    shutil.copyfile(data.tokenizer_path, folder / data.tokenizer_path.name)
    return val[0]


def write_cut(data, folder, val_tokens, longest):
    """A set that links to the source's training shards. Returns its validation tokens."""
    val = read_validation(data.folder, val_tokens + longest // BLOCK)
    val = with_long_document(val, data.tokenizer.bos_id, longest)
    write_validation(folder, val)
    for path in (*data.train[:TRAIN_SHARDS], data.tokenizer_path):
        (folder / path.name).symlink_to(path.absolute())
    return val[0]


def describe(val, tokenizer):
    lengths = np.diff(document_edges(val, tokenizer.bos_id))
    return f"ids:{tokenizer.vocab_size} val_tokens:{len(val)} documents:{len(lengths)} longest:{lengths.max()}"


def main(folder, val_tokens, longest):
    data = open_source(dict(os.environ), folder.parent)
    print(describe(write_cut(data, folder, val_tokens, longest), data.tokenizer))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    except gpt.UserError as error:
        sys.exit(f"error: {error}")
