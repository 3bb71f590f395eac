"""Real runs that were emulated, cut or finished on another machine, in the commands that read runs."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from entries import golf, golf_json
from real_runs import edit
from support import read_result, tiny_env, train, write_shard

import train_gpt as gpt
from golf.runs.logs import read_log

WHO = ["--name", "Thrift", "--author", "Zoe", "--github-id", "zoe"]
EMULATED = {"EMULATE_GPUS": 8, "EMULATE_STEP_MS": 100, "MAX_WALLCLOCK_SECONDS": 1, "GPTQ_RESERVE_MS": 200}
H100 = "NVIDIA H100 80GB HBM3"
CUT = 300


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def record(capfd, *runs):
    status, report = golf_json(capfd, "record", *runs, *WHO)
    assert status == 0
    folder = Path(report["folder"])
    return folder, report["submission"], (folder / "README.md").read_text()


def move_to_h100s(run):
    """Rewrite the launches so far as if 8 H100s had made them."""
    machine = read_log(run / "log.txt").environment
    for log in (run / "log.txt", run.with_suffix(".txt")):
        edit(log, json.dumps(machine), json.dumps(machine | {"device": H100, "processes": 8, "torch": "2.9.1+cu128"}))


def faults_as_a_record(capfd, folder):
    claimed = shutil.copytree(folder, Path("track_10min_16mb", folder.name))
    edit(claimed / "submission.json", '"non_record_16mb"', '"10min_16mb"')
    status, report = golf_json(capfd, "verify", claimed)
    assert status == 1
    return " ".join(finding["message"] for finding in report["findings"] if finding["status"] == "fault")


def test_emulated_seeds_from_unlike_machines_are_one_group_and_never_a_record(dataset, capfd):
    train(dataset, "runs", SEED=1, RUN_ID="a", **EMULATED)
    train(dataset, "runs", SEED=2, RUN_ID="b", MICRO_BATCH_TOKENS=128, **EMULATED)
    move_to_h100s(Path("runs/a"))
    (group,) = golf_json(capfd, "compare", "runs")[1]["groups"]
    assert (group["seeds"], group["emulated"]) == ([1, 2], True)
    assert H100 in record(capfd, "runs", "--out", "both")[1]["hardware"]

    folder, claims, readme = record(capfd, "runs/a")
    assert claims["track"] == "non_record_16mb" and "EMULATE_GPUS=8" in claims["non_record_reasons"][0]
    assert claims["seed_results"]["1"]["emulated"] == {"gpus": 8, "step_ms": [100], "measured": False}
    assert "The clock was emulated" in readme and "EMULATE_STEP_MS=100" in readme
    assert "emulated clock" in faults_as_a_record(capfd, folder)


@pytest.mark.parametrize("sidecar", [False, True])
def test_a_cut_run_is_refereed_diffed_and_marked(dataset, capfd, sidecar):
    data = shutil.copytree(dataset, Path("data"))
    if sidecar:
        sizes = gpt.load_tokenizer(data / "tokenizer.model").target_bytes(
            gpt.read_shard(data / "fineweb_val_000000.bin")
        )
        write_shard(data / "fineweb_val_bytes_000000.bin", np.r_[0, sizes])
    first, second = (train(data, "runs", SEED=seed, RUN_ID=seed, VAL_MAX_TOKENS=CUT) for seed in (1, 2))
    difference = golf_json(capfd, "diff", "runs/1", "runs/2")[1]["difference_bpb"]
    assert difference == pytest.approx(second["val_bpb"] - first["val_bpb"], abs=1e-6)

    folder, claims, readme = record(capfd, "runs/1")
    assert (claims["val_max_tokens"], claims["val_tokens"], claims["referee"]["1"]["verdict"]) == (CUT, CUT, "stands")
    assert f"VAL_MAX_TOKENS={CUT}" in claims["non_record_reasons"][1] and "That text is cut" in readme
    assert "VAL_MAX_TOKENS" in faults_as_a_record(capfd, folder)

    Path("runs/2/result.json").write_text(json.dumps(second | {"val_max_tokens": None}))
    status, out, _ = golf(capfd, "referee", "runs/2")
    assert status == 1 and f"the run scored {CUT} targets, but the text has" in out


def test_a_run_that_is_finished_on_another_machine_reports_both(dataset, capfd):
    assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR="dear", STOP_AFTER="train", PRICE_PER_HOUR=20)) == 0
    move_to_h100s(Path("dear/run"))
    shutil.move("dear/run", Path("cheap/run").absolute())
    train(dataset, "cheap", RESUME=1, PRICE_PER_HOUR=1)
    here = read_result(Path("cheap/run"))["environment"]

    _, claims, readme = record(capfd, "cheap/run")
    assert (claims["hardware"], claims["pytorch_version"]) == (f"{H100} (8 processes)", "2.9.1+cu128")
    assert (claims["scored_on"], claims["track"]) == (f"{here['device']} (1 process)", "non_record_16mb")
    assert f"It was trained on {H100}" in readme and "was scored on" in readme and "--nproc_per_node=8" in readme
    assert "STOP_AFTER" not in readme and "PRICE_PER_HOUR" not in readme
