"""What a run does with its clock, and what it says before the clock starts. Only the model takes time here."""

import json
import re

import pytest
import torch
from support import FRONTIER, tiny_config, tiny_env, train

import train_gpt as gpt

ENDLESS = {"ITERATIONS": 9000, "WARMDOWN_ITERS": 40}
ONE_LAYER = {"NUM_LAYERS": 1, "VE_ENABLED": 0, "WINDOW_ATTN_SIZE": 0, "EVAL_MODE": "plain"}


@pytest.fixture
def model_time(monkeypatch):
    """Put the run on a clock that moves only in a forward pass, by the seconds that a function of its tokens gives."""

    def install(seconds_of):
        now, forward = [0.0], gpt.GPT.hidden

        def timed(model, tokens, *args, **options):
            now[0] += seconds_of(tokens)
            return forward(model, tokens, *args, **options)

        monkeypatch.setattr(gpt.time, "perf_counter", lambda: now[0])
        monkeypatch.setattr(gpt.GPT, "hidden", timed)

    return install


@pytest.fixture(params=[0, 1], ids=["in step", "a step ahead"])
def lead(request, monkeypatch):
    """On a GPU the host reads the clock late."""
    monkeypatch.setattr(gpt.World, "lead", request.param)


def step_events(folder):
    events = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [(event["step"], event["train_loss"], event["lr_scale"]) for event in events if event["event"] == "step"]


def test_reading_the_clock_late_changes_no_step_and_loses_no_figure(dataset, tmp_path, monkeypatch):
    settings = {"ITERATIONS": 20, "VAL_LOSS_EVERY": 7, "EVAL_MODE": "plain", "RESUME": 1}
    train(dataset, tmp_path / "exact", **settings)
    monkeypatch.setattr(gpt.World, "lead", 1)
    behind, agree = [], gpt.Monitor._agree
    monkeypatch.setattr(
        gpt.Monitor,
        "_agree",
        lambda loop, step, ranks: behind.append(loop.trainer.step - step.number) or agree(loop, step, ranks),
    )
    with monkeypatch.context() as patch:
        patch.setattr(gpt.Interrupts, "due", lambda *_: len(behind) == 8)
        assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, **settings)) == 0
    assert not (tmp_path / "run/result.json").exists()
    train(dataset, tmp_path, **settings)
    assert max(behind) == 2 and step_events(tmp_path / "run") == step_events(tmp_path / "exact/run")
    assert (tmp_path / "run/model.bin").read_bytes() == (tmp_path / "exact/run/model.bin").read_bytes()


def test_a_loss_that_is_not_finite_is_named_and_never_saved(dataset, tmp_path, lead, monkeypatch, capsys):
    backward = gpt.Trainer.backward
    monkeypatch.setattr(gpt.Trainer, "backward", lambda trainer, *rest: backward(trainer, *rest) / (trainer.step != 5))
    assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, CHECKPOINT_EVERY_SECONDS=1e-9)) == 2
    assert "not finite at step 6." in capsys.readouterr().err
    assert all(int(path.name[11:19]) < 6 for path in tmp_path.glob("run/checkpoint*"))


def test_a_run_ends_inside_its_clock_with_the_rate_near_zero(dataset, tmp_path, model_time, lead, capsys):
    model_time(lambda _: 0.1)
    clock = {"MAX_WALLCLOCK_SECONDS": 10, "GPTQ_RESERVE_MS": 1000, "GPTQ_CALIBRATION_BATCHES": 50, "VAL_LOSS_EVERY": 20}
    result = train(dataset, tmp_path, **ENDLESS | clock)
    assert 9 < result["train_seconds"] <= 10 and result["steps"] >= 42 and result["final_lr_scale"] < 0.1
    log = capsys.readouterr().out
    assert re.search(r"^stopping_early: wallclock_cap train_time:8\d{3}ms step:\d+/9000$", log, re.MULTILINE)
    assert 5 <= int(re.search(r"calibration: batches:(\d+)/50", log)[1]) <= 10
    assert "A larger GPTQ_RESERVE_MS" in log


def test_training_gets_the_reserve_that_calibration_does_not_need(dataset, tmp_path, model_time, capsys):
    model_time(lambda _: 0.1)
    clock = {"MAX_WALLCLOCK_SECONDS": 20, "GPTQ_RESERVE_MS": 9000, "GPTQ_CALIBRATION_BATCHES": 9}
    result = train(dataset, tmp_path, **ENDLESS | clock)
    assert result["loop_seconds"] >= 17 and result["train_seconds"] <= 20 and result["final_lr_scale"] < 0.1
    assert "calibration: batches:9/9 on_clock:900ms" in capsys.readouterr().out


@pytest.mark.parametrize(("threshold", "starts"), [(0.5, True), (0.15, False)])
def test_late_qat_starts_only_if_the_search_for_its_grid_fits(
    dataset, tmp_path, model_time, lead, monkeypatch, capsys, threshold, starts
):
    model_time(lambda _: 0.1)
    model, tokens = gpt.GPT(tiny_config()), torch.zeros(1, 1, dtype=torch.int64)
    monkeypatch.setattr(gpt, "fitting_grid", lambda *_: [model(tokens) for _ in range(15)] and 0.0)  # 1.5 s.
    result = train(dataset, tmp_path, **ENDLESS, MAX_WALLCLOCK_SECONDS=10, LATE_QAT_THRESHOLD=threshold)
    log = capsys.readouterr().out
    assert result["train_seconds"] <= 10 and "calibration: batches:3/3" in log
    assert ("qat_grid: coarseness:0.0000 on_clock:1500ms" in log) == ("late_qat:start" in log) == starts


def test_calibration_loads_only_what_it_has_time_for(dataset, tmp_path, model_time, monkeypatch):
    model_time(lambda _: 0.1)
    take, blocks = gpt.Loader.take, []
    monkeypatch.setattr(gpt.Loader, "take", lambda loader, at, count: blocks.append(count) or take(loader, at, count))
    clock = {"MAX_WALLCLOCK_SECONDS": 4, "GPTQ_RESERVE_MS": 1000, "GPTQ_CALIBRATION_BATCHES": 100000}
    result = train(dataset, tmp_path, **ENDLESS | clock)
    trained, calibrated = (result["steps"] + 2) * 512, 10 * 1024
    assert result["train_seconds"] <= 4 and 64 * sum(blocks) <= trained + calibrated


@pytest.mark.parametrize(
    "settings",
    [
        {"EVAL_MODE": "plain"},
        {"EVAL_STRIDE": 8},
        FRONTIER | {"EXPORT": "int6"},
        FRONTIER | {"EXPORT": "int6", "TTT_ENABLED": 1, "TTT_BATCH_SIZE": 4},
    ],
    ids=["plain", "sliding", "stream", "lora"],
)
def test_the_evaluations_time_is_projected_before_the_clock(dataset, tmp_path, model_time, capsys, settings):
    model_time(lambda tokens: 0.01 * tokens.numel())
    result = train(dataset, tmp_path, ITERATIONS=1, MICRO_BATCH_TOKENS=256, **settings)
    before = capsys.readouterr().out.split("\nstep:1/")[0]
    projected = float(re.search(r"^projected_eval_seconds: .*:(\d+)$", before, re.MULTILINE)[1])
    assert projected == pytest.approx(result["eval_seconds"], rel=0.25) and "MAX_EVAL_SECONDS" not in before


def test_an_evaluation_that_will_overrun_is_announced(dataset, tmp_path, model_time, capsys):
    model_time(lambda tokens: 0.01 * tokens.numel())
    result = train(dataset, tmp_path, ITERATIONS=1, EVAL_STRIDE=8, MAX_EVAL_SECONDS=60)
    before = capsys.readouterr().out.split("\nstep:1/")[0]
    assert not result["verdict"]["eval_time"] and "over MAX_EVAL_SECONDS=60. Raise EVAL_STRIDE" in before


@pytest.mark.parametrize(
    ("settings", "steps", "early"),
    [
        ({"ITERATIONS": 4}, 0, False),
        ({"ITERATIONS": 12}, 12, True),
        (ENDLESS | {"MAX_WALLCLOCK_SECONDS": 0.9}, 0, False),
        (ENDLESS | {"MAX_WALLCLOCK_SECONDS": 4}, 20, True),
        (ENDLESS | {"MAX_WALLCLOCK_SECONDS": 4.1, "WARMUP_STEPS": 0}, 19, False),  # No step was seen before the clock.
    ],
)
@pytest.mark.slow
def test_data_that_repeats_gets_a_warning(dataset, tmp_path, model_time, capsys, settings, steps, early):
    model_time(lambda _: 0.1)
    held = sum(map(gpt.shard_length, dataset.glob("fineweb_train_*")))
    batch = held // 5 // 512 * 512
    train(dataset, tmp_path, TRAIN_BATCH_TOKENS=batch, MICRO_BATCH_TOKENS=batch, USE_GPTQ=0, **ONE_LAYER | settings)
    log = capsys.readouterr().out
    warning = f"the data repeats: about {steps} steps make {steps * batch / held:.1f} passes over 3 training shard(s)"
    assert log.count("the data repeats") == log.count(warning) == bool(steps)
    assert (warning in log.split("\nstep:1/")[0]) == early
