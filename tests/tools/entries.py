"""Made-up entries in the challenge's log forms, and ways to call `golf` and wait for it, for the tests of its tools."""

import json
import math
import statistics
import time
from pathlib import Path

from golf.cli import main

OFFICIAL_BYTES = 151_080_891
TOKENS = 62_021_845
STAND_IN = Path(__file__).with_name("stand_in.py")


def golf(capfd, *words):
    """The exit status, standard output and standard error of one command."""
    capfd.readouterr()
    status = main([str(word) for word in words])
    return status, *capfd.readouterr()


def golf_json(capfd, *words):
    status, out, err = golf(capfd, *words, "--json")
    assert out, err
    return status, json.loads(out)


def refusal(capfd, *words):
    """The one line that bad input must get."""
    status, out, err = golf(capfd, *words)
    assert (status, out) == (2, "")
    assert err.startswith("error: ") and err.count("\n") == 1
    return err


def loss_for(bpb, val_bytes=OFFICIAL_BYTES, tokens=TOKENS):
    return bpb * math.log(2) * val_bytes / tokens


def log_text(seed=1, bpb=1.2, size=15_900_000, train_ms=590_000, eval_ms=90_000, lr=0.04, gpus=8, **text):
    """A log as the challenge's starter script prints it."""
    loss = loss_for(bpb, **text)
    return f"""\
val_loader:shards pattern=./data/fineweb_val_*.bin tokens:{text.get("tokens", TOKENS)}
world_size:{gpus} grad_accum_steps:1
tie_embeddings:True matrix_lr:{lr}
seed:{seed}
warmup_step:20/20
step:0/9000 val_loss:6.9300 val_bpb:4.1000 train_time:0ms step_avg:0.01ms
step:100/9000 train_loss:3.2000 train_time:8000ms step_avg:80.00ms
step:200/9000 train_loss:2.7000 train_time:17000ms step_avg:85.00ms
step:7000/9000 val_loss:2.0100 val_bpb:1.1900 train_time:{train_ms}ms step_avg:84.00ms
stopping_early: wallclock_cap train_time:{train_ms}ms step:7000/9000
Code size: 9 bytes
Total submission size: 67000009 bytes
Total submission size int8+zlib: {size} bytes
final_int8_zlib_roundtrip val_loss:{loss:.4f} val_bpb:{bpb:.4f} eval_time:{eval_ms}ms
final_int8_zlib_roundtrip_exact val_loss:{loss:.8f} val_bpb:{bpb:.8f}
"""


def write_entry(folder, scores=(1.2001, 1.2004, 1.2010), claims=None, **figures):
    """A folder that passes every check, unless `claims` or the logs' `figures` spoil it."""
    folder.mkdir(parents=True)
    for seed, bpb in enumerate(scores, 1):
        (folder / f"train_seed{seed}.log").write_text(log_text(seed, bpb, **figures))
    mean = round(statistics.mean(scores), 8)
    honest = {"author": "a", "github_id": "a", "name": "n", "date": "2026-04-01", "val_bpb": mean}
    (folder / "submission.json").write_text(json.dumps(honest | (claims or {})))
    (folder / "README.md").write_text(f"Scores {mean:.4f}.\n")
    (folder / "train_gpt.py").write_text("print(1)\n")
    return folder


def wait_for(condition, seconds=300):
    """The bound only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
