"""`golf referee` on files that were doctored, lost or moved, and its verdict in a record and in a search."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import stock_script
from entries import golf, golf_json, refusal
from real_runs import copy_of_runs, edit
from referee_edits import EDITS, LORA, MIXER, SMALL, run_fork, write_fork
from support import make_dataset, read_result, tiny_env, write_shard

WHO = ["--name", "n", "--author", "a", "--github-id", "a"]
VAL = "fineweb_val_000000.bin"


@pytest.fixture
def run(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_of_runs(dataset, Path("runs")) / "tiny_seed1"


@pytest.fixture
def short_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_dataset(tmp_path / "data", val_documents=5)


def rewrite(run, **changes):
    (run / "result.json").write_text(json.dumps(read_result(run) | changes))


def doctor(run, change):
    """Change the stored losses, and make result.json agree with them."""
    nats = change(np.load(run / "losses.npy"))
    np.save(run / "losses.npy", nats)
    total = math.fsum(nats.tolist())
    rewrite(run, val_loss=total / len(nats), val_bpb=total / math.log(2) / read_result(run)["val_bytes"])


def inflate_bytes(run):
    result = read_result(run)
    size = round(1.01 * result["val_bytes"])
    bpb = result["val_bpb"] * result["val_bytes"] / size
    rewrite(run, val_bytes=size, val_bpb=bpb, data=result["data"] | {"val_bytes": size})


def lower_the_claim(run):
    rewrite(run, **{name: 0.99 * read_result(run)[name] for name in ("val_bpb", "val_loss")})


def lower_the_end(nats):
    nats[-len(nats) // 10 :] *= 0.9
    return nats


def last_word(capfd, run, *words):
    status, report = golf_json(capfd, "referee", run, *words)
    return status, report["findings"][-1]["check"], report["findings"][-1]["message"]


def test_a_sound_run_stands_with_its_evidence(run, capfd):
    status, out, err = golf(capfd, "referee", f"{run}.txt")
    assert status == 0 and f"running {run}/train_gpt.py" in err
    assert [line.split()[0] for line in out.splitlines()[1:-1]] == ["files", "sum", "counts", "prefixes", "losses"]
    assert out.endswith(f"The score of {read_result(run)['val_bpb']:.5f} bits per byte stands.\n")


DOCTORED = {
    "score": (lambda run: rewrite(run, val_bpb=3.0), "files"),
    "score and loss": (lower_the_claim, "sum"),
    "bytes": (inflate_bytes, "counts"),
    "every loss": (lambda run: doctor(run, lambda nats: 0.99 * nats), "replay"),
    "late losses": (lambda run: doctor(run, lower_the_end), "replay"),
    "order": (lambda run: doctor(run, np.flip), "replay"),
    "one more loss": (lambda run: np.save(run / "losses.npy", np.r_[np.load(run / "losses.npy"), 0]), "sum"),
    "no numbers": (lambda run: np.save(run / "losses.npy", np.load(run / "losses.npy") * np.nan), "sum"),
    "model": (lambda run: shutil.copy(run.with_name("tiny_seed2") / "model.bin", run), "files"),
    "overlaps": (lambda run: rewrite(run, overlaps=["Validation text is in training."]), "files"),
}


@pytest.mark.parametrize("name", DOCTORED)
def test_doctored_files_fail(name, run, capfd):
    change, check = DOCTORED[name]
    change(run)
    assert last_word(capfd, run, "--targets", 512)[:2] == (1, check)


def test_losses_lowered_late_in_an_adapting_run_fail(short_data, tmp_path, capfd):
    run = run_fork(tmp_path, short_data, **LORA | {"TTT_LORA_LR": 1e-4})
    doctor(run, lower_the_end)
    assert last_word(capfd, run, "--targets", 512)[:2] == (1, "replay")


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("losses.npy", None, "START_FROM="),
        ("losses.npy", b"\x93NUMPY", "is damaged"),
        ("model.bin", None, "whole folder"),
        ("train_gpt.py", b"raise SystemExit\n", "not the script that gave the score"),
        ("result.json", b"[1", "is damaged"),
    ],
)
def test_a_lost_file_is_no_verdict(run, capfd, name, content, advice):
    (run / name).unlink() if content is None else (run / name).write_bytes(content)
    status, _, message = last_word(capfd, run)
    assert status == 2 and advice in message


def test_a_run_from_before_losses_were_kept_is_judged_by_its_sums(run, capfd):
    (run / "losses.npy").unlink()
    rewrite(run, evaluations=None)
    assert last_word(capfd, run)[:2] == (0, "total")
    lower_the_claim(run)
    assert last_word(capfd, run)[:2] == (1, "total")


def test_moved_data_is_asked_for_and_a_record_says_that_it_was_not_judged(short_data, tmp_path, capfd):
    run = run_fork(tmp_path, short_data, ITERATIONS=2)
    moved = short_data.rename("moved")
    status, _, message = last_word(capfd, run)
    assert status == 2 and "--data" in message and "no fineweb_val" in refusal(capfd, "referee", run, "--data", run)
    status, out, err = golf(capfd, "record", run, *WHO)
    readme = Path(out.splitlines()[-1], "README.md").read_text()
    assert status == 0 and "could not judge seed 1337" in err and "--data" in err and "**not judged**" in readme
    for shard in moved.glob("fineweb_train_*"):
        shard.unlink()
    claims = golf_json(capfd, "record", run, *WHO, "--out", "judged", "--data", moved)[1]["submission"]
    assert claims["referee"]["1337"]["verdict"] == "stands"
    write_shard(moved / VAL, np.fromfile(moved / VAL, "<u2", offset=1024)[:-50])
    status, _, message = last_word(capfd, run, "--data", moved)
    assert status == 2 and "other shards" in message


def test_a_record_refuses_a_false_score_overlaps_and_a_log_that_is_not_the_results(run, capfd):
    sound = read_result(run)
    rewrite(run, overlaps=["40% of validation is in fineweb_train_000000.bin."])
    assert "40% of validation is in" in refusal(capfd, "record", run, *WHO)
    rewrite(run, overlaps=[])
    edit(run.with_suffix(".txt"), f"val_bpb:{sound['val_bpb']:.8f}", "val_bpb:3.00000000")
    assert "ends in 3.00000000" in refusal(capfd, "record", run, *WHO)
    lower_the_claim(run)
    assert "does not stand" in refusal(capfd, "record", run, *WHO) and not Path("records").exists()


def test_the_entry_of_an_edited_mixed_run_has_both_scores_its_edits_and_its_rules(short_data, tmp_path, capfd):
    run = run_fork(tmp_path, short_data, EDITS["other_activation"].changes, **MIXER | LORA)
    folder = Path(golf_json(capfd, "record", run, *WHO, "--targets", 256)[1]["folder"])
    readme = (folder / "README.md").read_text()
    result = read_result(run)
    assert all(f"**{result[name]:.5f}" in readme for name in ("val_bpb", "unmixed_bpb"))
    assert "**stands**" in readme and "leaky_relu" not in readme and "Not found" not in readme
    assert re.findall(r"`(\w+)`", re.search("^Changed or added: .*", readme, re.MULTILINE)[0]) == [
        "feed_forward",
        "rehearse",
    ]
    script = (folder / "train_gpt.py").read_text().split("\n")
    links = {name: script[int(line) - 1] for name, line in re.findall(r"\[`([\w.]+)`\]\(train_gpt.py#L(\d+)\)", readme)}
    assert all(f" {name.rpartition('.')[2]}" in line or "# Score first" in line for name, line in links.items())
    assert sum("# Score first" in line for line in links.values()) >= 1


def test_the_table_of_the_stock_script_is_current():
    assert stock_script.STOCK.read_text() == stock_script.table(), "run tests/stock_script.py"


@pytest.mark.slow
def test_a_search_passes_over_a_leader_whose_score_is_false(short_data, tmp_path, capfd):
    script = write_fork(tmp_path, EDITS["clipped_loss"].changes)
    settings = tiny_env(DATA_PATH=short_data, **SMALL | {"ITERATIONS": 2})
    table = "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items() if name != "RUN_ID")
    Path("s.toml").write_text(f"seeds = [1]\nscript = '{script}'\n[settings]\n{table}[grid]\nSCORE_CLIP = [5]\n")
    status, report = golf_json(capfd, "sweep", "s.toml")
    scores = {run["variant"]: run["val_bpb"] for run in report["runs"]}
    assert status == 0 and scores["trial1"] < scores["baseline"] and report["winner"]["name"] == "baseline"
    assert "fails the referee" in report["ranking"][1]["problem"]
    assert report["winner"]["referee"][0]["verdict"] == "stands"
