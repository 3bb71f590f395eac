"""Data for a short run: a few shards of a real set, with its validation text cut to what one GPU scores in seconds."""

import shutil

import numpy as np
from support import write_shard

import train_gpt as gpt
from golf import cli
from golf.launch.python_docs import write_python_docs

VAL_TOKENS, TRAIN_SHARDS = 250_000, 2


def python_docs(folder):
    if not (folder / "manifest.json").exists():
        write_python_docs(text := folder.with_suffix(".jsonl"))
        status = cli.main(["data", "build", str(text), "--out", str(folder), "--vocab-size=1024", "--val-docs=20"])
        gpt.need(status == 0, "there is no data, and none could be built; the cause is above. Set DATA_PATH.")
    return folder


def short_dataset(env, folder):
    """Write it into `folder`, and return the variables that name it."""
    cfg = gpt.Config.from_env(env)
    if not cfg.data_path and not gpt.find_data(cfg).is_dir():
        cfg = gpt.Config.from_env(env | {"DATA_PATH": str(python_docs(folder.with_name("python_docs")))})
    data = gpt.Dataset(cfg, gpt.Log(silent=True))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for shard in data.train[:TRAIN_SHARDS]:
        (folder / shard.name).symlink_to(shard.absolute())
    for kind in ("val", "val_bytes"):
        if shards := sorted(data.folder.glob(f"fineweb_{kind}_[0-9]*.bin")):
            tokens = np.concatenate([gpt.read_shard(shard) for shard in shards])
            write_shard(folder / f"fineweb_{kind}_000000.bin", tokens[:VAL_TOKENS])
    return {"DATA_PATH": str(folder), "TOKENIZER_PATH": str(data.tokenizer_path.absolute())}
