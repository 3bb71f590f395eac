"""`golf record` on runs that were scored again, moved, or written by released commits."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
from entries import OFFICIAL_BYTES, golf_json, refusal
from forks import Fork
from real_runs import SETTINGS, copy_of_runs, edit
from support import ROOT, SCRIPT, read_result, tiny_env, train

import train_gpt as gpt
from golf.runs.logs import find_logs
from golf.submit.scorings import best_entry

WHO = ["--name", "Again", "--author", "A", "--github-id", "a"]
RELEASED = ROOT / "tests/script/golden/released"
AGAIN = SETTINGS | {"SEED": 1, "RUN_ID": "tiny_seed1", "RESUME": 1, "EVAL_STRIDE": 16}


@pytest.fixture
def runs(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_of_runs(dataset, Path("runs"))


def record(capfd, path):
    capfd.readouterr()
    status, report = golf_json(capfd, "record", path, *WHO)
    assert status == 0
    return Path(report["folder"]), report["submission"]


def test_scoring_with_another_script_leaves_the_first_score_to_record(runs, dataset, tmp_path, capfd):
    run = runs / "tiny_seed1"
    first = read_result(run)["val_bpb"]
    edited = Fork(tmp_path, dataset, [("import abc\n", "import abc  # A comment.\n")])
    assert edited.gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=runs, **AGAIN)) == 0
    folder, claims = record(capfd, run)
    assert claims["val_bpb"] == pytest.approx(first, abs=1e-7) != read_result(run)["val_bpb"]
    assert (folder / "train_gpt.py").read_bytes() == SCRIPT.read_bytes()
    assert claims["seed_results"]["1"]["evaluation_attempts"] == 2 and claims["referee"]["1"]["verdict"] == "stands"
    assert golf_json(capfd, "referee", run)[1]["verdict"] == "stands"

    shutil.rmtree(folder)
    third = train(dataset, runs, **AGAIN | {"EVAL_STRIDE": 24})
    assert record(capfd, run)[1]["val_bpb"] == pytest.approx(third["val_bpb"], abs=1e-7)


def test_scoring_one_seed_again_leaves_the_three_to_record(runs, dataset):
    scores = [log.val_bpb for log in find_logs([runs])]
    train(dataset, runs, **AGAIN)
    assert [log.val_bpb for log in best_entry(find_logs([runs]), any_time=False)] == scores


def test_scoring_on_a_smaller_machine_leaves_the_record_track_open(runs, dataset):
    (log,) = find_logs([runs / "tiny_seed1"])
    for path in (log.path, log.folder / "log.txt"):
        edit(path, json.dumps(log.environment), json.dumps(log.environment | {"device": "H100", "processes": 8}))
        edit(path, json.dumps(log.data), json.dumps(log.data | {"val_bytes": OFFICIAL_BYTES}))
    train(dataset, runs, **AGAIN)
    (chosen,) = best_entry(find_logs([log.folder]), any_time=False)
    assert (chosen.val_bpb, chosen.folder) == (log.val_bpb, log.folder / "scores/1")


@pytest.mark.parametrize("fault", ["lost", "replaced"])
def test_the_folder_alone_gives_a_record_with_its_training(runs, dataset, capfd, fault):
    beside = runs / "tiny_seed1.txt"
    beside.unlink() if fault == "lost" else shutil.copy(runs / "tiny_seed2.txt", beside)
    assert [log.seed for log in find_logs([runs])] == [1, 2, 3]
    result = train(dataset, runs, **AGAIN)
    beside.unlink()
    folder, claims = record(capfd, runs / "tiny_seed1")
    assert claims["val_bpb"] == pytest.approx(result["val_bpb"], abs=1e-7)
    assert "\nstep:1/20 train_loss:" in (folder / "train_seed1.log").read_text()


def test_a_run_that_has_lost_both_logs_is_refused(runs, dataset, capfd):
    for name in ("tiny_seed1.txt", "tiny_seed1/log.txt"):
        (runs / name).unlink()
    train(dataset, runs, **AGAIN)
    assert "has lost its training" in refusal(capfd, "record", runs / "tiny_seed1", *WHO)


@pytest.mark.parametrize("commit", ["3d5d417", "4a1055f"])
def test_a_released_commits_folder_resumes_scores_again_and_records(commit, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASED / "data", "data")
    with tarfile.open(RELEASED / f"finished_{commit}.tar.xz") as archive:
        archive.extractall(filter="data")
    run = Path("logs/window")
    first, script, model = read_result(run), (run / "train_gpt.py").read_bytes(), (run / "model.bin").read_bytes()
    env = json.loads((RELEASED / "expected.json").read_text())["window"]["variables"] | {"DATA_PATH": "data"}
    assert gpt.main(env) == 0 and "is finished" in capfd.readouterr().out and read_result(run) == first
    assert gpt.main(env | {"EVAL_STRIDE": "16"}) == 0 and "train_loss" not in capfd.readouterr().out
    assert read_result(run)["val_bpb"] != first["val_bpb"] and (run / "model.bin").read_bytes() == model
    folder, claims = record(capfd, run)
    assert claims["val_bpb"] == pytest.approx(first["val_bpb"], abs=1e-7)
    assert (folder / "train_gpt.py").read_bytes() == script and claims["referee"]["1337"]["verdict"] == "stands"
