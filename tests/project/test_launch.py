"""What run.sh chooses to run, and on which data."""

import shutil
import sys

import pytest
from support import tiny_env

import train_gpt as gpt
from golf import launch
from golf.errors import UserError


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    """An empty machine: nothing finds the data of the checkout that the tests run in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpt, "__file__", str(tmp_path / "train_gpt.py"))
    return tmp_path / "data"


@pytest.fixture
def commands(monkeypatch):
    monkeypatch.setattr(launch, "golf", lambda *words: calls.append(" ".join(map(str, words))))
    calls = []
    return calls


@pytest.mark.parametrize(
    ("env", "variant"),
    [
        ({}, "sp1024"),
        ({"RECIPE": "frontier"}, "caseops"),
        ({"RECIPE": "frontier", "VOCAB_SIZE": "8192"}, "caseops"),
        ({"VOCAB_SIZE": "8192"}, "sp8192"),
    ],
)
def test_a_gpu_run_with_no_data_fetches_its_recipes(data_dir, commands, env, variant):
    _, chosen = launch.plan(env | {"TRAIN_SHARDS": "2"}, 1, data_dir)
    assert commands == [f"data fetch {variant} --data-dir {data_dir} --train-shards 2"]
    assert launch.HOSTED[chosen["DATA_PATH"].rsplit("/")[-1]] == variant


def test_scylla_is_used_if_present_and_never_replaced_when_asked_for(data_dir, dataset, commands, capsys):
    for asking in ({"VOCAB_SIZE": "998"}, {"TOKENIZER_PATH": "candidate.vocab"}, {"TOKENIZER_META_PATH": "m.npz"}):
        with pytest.raises(UserError, match="ask for the Scylla data"):
            launch.plan(asking, 1, data_dir)
    shutil.copytree(dataset, data_dir / "datasets" / gpt.SP1024)
    assert launch.plan({}, 1, data_dir)[1]["DATA_PATH"].endswith(gpt.SP1024) and "Scylla" in capsys.readouterr().out
    shutil.copytree(dataset, data_dir / "datasets" / gpt.SCYLLA)
    assert launch.plan({}, 1, data_dir)[1]["DATA_PATH"].endswith(gpt.SCYLLA) and commands == []


def test_without_a_gpu_only_the_default_recipe_gets_toy_data(data_dir, dataset):
    with pytest.raises(UserError, match="golf data fetch sp1024"):
        launch.plan({"RECIPE": "window"}, 0, data_dir)
    command, env = launch.plan({"DATA_PATH": str(dataset)}, 0, data_dir)
    assert env == {"RECIPE": "cpu", "DATA_PATH": str(dataset)} and command[0] == sys.executable and len(command) == 2


def test_several_gpus_get_torchrun_after_the_input_is_checked(data_dir, dataset):
    command, env = launch.plan(tiny_env(DATA_PATH=dataset), 8, data_dir)
    assert "--nproc_per_node=8" in command and "--standalone" in command and "RECIPE" not in env
    with pytest.raises(gpt.UserError, match="no data at"):
        launch.plan(tiny_env(DATA_PATH="nowhere"), 8, data_dir)


@pytest.mark.parametrize("setting", ["NNODES=2", "NNODES=two", "NPROC_PER_NODE=9", "NPROC_PER_NODE=0", "PACK=yes"])
def test_bad_launch_variables_are_named(data_dir, dataset, setting):
    with pytest.raises(UserError, match=setting):
        launch.plan(dict([setting.split("=")], DATA_PATH=str(dataset)), 8, data_dir)


def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_toy_run(monkeypatch):
    monkeypatch.setattr(launch, "gpu_capabilities", lambda _: ["9.0"])
    with pytest.raises(UserError, match="cannot use"):
        launch.count_gpus({})
