"""Where run.sh, a sweep and a Slurm job get an emulated run's prices, with a stand-in for the estimator."""

import json
import sys
from pathlib import Path

import pytest
from support import SCRIPT, read_result, tiny_env

import train_gpt as gpt
from golf import cli
from golf.errors import UserError
from golf.launch import prices, provision, start

EMULATED = {"EMULATE_GPUS": 8, "MAX_WALLCLOCK_SECONDS": 2, "GPTQ_RESERVE_MS": 100, "ITERATIONS": 100}
ESTIMATOR = f"""#!{sys.executable}
import json, os, sys
with open("asked", "a") as asked:
    print(json.dumps(dict(os.environ)), file=asked)
layers = int(os.environ["NUM_LAYERS"])
print(json.dumps({{"phases": {{"unlooped": {{"step_ms": 100 * layers}}}}}}))
sys.exit(layers == 9)
"""


@pytest.fixture(autouse=True)
def estimator(tmp_path, monkeypatch):
    """It asks 100 ms for each layer, and fails on nine."""
    path = tmp_path / "tool/estimate"
    path.parent.mkdir()
    path.write_text(ESTIMATOR)
    path.chmod(0o755)
    monkeypatch.setattr(prices, "ESTIMATOR", path)
    monkeypatch.setattr(prices.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(prices.sys, "platform", "linux")
    monkeypatch.setattr(prices.shutil, "which", lambda name: name)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def asked():
    return [json.loads(line) for line in Path("asked").read_text().splitlines()] if Path("asked").exists() else []


def launch(dataset, gpus=0, **settings):
    return start.plan(tiny_env(DATA_PATH=dataset, RECIPE="window", **EMULATED | settings), gpus, Path("data"))[1]


def test_prices_are_asked_for_once_for_each_script_and_shape(dataset, monkeypatch):
    assert launch(dataset, ATTENTION="chunked")["EMULATE_STEP_MS"] == "300"
    assert asked()[0]["VOCAB_SIZE"] == "384" and not {"ATTENTION", "EMULATE_GPUS"} & asked()[0].keys()
    assert launch(dataset, SEED=5, MATRIX_LR=0.01, RUN_ID="other")["EMULATE_STEP_MS"] == "300"
    assert launch(dataset, EMULATE_STEP_MS=7)["EMULATE_STEP_MS"] == "7"
    assert len(asked()) == 1
    assert launch(dataset, NUM_LAYERS=4)["EMULATE_STEP_MS"] == "400"
    Path("edited.py").write_text(SCRIPT.read_text() + "# An edit.\n")
    monkeypatch.setattr(start, "SCRIPT", Path("edited.py"))
    launch(dataset)
    assert len(asked()) == 3


def test_a_compiled_run_on_an_h100_is_left_to_measure(dataset, monkeypatch):
    monkeypatch.setattr(gpt.torch.cuda, "get_device_name", lambda _: "NVIDIA H100 80GB HBM3")
    assert "EMULATE_STEP_MS" not in launch(dataset, gpus=1, COMPILE=1)
    assert "EMULATE_STEP_MS" in launch(dataset, gpus=1, COMPILE=0)
    monkeypatch.setattr(gpt.torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    assert "EMULATE_STEP_MS" in launch(dataset, gpus=1, COMPILE=1)


def test_a_resumed_run_keeps_its_own_prices(dataset):
    assert gpt.main(launch(dataset, EMULATE_STEP_MS=250, STOP_AFTER="train")) == 0
    assert gpt.main(launch(dataset, RESUME=1)) == 0
    assert (read_result(Path("logs/run"))["emulated"]["step_ms"], asked()) == ([250], [])


@pytest.mark.parametrize(
    ("settings", "system", "cause"),
    [
        ({"EMULATE_GPUS": 4}, "linux", "prices only 8 GPUs"),
        ({}, "darwin", "only on x86-64 Linux"),
        ({"NUM_LAYERS": 9}, "linux", "failed"),
        ({"EMULATE_STEP_MS": "1,2"}, "linux", "lists 2"),
        ({"NUM_LOOPS": 1, "LOOP_START": 0, "LOOP_END": 1}, "linux", "found 1 phase"),
    ],
)
def test_a_run_without_prices_stops_before_it_fetches(monkeypatch, settings, system, cause):
    monkeypatch.setattr(prices.sys, "platform", system)
    monkeypatch.setattr(provision, "make", lambda *_: pytest.fail("it fetched"))
    with pytest.raises(UserError, match=f"{cause}.*Give EMULATE_STEP_MS"):
        start.plan(tiny_env(RECIPE="window", COMPILE=0, **EMULATED | settings), 1, Path("data"))


@pytest.mark.slow
def test_each_variant_of_a_sweep_gets_its_own_prices_and_a_slower_one_fewer_steps(dataset):
    Path("s.toml").write_text("seeds = [1]\n[variants.thin]\n[variants.deep]\nsettings = { NUM_LAYERS = 6 }\n")
    settings = tiny_env(DATA_PATH=dataset, **EMULATED)
    del settings["RUN_ID"]
    with pytest.MonkeyPatch.context() as shell:
        for name, value in settings.items():
            shell.setenv(name, value)
        assert (cli.main(["sweep", "s.toml", "--dry-run"]), asked()) == (0, [])
        assert [cli.main(["sweep", "s.toml"]) for _ in range(2)] == [0, 0]  # The second finds nothing stale.
    thin, deep = (read_result(Path("logs/s", name)) for name in ("thin_seed1", "deep_seed1"))
    assert (thin["emulated"]["step_ms"], deep["emulated"]["step_ms"]) == ([300], [600])
    assert (thin["steps"], deep["steps"]) == (5, 2)  # 1.9 s, less room for two steps.


def test_a_job_carries_its_prices_and_neither_a_job_nor_a_sweep_stops_after_training(dataset, capfd):
    words = [f"{name}={value}" for name, value in tiny_env(DATA_PATH=dataset, **EMULATED).items()]
    assert cli.main(["slurm", *words, "--dry-run"]) == 0
    assert "\nexport EMULATE_STEP_MS=300\n" in capfd.readouterr().out
    Path("s.toml").write_text("seeds = [1]\n")
    for command in (["slurm", "RUN_ID=a"], ["sweep", "s.toml"]):
        assert cli.main([*command, "STOP_AFTER=train"]) == 2
        assert "STOP_AFTER=train leaves no score" in capfd.readouterr().err
