"""tests/gpu-report, with the CPU standing in for a GPU and tiny models for the full-size ones."""

import json
import subprocess
import sys

import gpu_report
import pytest
import short_data
from support import ROOT, process_env, tiny_config, tiny_env

import train_gpt as gpt


@pytest.fixture
def report(monkeypatch, tmp_path):
    monkeypatch.setattr(gpu_report, "count_gpus", lambda: 1)

    def run(*stages, **variables):
        for name, value in process_env(tiny_env(**variables)).items():
            monkeypatch.setenv(name, value)
        status = gpu_report.main([str(tmp_path / "report.txt"), *stages])
        return status, (tmp_path / "report.txt").read_text()

    return run


@pytest.mark.slow
def test_pieces_add_up_to_one_report_that_compares_the_two_scores(report, dataset):
    assert report("window", DATA_PATH=dataset)[0] == 0
    status, text = report("window-eager", "comm", DATA_PATH=dataset)
    assert status == 0 and text.count("final_trellis_sliding_window_exact") == 2 and "window: tuned " in text
    assert text.endswith("window-eager    ok\ncomm            skipped: it needs 2 GPUs\n")


def test_a_missing_library_is_named_and_a_stage_that_overruns_costs_the_next_nothing(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "constriction", None)
    monkeypatch.setattr(gpu_report, "STAGE_SECONDS", 2)
    monkeypatch.setitem(gpu_report.STAGES, "slow", gpu_report.Stage("", ("-c", "import signal; signal.pause()")))
    monkeypatch.setitem(gpu_report.STAGES, "quick", gpu_report.Stage("", ("-S", "-c", "pass")))
    status, text = report("frontier", "slow", "quick")
    assert status == 1 and "frontier        skipped: it needs constriction" in text
    assert "slow            FAILED: out of time" in text and "quick           ok" in text


@pytest.mark.parametrize(("bpb", "recompiles", "fault"), [(2.009, 0, ""), (2.011, 0, "apart"), (2, 1, "on the clock")])
def test_a_tuned_run_must_match_the_eager_one_with_no_recompile(tmp_path, bpb, recompiles, fault):
    report = gpu_report.Report(tmp_path / "report.txt", 1)
    for name, result in {"window": {"val_bpb": bpb, "recompiles": recompiles}, "window-eager": {"val_bpb": 2}}.items():
        (report.folder / name / "run").mkdir(parents=True)
        (report.folder / name / "run/result.json").write_text(json.dumps(result))
    assert fault in report.judge("window") and bool(report.judge("window")) == bool(fault)


def test_the_short_data_is_the_start_of_the_real_set(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(short_data, "VAL_TOKENS", 500)
    variables = short_data.short_dataset({"DATA_PATH": str(dataset)}, tmp_path / "short")
    short, whole = (gpt.Dataset(tiny_config(**v), gpt.Log()) for v in (variables, {"DATA_PATH": dataset}))
    assert short.val.tolist() == whole.val[:500].tolist() and len(short.train) == 2


@pytest.mark.parametrize(("words", "message"), [([], "sees no GPU"), (["windw"], "windw is not a stage")])
def test_bad_use_is_explained_with_no_package_index(words, message, tmp_path):
    env = process_env({"PYTHON": sys.executable, "PIP_NO_INDEX": "1"})
    done = subprocess.run([ROOT / "tests/gpu-report", *words], env=env, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr
