"""Whole runs in one process: the outputs, the clock, START_FROM, and that each training switch has its effect."""

import itertools
import json
import math
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
import torch
from support import FRONTIER, SCRIPT, process_env, read_result, run_script, tiny_env, train

import train_gpt as gpt

QUICK = {"ITERATIONS": 10, "WARMUP_STEPS": 0, "EVAL_MODE": "plain", "GPTQ_CALIBRATION_BATCHES": 1}
ROUNDING = 2e-5  # Summing in another order moves a tiny run's weights by less than this share of their norm.


@pytest.fixture(scope="module")
def finished(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(dataset, out, VAL_LOSS_EVERY=5)
    return out / "run"


def log_of(folder):
    return folder.with_suffix(".txt").read_text().split("=" * 100 + "\n")[-1]


def test_the_log_keeps_the_challenges_forms(finished):
    log, result = log_of(finished), read_result(finished)
    assert finished.with_suffix(".txt").read_text().startswith(SCRIPT.read_text())
    four, timing = r"\d+\.\d{4}", r"train_time:\d+ms step_avg:\d+\.\d\dms"
    for form in (
        rf"model_params:{result['model_params']}",
        rf"step:1/12 train_loss:{four} {timing}",
        rf"step:5/12 val_loss:{four} val_bpb:{four} {timing}",
        rf"Code size: {SCRIPT.stat().st_size} bytes",
        rf"Total submission size int6: {SCRIPT.stat().st_size + (finished / 'model.bin').stat().st_size} bytes",
        rf"final_int6_sliding_window val_loss:{four} val_bpb:{four} eval_time:\d+ms",
        rf"final_int6_sliding_window_exact val_loss:{result['val_loss']:.8f} val_bpb:{result['val_bpb']:.8f}",
        r"tensor:blocks.0.mlp.up.weight bytes:\d+ bits_per_weight:\d\.\d{3}",
        r"trained: final_lr_scale:0.1250 weights:ema\+swa recompiles:0",
    ):
        assert re.search(f"^{form}$", log, re.MULTILINE), form
    assert log.endswith(
        f"final_int8_zlib_roundtrip_exact val_loss:{result['val_loss']:.8f} val_bpb:{result['val_bpb']:.8f}\n"
    )


def test_the_result_and_the_metrics(finished):
    result = read_result(finished)
    assert result["val_bpb"] == pytest.approx(
        result["val_loss"] * result["val_tokens"] / math.log(2) / result["val_bytes"]
    )
    assert result["val_loss"] < 0.8 * math.log(result["config"]["vocab_size"])
    assert 0 < abs(result["artifact_plain_bpb"] - result["float_plain_bpb"]) < 0.01
    assert result["verdict"] == {"size": True, "train_time": True, "eval_time": True}
    assert result["train_seconds"] > result["loop_seconds"] > 0 and result["steps"] == 12
    events = [json.loads(line) for line in (finished / "metrics.jsonl").read_text().splitlines()]
    steps = [event for event in events if event["event"] == "step"]
    assert [event["step"] for event in steps] == list(range(1, 13))
    assert all(event["grad_norm"] > 0 and event["param_norm"] > 0 for event in steps)


def test_warm_up_validation_and_rehearsal_leave_no_trace(dataset, finished, tmp_path):
    train(dataset, tmp_path, WARMUP_STEPS=0, VAL_LOSS_EVERY=0)
    assert (tmp_path / "run/model.bin").read_bytes() == (finished / "model.bin").read_bytes()


@pytest.fixture(scope="module")
def plain(dataset, tmp_path_factory):
    return outcome(dataset, tmp_path_factory.mktemp("plain"))


def outcome(dataset, out, **settings):
    """A quick run's float weights, and its final loss."""
    loss = train(dataset, out, **QUICK | settings)["val_loss"]
    weights = gpt.read_model(out / "run/weights.pt")["weights"]
    return torch.cat([weight.flatten() for weight in weights.values()]), loss


def differ(first, second):
    """Training went elsewhere by more than rounding; or it went the same to the bit, and then the score did not."""
    moved = (first[0] - second[0]).norm() / first[0].norm()
    return moved > ROUNDING or (moved == 0 and first[1] != second[1])


@pytest.mark.parametrize(
    "switch",
    [
        "SEED=1", "SHUFFLE_SHARDS=1", "NUM_GPUS_LONG=0", "VIRTUAL_GPUS=4", "TRAIN_SEQ_LEN=16", "TRAIN_SEQ_LEN_LONG=0",
        "QK_GAIN_INIT=4", "TIED_EMBED_INIT_STD=0.02", "MATRIX_LR=0.01", "MUON_WD=0", "MUON_MOMENTUM=0.5",
        "MUON_MOMENTUM_WARMUP_START=0.5", "MUON_MOMENTUM_WARMUP_STEPS=0", "MUON_BACKEND_STEPS=3",
        "MUON_POLAR_EXPRESS=1", "TIED_EMBED_LR=0.01", "SCALAR_LR=0.01", "ADAM_WD=0", "EMBED_WD=0", "BETA1=0.5",
        "BETA2=0.5", "ADAM_EPS=1e-3", "GRAD_CLIP_NORM=0", "WARMDOWN_ITERS=0", "WARMDOWN_FRAC=0.5", "MIN_LR=0.5",
        "EMA_DECAY=0", "SWA_ENABLED=0", "LATE_QAT_THRESHOLD=0", "USE_GPTQ=0", "GPTQ_CALIBRATION_BATCHES=2",
        "EXPORT=trellis", "COMPUTE_DTYPE=bfloat16", "EVAL_MODE=stream", "TTT_ENABLED=1 TTT_CHUNK_TOKENS=2048",
    ],
)  # fmt: skip
@pytest.mark.slow
def test_each_switch_changes_the_run(dataset, tmp_path, plain, switch):
    assert differ(plain, outcome(dataset, tmp_path, **dict(word.split("=") for word in switch.split())))


def test_rounding_alone_does_not_pass_for_a_switchs_effect(dataset, tmp_path, plain):
    reordered = outcome(dataset, tmp_path, MICRO_BATCH_TOKENS=64)
    assert not torch.equal(plain[0], reordered[0]) and not differ(plain, reordered)


@pytest.mark.parametrize(
    ("base", "changes"),
    [({"TIE_EMBEDDINGS": 0}, {"EMBED_LR": 0.1, "HEAD_LR": 0.1}), (FRONTIER, {"ENABLE_LOOPING_AT": 0.8})],
)
def test_switches_of_other_models_change_the_run(dataset, tmp_path, base, changes):
    variants = [{}, *({name: value} for name, value in changes.items())]
    runs = [outcome(dataset, tmp_path / str(i), **base | change) for i, change in enumerate(variants)]
    assert all(differ(a, b) for a, b in itertools.combinations(runs, 2))


def test_a_taken_name_gets_a_suffix(dataset, finished, tmp_path):
    shutil.copytree(finished, tmp_path / "run")
    (tmp_path / "run_2.txt").write_text("someone's log")
    assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, **QUICK)) == 0
    assert read_result(tmp_path / "run_3")["run_id"] == "run_3"
    assert read_result(tmp_path / "run") == read_result(finished)


@pytest.mark.parametrize("name", ["weights.pt", "model.bin"])
def test_start_from_takes_the_shape_from_the_file(dataset, finished, tmp_path, name):
    env = {"DATA_PATH": dataset, "OUT_DIR": tmp_path, "START_FROM": finished / name, "RUN_ID": "again", "NUM_LAYERS": 7}
    assert (
        gpt.main({key: str(value) for key, value in env.items()} | {"COMPUTE_DTYPE": "float32", "USE_GPTQ": "0"}) == 0
    )
    key, again = "float_plain_bpb" if name == "weights.pt" else "val_bpb", read_result(tmp_path / "again")
    assert (again[key], again["steps"]) == (read_result(finished)[key], 0)


def test_a_cap_one_byte_under_the_natural_size_is_met(dataset, finished, tmp_path):
    cap = read_result(finished)["bytes_total"] - 1
    assert 0.998 * cap < train(dataset, tmp_path, ARTIFACT_BYTES=cap)["bytes_total"] <= cap


def test_a_broken_limit_is_a_verdict_and_an_exit_status(dataset, finished, tmp_path):
    assert (
        gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, START_FROM=finished / "model.bin", ARTIFACT_BYTES=9))
        == 3
    )
    assert "verdict: size:OVER" in log_of(tmp_path / "run")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ARTIFACT_BYTES": SCRIPT.stat().st_size + 5000}, "ARTIFACT_BYTES"),
        ({"START_FROM": "nowhere.pt"}, "nowhere.pt"),
        ({"START_FROM": SCRIPT}, "not a model.bin"),
        ({"ATTENTION": "fa3"}, "ATTENTION=fa3"),
        ({"FUSED_MLP": 1}, "needs a GPU"),
        ({"OUT_DIR": SCRIPT}, "train_gpt.py"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(dataset, tmp_path, capsys, settings, message):
    assert gpt.main(tiny_env(**{"DATA_PATH": dataset, "OUT_DIR": tmp_path / "logs"} | settings)) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line and not (tmp_path / "logs").exists()


def test_a_missing_library_shows_before_training(dataset, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "constriction", None)
    assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, EXPORT="trellis")) == 2
    output = capsys.readouterr()
    assert "pip install constriction" in output.err and "train_loss" not in output.out


def test_running_out_of_memory_after_training_shows_before_it_and_names_the_knob(
    dataset, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(gpt.Scorecard, "close", lambda _: torch.empty(2**50))
    assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path)) == 2
    output = capsys.readouterr()
    assert "MICRO_BATCH_TOKENS" in output.err and "train_loss" not in output.out


@pytest.mark.parametrize("export", ["int6", "trellis"])
def test_without_gptq_no_calibration_data_is_read(dataset, finished, tmp_path, monkeypatch, export):
    monkeypatch.setattr(gpt.Dataset, "training_tokens", None)
    result = train(dataset, tmp_path, START_FROM=finished / "weights.pt", USE_GPTQ=0, EXPORT=export)
    assert result["train_seconds"] == 0 and abs(result["artifact_plain_bpb"] - result["float_plain_bpb"]) < 0.01


def test_a_target_ends_training_early(dataset, finished, tmp_path):
    reached = float(re.search(r"step:5/12 val_loss:\S+ val_bpb:(\S+)", log_of(finished))[1])
    result = train(dataset, tmp_path, VAL_LOSS_EVERY=1, TARGET_VAL_BPB=reached + 0.001)
    assert result["steps"] == 5 and "stopping_early: target_val_bpb train_time:" in log_of(tmp_path / "run")


def test_stalls_and_slow_ranks_are_logged(capsys):
    job = gpt.Job(gpt.Config(mix_layout="ranks"), gpt.World(torch.device("cpu"), 0, 8), gpt.Log())
    pace, busy = gpt.Pace(job), torch.tensor([60, 60, 80, 60, 60, 90, 90, 90]).numpy() / 1000
    for step, (seconds, waited) in enumerate(itertools.chain([(0.1, 0)] * 49, [(3.1, 3)]), 1):
        pace.add(step, seconds, waited, busy)
    output = capsys.readouterr().out
    assert "stall at step 50: 3.1 s, of which 3.0 s waiting for data" in output
    assert re.findall(r"rank (\d) is slow", output) == ["2"] and "median:100.0ms worst:3100.0ms" in output


def test_the_script_runs_alone_in_an_empty_folder_and_shows_progress_on_a_terminal(dataset, tmp_path):
    shutil.copy(SCRIPT, tmp_path)
    env = process_env(tiny_env(DATA_PATH=dataset, WARMDOWN_ITER=5, ITERATIONS=100)) | {"PYTHONPATH": ""}
    screen, terminal = pty.openpty()
    done = subprocess.run(
        [sys.executable, "train_gpt.py"], env=env, cwd=tmp_path, stdout=subprocess.PIPE, stderr=terminal
    )
    assert done.returncode == 0 and b"Did you mean WARMDOWN_ITERS?" in done.stdout
    assert re.search(rb"\d+%, \d+ s left", os.read(screen, 2**16))
    assert read_result(tmp_path / "logs/run")["steps"] == 100


def test_importing_the_script_loads_nothing_optional(tmp_path):
    optional = "{'numba', 'constriction', 'triton', 'golf', 'sentencepiece'}"
    (tmp_path / "check.py").write_text(f"import sys, train_gpt\nprint({optional} & set(sys.modules))")
    assert run_script({}, script=tmp_path / "check.py").stdout == "set()\n"
