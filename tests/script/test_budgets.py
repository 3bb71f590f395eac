"""Less than 8 H100s: the emulated clock, tiny sizes, a cut validation text, any batch, stopping after training."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
from support import FRONTIER, local_job, read_result, run_script, tiny_config, tiny_env, train

import train_gpt as gpt

EMULATED = FRONTIER | {
    "EMULATE_GPUS": 8, "EMULATE_STEP_MS": "81,119", "MAX_WALLCLOCK_SECONDS": 2.5, "ITERATIONS": 999,
    "EXPORT": "int6", "EVAL_MODE": "plain", "RESUME": 1, "GPTQ_RESERVE_MS": 1000,
}  # fmt: skip


def course(folder):
    """Each step's time and rate, and the step at which each phase began. A step that was taken twice counts once."""
    events = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    steps = {e["step"]: (e["train_seconds"], e["lr_scale"]) for e in events if e["event"] == "step"}
    return steps, {e["name"]: e["step"] for e in reversed(events) if e["event"] == "phase"}


@pytest.fixture(scope="module")
def emulated(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("emulated")
    train(dataset, out, **EMULATED)
    return out / "run"


def test_the_clock_adds_up_each_phases_price(emulated):
    result, (steps, phases) = read_result(emulated), course(emulated)
    clock = 2.5 - 0.45  # The reserve: 0.25 s, and twice two microbatches.
    unlooped = math.ceil(0.35 * clock / 0.081)
    looped = math.ceil((clock - unlooped * 0.081) / 0.119 - 2)
    assert (phases["looping"], len(steps)) == (unlooped, unlooped + looped)
    assert result["loop_seconds"] == pytest.approx(unlooped * 0.081 + looped * 0.119)
    assert result["emulated"] == {"gpus": 8, "step_ms": [81, 119], "measured": False} and all(
        result["verdict"].values()
    )


@pytest.mark.parametrize("processes", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_more_processes_take_the_same_steps(dataset, emulated, tmp_path, processes):
    assert run_script(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, **EMULATED), processes).returncode == 0
    assert course(tmp_path / "run") == course(emulated)
    assert read_result(tmp_path / "run")["val_bpb"] == pytest.approx(read_result(emulated)["val_bpb"], abs=1e-3)


@pytest.mark.parametrize("lead", [0, 1])
def test_a_stall_and_a_kill_change_nothing(dataset, emulated, tmp_path, monkeypatch, lead):
    step, clock, stalled = gpt.Loop.step, gpt.time.perf_counter, [0.0]

    def troubled(loop, plan):
        step(loop, plan)
        stalled[0] += 100 * (loop.trainer.step == 4)
        if loop.trainer.step == 12:
            loop.monitor.checkpoints.finish()
            raise KeyboardInterrupt  # Nothing catches it, so nothing more is saved.

    monkeypatch.setattr(gpt.World, "lead", lead)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpt.Loop, "step", troubled)
        patch.setattr(gpt.time, "perf_counter", lambda: clock() + stalled[0])
        train(dataset, tmp_path, **EMULATED, CHECKPOINT_EVERY_SECONDS=50)
    assert len(list(tmp_path.glob("run/checkpoint_*"))) == 1  # By real time.
    assert train(dataset, tmp_path, **EMULATED)["warnings"] == read_result(emulated)["warnings"]
    assert "resumed step:" in (tmp_path / "run.txt").read_text() and course(tmp_path / "run") == course(emulated)
    assert (tmp_path / "run/model.bin").read_bytes() == (emulated / "model.bin").read_bytes()


@pytest.mark.parametrize("prices", ["", "81"])
def test_missing_prices_are_asked_for_before_any_work(dataset, tmp_path, capsys, prices):
    assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, **EMULATED | {"EMULATE_STEP_MS": prices})) == 2
    output = capsys.readouterr()
    assert "this run's 2 phase(s)" in output.err and not (tmp_path / "run/run.json").exists()


def test_an_h100_prices_the_slowest_share_and_a_resumed_run_keeps_that(dataset, tmp_path, monkeypatch):
    backward, now = gpt.Trainer.backward, [0.0]

    def costly(trainer, batches, plan):
        now[0] += sum(batch.inputs.numel() * batch.inputs.size(1) for batch in batches) / 32000
        return backward(trainer, batches, plan)

    monkeypatch.setattr(gpt.Trainer, "backward", costly)
    monkeypatch.setattr(gpt.time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(gpt, "on_h100s", lambda _: True)
    monkeypatch.setattr(gpt, "compiled", lambda function, *_: function)
    monkeypatch.setattr(gpt, "keep_compile_cache", lambda _: None)
    settings = {"EMULATE_GPUS": 8, "MAX_WALLCLOCK_SECONDS": 1.5, "GPTQ_RESERVE_MS": 500, "COMPILE": 1, "RESUME": 1}
    assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, **settings, EXIT_AFTER_SECONDS=1e-9)) == 0
    monkeypatch.setattr(gpt, "measure_prices", None)
    # A share is one row of 64 tokens, or two of 32.
    assert train(dataset, tmp_path, **settings)["emulated"] == {"gpus": 8, "step_ms": [128 + 3], "measured": True}


def test_the_evaluations_limit_grows_on_fewer_h100s_and_goes_elsewhere(monkeypatch):
    job = local_job(tiny_config(**EMULATED))
    assert gpt.eval_limit(job) == 0
    monkeypatch.setattr(gpt, "on_h100s", lambda _: True)
    assert gpt.eval_limit(job) == 4800


@pytest.mark.parametrize(
    ("gpus", "variables", "warns"), [(1, {}, True), (8, {}, False), (1, {"EMULATE_GPUS": "8"}, False)]
)
def test_fewer_gpus_are_told_what_they_will_get(capsys, gpus, variables, warns):
    job = gpt.Job(gpt.Config.from_env(variables), gpt.World(torch.device("cuda"), 0, gpus), gpt.Log())
    gpt.warn_of_few_gpus(job, 830)
    assert bool(re.search(r"830 steps, and 8 would take 6640.*EMULATE_GPUS=8", capsys.readouterr().out)) == warns


@pytest.mark.parametrize("recipe", gpt.RECIPES)
def test_a_tiny_recipe_keeps_every_part_in_under_two_million_weights(recipe):
    env = {"RECIPE": recipe, "VOCAB_SIZE": "8192"}
    full, tiny = (gpt.Config.from_env(env | {"SIZE": size}) for size in ("full", "tiny"))

    def parts(cfg):
        return {re.sub(r"\d+", "", name) for name in gpt.weight_shapes(cfg)}

    assert parts(tiny) == parts(full) and sum(map(math.prod, gpt.weight_shapes(tiny).values())) < 2e6
    switched = {name for name, value in vars(full).items() if bool(value) != bool(getattr(tiny, name))}
    assert switched == {"val_max_tokens"} and len(gpt.schedule_phases(tiny)) == len(gpt.schedule_phases(full))
    assert gpt.Config.from_env(env | {"SIZE": "tiny", "MODEL_DIM": "64"}).model_dim == 64


@pytest.mark.parametrize("seed", range(40))
def test_any_batch_that_holds_a_sequence_is_run_as_the_whole_rows_in_it(seed):
    rng = np.random.default_rng(seed)
    recipe = list(gpt.RECIPES)[seed % 5]
    full = gpt.Config.from_env({"RECIPE": recipe})
    asked = [131072, full.train_seq_len][seed // 5] if seed < 10 else int(full.train_seq_len * 2 ** rng.uniform(0, 8))
    cfg = gpt.Config.from_env({"RECIPE": recipe, "TRAIN_BATCH_TOKENS": str(asked), "MICRO_BATCH_TOKENS": "98304"})
    assert 0 <= asked - cfg.train_batch_tokens < min(gpt.block_length(full), cfg.train_batch_tokens)
    for ranks in (1, 3):
        dealt = [at.ravel() for rank in range(ranks) for at in gpt.plan_microbatches(cfg, rank, ranks)]
        assert np.array_equal(np.sort(np.concatenate(dealt)), np.arange(cfg.train_batch_tokens))


def test_a_rounded_batch_trains_and_says_so(dataset, tmp_path, capsys):
    assert train(dataset, tmp_path, TRAIN_BATCH_TOKENS=200, ITERATIONS=2)["tokens_seen"] == 2 * 192
    assert "TRAIN_BATCH_TOKENS=200 is run as 192" in capsys.readouterr().out


def test_part_of_the_validation_text_is_marked_and_can_be_followed_by_the_whole(dataset, tmp_path):
    settings = {"RESUME": 1, "ITERATIONS": 2}
    part = train(dataset, tmp_path, **settings, VAL_MAX_TOKENS=640)
    losses = np.load(tmp_path / "run/losses.npy")
    whole = train(dataset, tmp_path, **settings)
    data = gpt.Dataset(tiny_config(DATA_PATH=dataset), gpt.Log())
    assert (part["val_tokens"], part["val_bytes"]) == (640, data.tokenizer.target_bytes(data.val[:641]).sum())
    np.testing.assert_allclose(losses, np.load(tmp_path / "run/losses.npy")[:640], atol=1e-5)
    assert part["val_max_tokens"] == 640 and "VAL_MAX_TOKENS" in part["warnings"][0]
    assert whole["val_max_tokens"] is None and not whole["warnings"]
    assert whole["float_plain_bpb"] == pytest.approx(whole["artifact_plain_bpb"], abs=2e-3)


@pytest.mark.slow
def test_a_run_that_stops_after_training_is_finished_elsewhere_with_no_more_on_its_clock(dataset, tmp_path, capsys):
    done = run_script(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path / "dear", STOP_AFTER="train"), processes=2)
    assert done.returncode == 0 and not (tmp_path / "dear/run/model.bin").exists()
    assert "STOP_AFTER" not in re.search(r"^  .*RESUME=1.*", done.stdout, re.MULTILINE)[0]
    calibration = float(re.search(r"calibration: batches:3/3 on_clock:(\d+)ms", done.stdout)[1]) / 1000
    shutil.move(tmp_path / "dear/run", tmp_path / "run")
    result = train(dataset, tmp_path, RESUME=1)
    output = capsys.readouterr().out
    assert "calibration:" not in output and "train_loss" not in output and not result["warnings"]
    assert (result["trained_on"]["processes"], result["environment"]["processes"]) == (2, 1)
    assert result["steps"] == 12 and result["calibration_seconds"] == pytest.approx(calibration, abs=1e-3)
    assert result["val_bpb"] == pytest.approx(train(dataset, tmp_path, RUN_ID="whole")["val_bpb"], abs=1e-3)


def test_a_run_ends_with_its_minutes_and_its_cost(dataset, tmp_path, capsys):
    seconds = train(dataset, tmp_path, ITERATIONS=2, PRICE_PER_HOUR=3600)["stage_seconds"]
    line = capsys.readouterr().out.splitlines()[-2]
    assert list(seconds) == ["start", "training", "export", "evaluation"]
    assert line.startswith("this launch took") and line.endswith(f"; ${sum(seconds.values()):.2f} at $3600 an hour")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_compiling_blocks_takes_a_graph_for_each_kind_and_gives_the_eager_score(dataset, tmp_path, traced, dtype):
    settings = {"NUM_LAYERS": 4, "VE_ENABLED": 0, "WINDOW_ATTN_SIZE": 0, "NUM_GPUS_LONG": 0, "ITERATIONS": 4}
    settings |= {"COMPUTE_DTYPE": dtype, "EVAL_MODE": "plain", "VAL_MAX_TOKENS": 500, "ATTENTION": "chunked"}
    graphs = gpt.graphs_compiled()
    result = train(dataset, tmp_path, **settings, COMPILE_BLOCKS=1)
    assert gpt.graphs_compiled() - graphs == 2  # The first block's stream is also its x0.
    assert result["recompiles"] == 0 and result["probes"]["tuned_form"]
    assert result["val_bpb"] == pytest.approx(train(dataset, tmp_path, **settings, RUN_ID="eager")["val_bpb"], abs=0.01)
