"""Three seeds of a tiny real run, trained once for all the tests that read runs."""

import functools
import shutil

from support import train

SETTINGS = {"VAL_LOSS_EVERY": 6, "ITERATIONS": 20, "ADAM_WD": 0.01}


@functools.cache
def _trained(dataset):
    out_dir = dataset.parent / "three_seeds"
    for seed in (1, 2, 3):
        train(dataset, out_dir, SEED=seed, RUN_ID=f"tiny_seed{seed}", **SETTINGS)
    return out_dir


def copy_of_runs(dataset, folder):
    return shutil.copytree(_trained(dataset), folder)


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def unfinish(run):
    """Leave a run as it was while it trained."""
    log = run.with_name(run.name + ".txt")
    log.write_text(log.read_text(encoding="utf-8").rpartition("\ntrained:")[0] + "\n", encoding="utf-8")
    (run / "result.json").unlink()
