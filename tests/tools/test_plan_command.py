"""`golf plan`, against real runs and the published sizes of the recipes."""

import os

import pytest
from entries import golf, golf_json, refusal
from real_runs import copy_of_runs
from support import ROOT, SCRIPT, read_result, tiny_env

import train_gpt as gpt
from golf.launch.plan import steps
from golf.script import frozen, pack


@pytest.fixture(autouse=True)
def bare_machine(monkeypatch, tmp_path):
    """No variables and no data sets, whatever the checkout holds."""
    knobs = [name.upper() for name in gpt.base_knobs()]
    for name in {*knobs, "PACK", *steps.PREDICTED_MACHINE} & set(os.environ):
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpt, "__file__", str(tmp_path / "train_gpt.py"))
    (tmp_path / "train_gpt.py").write_bytes(SCRIPT.read_bytes())


def plan(capfd, *words):
    status, report = golf_json(capfd, "plan", *words)
    assert status == 0
    return report


def tiny(**settings):
    return [f"{name}={value}" for name, value in tiny_env(**settings).items()]


def test_a_plan_gives_what_the_run_then_does(dataset, tmp_path, capfd):
    run = copy_of_runs(dataset, tmp_path / "runs") / "tiny_seed1"
    result = read_result(run)
    report = plan(capfd, *tiny(DATA_PATH=dataset, ITERATIONS=20))
    training, size = report["training"], report["size"]
    assert (training["basis"], training["steps"], training["tokens"]) == ("exact", 20, result["tokens_seen"])
    assert (report["model_params"], size["bytes_code"]) == (result["model_params"], result["bytes_code"])
    exact = plan(capfd, *tiny(DATA_PATH=dataset, ARTIFACT_BYTES=result["bytes_total"]))["size"]["bits_per_weight"]
    assert exact == pytest.approx(result["bits_per_weight"]) and size["bits_per_weight"] > 8
    assert "\nbits_per_weight:8.00 at most" in run.with_suffix(".txt").read_text()
    held = sum(gpt.shard_length(shard) for shard in dataset.glob("*train*.bin"))
    assert training["passes"] == pytest.approx(result["tokens_seen"] / held)
    mlp = sum(tensor["weights"] for tensor in result["tensors"] if ".mlp." in tensor["name"])
    assert {"part": "blocks.mlp", "parameters": mlp, "saved": True} in report["parts"]
    assert "The data repeats" in golf(capfd, "plan", *tiny(DATA_PATH=dataset, ITERATIONS=9000))[1]
    rescored = plan(capfd, f"START_FROM={run / 'model.bin'}", f"DATA_PATH={dataset}", "NUM_LAYERS=5")
    assert (rescored["model_params"], rescored["training"], rescored["size"]) == (result["model_params"], None, None)
    assert "Training: none" in golf(capfd, "plan", f"START_FROM={run / 'weights.pt'}")[1]


@pytest.mark.parametrize(
    ("word", "count"),
    [("VOCAB_SIZE=998", 27_022_172), ("RECIPE=frontier", 35_945_671), ("RECIPE=baseline", 17_059_912)],
)
def test_without_data_the_recipes_have_their_published_sizes(word, count, capfd):
    report = plan(capfd, word)
    assert report["model_params"] == count and not report["data"]["on_disk"]
    assert report["size"]["bits_per_weight"] == pytest.approx(8 * (16e6 - SCRIPT.stat().st_size) / count, rel=0.03)
    assert f"{count:,}" in golf(capfd, "plan", word)[1]


def test_words_outrank_the_environment_and_all_that_is_ignored_is_named(capfd, monkeypatch):
    monkeypatch.setenv("MATRIX_LR", "0.03")
    monkeypatch.setenv("SEED", "1")
    words = ["SEED=2", "NUM_LAYER=3", "CASEOPS_ENABLED=1", "TTT_LR=0.1", "COLOUR=red", "NCCL_DEBUG=1", "TRAIN_SHARDS=9"]
    report = plan(capfd, *words)
    assert [list(knob.values()) for knob in report["overrides"]] == [
        ["SEED", "2", "1337"],
        ["MATRIX_LR", "0.03", "0.025"],
        ["TTT_LR", "0.1", "0.005"],
    ]
    named = [word for word in words if sum(f"{word.split('=')[0]} " in line for line in report["warnings"]) == 1]
    assert named == words[1:5]
    assert "WARNING: NUM_LAYER is not a knob and is ignored. Did you mean NUM_LAYERS?" in golf(capfd, "plan", *words)[1]


def test_under_a_clock_the_steps_are_an_estimate_from_the_step_time(capfd):
    training = plan(capfd, "--step-ms", 100)["training"]  # 600 s, less 9 for calibration.
    assert (training["basis"], training["steps"], training["shards"]) == ("estimate", 5910, 47)
    assert "about 5,910 steps" in golf(capfd, "plan", "--step-ms", 100)[1]
    assert plan(capfd, "--step-ms", 10)["training"]["steps"] == 9000
    fused, unfused = (plan(capfd, "RECIPE=frontier", f"FUSE_CASE_TOKENS={on}", "--step-ms", 100) for on in (1, 0))
    assert (fused["training"]["shards"], unfused["training"]["shards"]) == (52, 47)


@pytest.mark.parametrize(
    "word", ["MLP_MULT=4", "TRAIN_SEQ_LEN=1024", "ATTENTION=torch", "VOCAB_SIZE=8192", "NPROC_PER_NODE=1", "RECIPE=cpu"]
)
def test_the_predicted_step_time_is_not_used_for_another_step(word, capfd):
    training = plan(capfd, word)["training"]
    assert (training["basis"], training["step_ms"]) == ("at most", None)
    assert word.split("=")[0] in training["why_unpredicted"]
    assert "give --step-ms" in golf(capfd, "plan", word)[1]


@pytest.mark.parametrize("recipe", steps.PREDICTED_STEP_MS)
def test_the_predicted_step_time_is_the_manuals_and_is_called_a_prediction(recipe, capfd):
    words = f"RECIPE={recipe}", "MATRIX_LR=0.02", "SEED=1", "PACK=0"
    step_ms = plan(capfd, *words)["training"]["step_ms"]
    assert f"| {step_ms} |" in (ROOT / "docs/performance.md").read_text()
    assert f"estimates, from {step_ms} ms a step: a prediction" in golf(capfd, "plan", *words)[1]


def stages_of(report):
    return {stage["stage"]: stage for stage in report["time"]["stages"]}


def test_the_minutes_and_the_cost_are_those_of_the_machine_named(capfd):
    report = plan(capfd, "RECIPE=frontier", "--price", 21.5)
    stages = stages_of(report)
    assert (stages["training"]["minutes"], stages["training"]["cost"]) == (10, pytest.approx(21.5 / 6))
    assert stages["compile"]["minutes"] == 2 * 96 / 60 and stages["install"]["basis"] == "guess"
    assert report["time"]["first_run"]["cost"] == pytest.approx(sum(stage["cost"] for stage in stages.values()))

    assert plan(capfd, "--machine", "1xH100")["training"]["steps"] == 591_000 // (8 * 74.7)
    emulated = plan(capfd, "EMULATE_GPUS=8", "STOP_AFTER=train", "--machine", "1xH100")
    assert emulated["training"]["steps"] == plan(capfd)["training"]["steps"]
    assert stages_of(emulated)["training"]["minutes"] == pytest.approx(8 * 591 / 60, rel=1e-3)
    assert not {"export", "evaluation", "prices"} & stages_of(emulated).keys()


def test_another_card_gets_no_figure_without_a_step_time(capfd):
    words = "EMULATE_GPUS=8", "EMULATE_STEP_MS=100", "--machine", "1xA100"
    report = plan(capfd, *words)
    assert (stages_of(report)["training"]["basis"], report["time"]["complete"]) == ("unknown", False)
    assert "at least" in golf(capfd, "plan", *words)[1]
    stages = stages_of(plan(capfd, *words, "--step-ms", 2000))
    assert (stages["training"]["minutes"], stages["evaluation"]["basis"]) == (5910 * 2 / 60, "guess")
    assert "--price" in refusal(capfd, "plan", "--price=-1")


def test_a_forks_own_knobs_and_weights_are_planned(tmp_path, capfd):
    knob = "    probe_dim: int = model_knob(0)\n"
    probe = "        self.probe = declare(nn.Linear(7, cfg.probe_dim, bias=False), training_only=True)\n"
    extra = "        self.extra = Linear(3, cfg.probe_dim)\n"
    source = SCRIPT.read_text().replace("    # Optimiser\n", knob)
    embed = "        self.embed = Input(cfg)\n"
    (tmp_path / "fork.py").write_text(source.replace(embed, embed + probe + extra))
    report = plan(capfd, "PROBE_DIM=10", "--script", tmp_path / "fork.py")
    assert report["model_params"] == plan(capfd)["model_params"] + 30
    assert {"part": "probe", "parameters": 70, "saved": False} in report["parts"]
    assert report["training"]["step_ms"] is None and not any("PROBE_DIM" in line for line in report["warnings"])


def test_a_plan_does_not_wait_for_the_packer_and_comes_near_it(capfd, monkeypatch):
    packed = len(pack.pack(SCRIPT.read_text(), SCRIPT))
    monkeypatch.setattr(pack, "pack", None)
    size = plan(capfd, "PACK=1")["size"]
    assert size["bytes_code"] == pytest.approx(packed, rel=0.03) and not size["bytes_code_is_exact"]


def test_pack_counts_the_packed_script_that_a_run_would_use(tmp_path, capfd):
    packed = frozen.frozen_path(SCRIPT.read_bytes(), tmp_path / "logs", packed=True)
    packed.parent.mkdir(parents=True)
    packed.write_text(pack.pack("class Config: pass\nUserError = OSError\n__all__ = ['Config', 'UserError']\n", packed))
    assert plan(capfd, "PACK=1")["size"]["bytes_for_model"] == 16_000_000 - packed.stat().st_size
    assert "it is packed" in refusal(capfd, "plan", "--script", packed)


def test_what_a_run_would_refuse_is_refused(capfd):
    status, out, _ = golf(capfd, "plan", "MODEL_DIM=2048")
    assert status == 1 and "a run would stop" in out
    assert "must divide" in refusal(capfd, "plan", "NUM_HEADS=7")
    assert "KERNELS" in refusal(capfd, "plan", "KERNELS=fast")
    assert "NAME=VALUE" in refusal(capfd, "plan", "frontier")
    assert "above 0" in refusal(capfd, "plan", "--step-ms", "nan")
    assert "VOCAB_SIZE" in refusal(capfd, "plan", "DATA_PATH=elsewhere")
    assert plan(capfd, "DATA_PATH=elsewhere", "VOCAB_SIZE=500")["data"]["vocab_size"] == 500
