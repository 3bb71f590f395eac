import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from entries import STAND_IN, golf, golf_json, refusal, wait_for
from support import ROOT, SCRIPT, process_env, read_result, tiny_env, train

SPEC = """\
seeds = [1, 2]
script = "script.py"
[settings]
SCORE = 1.5
[gates]
val_bpb = { min = 1.4, max = 1.6 }
[variants.plain]
[variants.other]
settings = { SCORE = 1.58 }
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STAND_IN, "script.py")
    Path("trial.toml").write_text(SPEC)
    return Path("trial.toml")


def starts():
    return {path.parent.name: path.read_text().split() for path in Path("logs/trial").glob("*/starts")}


def test_each_variant_runs_each_seed_once(spec, capfd):
    for _ in range(2):
        status, report = golf_json(capfd, "sweep", spec)
        scores = [(run["variant"], run["seed"], round(run["val_bpb"], 2)) for run in report["runs"]]
        assert scores == [("plain", 1, 1.51), ("other", 1, 1.59), ("plain", 2, 1.52), ("other", 2, 1.6)]
        assert (status, report["passed"]) == (0, True)
        assert starts() == {f"{name}_seed{seed}": ["1"] for name in ("plain", "other") for seed in (1, 2)}


@pytest.mark.parametrize(
    ("setting", "outcome"),
    [
        ("SCORE=1.6", "failed: val_bpb 1.61 is above 1.6"),
        ("SCORE=1.3", "failed: val_bpb 1.31 is below 1.4"),
        ("SCORE=nan", "failed: val_bpb nan"),
        ("FAULT=over", "failed: over the size limit"),
        ("FAULT=crash", "unfinished: the loss is not finite"),
        ("FAULT=raise", "unfinished: ZeroDivisionError: a slip in an edit"),
        ("FAULT=die", "unfinished: ended by signal 9"),
    ],
)
def test_the_exit_status_tells_of_any_failure_and_the_other_runs_go_on(spec, capfd, setting, outcome):
    status, out, _ = golf(capfd, "sweep", spec, setting, "--only", "plain")
    assert status == 1 and outcome in out.splitlines()[1]
    assert starts().keys() == {"plain_seed1", "plain_seed2"}


def test_a_run_gets_one_line_and_a_warning_is_shown_once(spec, capfd):
    spec.write_text(SPEC + "[variants.bad]\nsettings.FAULT = 'crash'")
    assert golf(capfd, "sweep", spec, "--seeds", 1)[2].splitlines() == [
        "sweep: plain_seed1 (1 of 3): val_bpb 1.51000",
        "sweep:   warning: plain_seed1 only pretends to train.",
        "sweep: other_seed1 (2 of 3): val_bpb 1.59000",
        "sweep: bad_seed1 (3 of 3): failed: the loss is not finite (see logs/trial/.output/bad_seed1.out)",
    ]
    assert "\ndone\n" in golf(capfd, "sweep", spec, "--seeds", 2, "--only", "plain", "--verbose")[2]


def test_a_gate_on_a_missing_figure_fails(spec, capfd):
    spec.write_text(SPEC.replace("[gates]", "[gates]\nfloat_plain_bpb.max = 9"))
    status, report = golf_json(capfd, "sweep", spec, "--seeds", 1)
    assert status == 1 and report["runs"][0]["breaches"] == ["float_plain_bpb was not measured"]


def test_results_of_other_settings_or_code_are_not_passed_off_as_new(spec, capfd):
    one = ["--only", "plain", "--seeds", 1]
    golf(capfd, "sweep", spec, *one)
    assert "SCORE changed since" in refusal(capfd, "sweep", spec, "SCORE=1.45")
    assert "NOTE changed since" in refusal(capfd, "sweep", spec, "NOTE=x")
    Path("script.py").write_text(STAND_IN.read_text().replace("/ 100", "/ 50"))
    assert "the script changed since" in refusal(capfd, "sweep", spec)
    for flags, score in ((["--allow-stale"], 1.51), (["--out-dir", "new"], 1.52)):
        assert golf_json(capfd, "sweep", spec, *one, *flags)[1]["runs"][0]["val_bpb"] == pytest.approx(score)
    assert starts() == {"plain_seed1": ["1"]}


def test_a_stop_reaches_the_run_and_the_same_command_goes_on(spec, capfd):
    words = ["sweep", str(spec), "FAULT=wait", "--seeds", "1", "--only", "plain"]
    sweep = subprocess.Popen([sys.executable, "-m", "golf", *words], env=process_env({}))
    try:
        wait_for(lambda: starts().get("plain_seed1") or sweep.poll() is not None)
    finally:
        sweep.send_signal(signal.SIGTERM)
    assert sweep.wait() == 130 and Path("logs/trial/plain_seed1/saved").exists()
    assert golf(capfd, *words)[0] == 0 and starts() == {"plain_seed1": ["1", "1"]}


def test_a_run_that_outlives_a_killed_sweep_is_waited_for_and_not_started_again(spec):
    command = [sys.executable, "-m", "golf", "sweep", str(spec), "FAULT=hold", "--seeds", "1", "--only", "plain"]
    killed = subprocess.Popen(command, env=process_env({}))
    try:
        wait_for(lambda: starts().get("plain_seed1") or killed.poll() is not None)
        killed.kill()
        again = subprocess.Popen(command, env=process_env({}), stderr=subprocess.PIPE, text=True)
        assert "still running from an earlier command" in again.stderr.readline()
    finally:
        Path("release").touch()
    assert "val_bpb 1.51000" in again.communicate()[1]
    assert (killed.wait(), again.returncode, starts()) == (-signal.SIGKILL, 0, {"plain_seed1": ["1"]})


def test_pack_and_processes(spec, capfd):
    spec.write_text("pack = true\nprocesses = 2\n" + SPEC)
    assert golf(capfd, "sweep", spec, "--seeds", 1, "--only", "plain")[0] == 0
    assert starts() == {"plain_seed1": ["2"]}
    packed = golf_json(capfd, "pack", "script.py")[1]["bytes_out"]
    assert read_result(Path("logs/trial/plain_seed1"))["bytes_code"] == packed != STAND_IN.stat().st_size


def test_a_dry_run_prints_commands_that_work_and_writes_nothing(spec, capfd):
    status, out, _ = golf(capfd, "sweep", spec, "NOTE=a b; $c", "--dry-run")
    assert status == 0 and len(out.splitlines()) == 4 and not Path("logs").exists()
    subprocess.run(["bash", "-c", out.splitlines()[0]], check=True)
    assert read_result(Path("logs/trial/plain_seed1"))["config"]["note"] == "a b; $c"
    planned = golf_json(capfd, "sweep", spec, "NOTE=a b; $c", "--dry-run")[1]["runs"]
    assert [run["finished"] for run in planned] == [True, False, False, False]
    assert golf(capfd, "sweep", spec, "NOTE=a b; $c", "--dry-run", "--slurm")[1].count("#!/bin/bash") == 3


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["SCORES=1"], "Did you mean SCORE?"),
        (["SEED=1"], "use seeds"),
        (["plain"], "NAME=VALUE"),
        (["--only", "plane"], "--only takes: plain, other"),
        (["--seeds", "1", "1"], "different whole numbers"),
    ],
)
def test_bad_input_is_refused_before_any_run(spec, capfd, words, cause):
    assert cause in refusal(capfd, "sweep", spec, *words) and not Path("logs").exists()


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_are_settings_that_the_script_takes(example, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("unpacked.toml").write_text(example.read_text().replace("pack = true", ""))  # Packing takes seconds.
    runs = len(golf_json(capfd, "sweep", "unpacked.toml", "--dry-run")[1]["runs"])
    assert runs == 12 if example.stem == "ablate" else runs % 3 == 0  # The ablation alone has one seed.
    assert "NUM_HEADS" in refusal(capfd, "sweep", "unpacked.toml", "NUM_HEADS=7")


@pytest.mark.slow
def test_from_the_packed_script_to_a_record_that_runs_in_its_own_folder(dataset, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(dataset, "data/tiny")
    code = golf_json(capfd, "pack", SCRIPT)[1]["bytes_out"]
    assert code < 0.18 * SCRIPT.stat().st_size
    budget = 30_000  # Less than the model would take, so the export has to search.
    settings = tiny_env(DATA_PATH="data/tiny", ARTIFACT_BYTES=code + budget)
    table = "".join(f"{name} = {json.dumps(value)}\n" for name, value in settings.items() if name != "RUN_ID")
    Path("tiny.toml").write_text(f'seeds = [5]\nscript = "build/packed/train_gpt.py"\n[settings]\n{table}')
    assert golf(capfd, "sweep", "tiny.toml")[0] == 0

    # Equal only if the export's search depends on the model's budget alone, and not on ARTIFACT_BYTES.
    train(dataset, "readable", SEED=5, ARTIFACT_BYTES=SCRIPT.stat().st_size + budget)
    assert Path("readable/run/model.bin").read_bytes() == Path("logs/tiny/tiny_seed5/model.bin").read_bytes()

    folder = Path(golf_json(capfd, "record", "logs/tiny", "--name=n", "--author=a", "--github-id=a")[1]["folder"])
    command = re.search(r"^SEED=.*?train_gpt.py$", (folder / "README.md").read_text(), re.MULTILINE | re.DOTALL)[0]
    env = process_env({"PYTHONPATH": "", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"})
    subprocess.run(["bash", "-c", command], cwd=folder, env=env, check=True)
    assert read_result(folder / "logs/window_s5")["val_bpb"] == read_result(Path("logs/tiny/tiny_seed5"))["val_bpb"]
