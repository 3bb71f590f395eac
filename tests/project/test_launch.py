"""What run.sh chooses to run, and on which data."""

import shutil
import subprocess
import sys

import pytest
from support import tiny_env, train

import train_gpt as gpt
from golf import places
from golf.errors import UserError
from golf.launch import provision, start
from golf.script.frozen import Script


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    """An empty machine: nothing finds the data of the checkout that the tests run in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpt, "__file__", str(tmp_path / "train_gpt.py"))
    return tmp_path / "data"


@pytest.fixture
def commands(monkeypatch):
    monkeypatch.setattr(provision, "golf", lambda *words: calls.append(" ".join(map(str, words))))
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
    _, chosen = start.plan(env | {"TRAIN_SHARDS": "2"}, 1, data_dir)
    assert commands == [f"data fetch {variant} --data-dir {data_dir} --train-shards 2"]
    assert provision.HOSTED[chosen["DATA_PATH"].rsplit("/")[-1]] == variant


@pytest.mark.parametrize(
    ("env", "gpus", "read", "fetched"),
    [
        ({}, 1, 7.9, 12),  # 600 s at 8 x 74.7 ms a step, of 786,432 tokens.
        ({}, 8, 63.2, 76),
        ({"NPROC_PER_NODE": "1", "SHUFFLE_SHARDS": "1"}, 8, 7.9, 10),
        ({"RECIPE": "frontier"}, 8, 54.0, 68),  # Fusing leaves 91.5% of a shard.
        ({"EMULATE_GPUS": "8", "EMULATE_STEP_MS": "160"}, 1, 29.5, 32),
        ({"ITERATIONS": "1000", "MAX_WALLCLOCK_SECONDS": "0"}, 8, 7.9, 12),
        ({"NUM_LAYERS": "12"}, 1, 7.9, 28),  # Its step is not predicted, so the card's arithmetic bounds it.
        ({"NNODES": "2", "NODE_RANK": "0", "MASTER_ADDR": "127.0.0.1"}, 1, 15.8, 76),  # All that ITERATIONS allows.
    ],
)
def test_a_run_fetches_what_it_will_read_and_a_margin(data_dir, commands, env, gpus, read, fetched):
    start.provide_data(env, gpus, data_dir)
    assert int(commands[0].partition("--train-shards ")[2]) == fetched > read


def test_tiny_runs_get_the_small_data_and_are_not_packed(data_dir, commands, monkeypatch):
    monkeypatch.setattr(provision, "write_python_docs", lambda _: None)
    command, env = start.plan({"RECIPE": "contender", "SIZE": "tiny"}, 0, data_dir)
    assert env["DATA_PATH"].endswith("python_docs") and command[-1] == str(start.SCRIPT)


def test_scylla_is_used_if_present_and_never_replaced_when_asked_for(data_dir, dataset, commands, capsys):
    for asking in ({"VOCAB_SIZE": "998"}, {"TOKENIZER_PATH": "candidate.vocab"}, {"TOKENIZER_META_PATH": "m.npz"}):
        with pytest.raises(UserError, match=f"ask for the Scylla data.*golf data fetch scylla --data-dir {data_dir}"):
            start.plan(asking, 1, data_dir)
    shutil.copytree(dataset, data_dir / "datasets" / gpt.SP1024)
    assert start.plan({"TRAIN_SHARDS": "3"}, 1, data_dir)[1]["DATA_PATH"].endswith(gpt.SP1024)
    assert "golf data fetch scylla" in capsys.readouterr().out
    shutil.copytree(dataset, data_dir / "datasets" / gpt.SCYLLA)
    assert start.plan({}, 1, data_dir)[1]["DATA_PATH"].endswith(gpt.SCYLLA) and commands == []


def test_without_a_gpu_only_the_default_recipe_gets_toy_data(data_dir, dataset):
    with pytest.raises(UserError, match="golf data fetch sp1024"):
        start.plan({"RECIPE": "window"}, 0, data_dir)
    command, env = start.plan({"DATA_PATH": str(dataset)}, 0, data_dir)
    assert env == {"RECIPE": "cpu", "DATA_PATH": str(dataset)} and command[0] == sys.executable and len(command) == 2


def test_several_gpus_get_torchrun_after_the_input_is_checked(data_dir, dataset):
    command, env = start.plan(tiny_env(DATA_PATH=dataset), 8, data_dir)
    assert "--nproc_per_node=8" in command and "--standalone" in command and "RECIPE" not in env
    with pytest.raises(gpt.UserError, match="no data at"):
        start.plan(tiny_env(DATA_PATH="nowhere"), 8, data_dir)


@pytest.mark.parametrize("setting", ["NNODES=2", "NNODES=two", "NPROC_PER_NODE=9", "NPROC_PER_NODE=0", "PACK=yes"])
def test_bad_launch_variables_are_named(data_dir, dataset, setting):
    with pytest.raises(UserError, match=setting):
        start.plan(dict([setting.split("=")], DATA_PATH=str(dataset)), 8, data_dir)


def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_toy_run(monkeypatch):
    monkeypatch.setattr(start, "gpu_capabilities", lambda _: ["9.0"])
    with pytest.raises(UserError, match="cannot use"):
        start.count_gpus({})


def test_data_outside_the_scripts_view_is_found_for_a_run_and_for_a_saved_model(data_dir, dataset, tmp_path):
    spare = tmp_path / "spare/data"
    for name in (gpt.SP1024, gpt.SCYLLA):
        shutil.copytree(dataset, spare / "datasets" / name)
    assert start.plan({}, 1, spare)[1]["DATA_PATH"] == str(spare / "datasets" / gpt.SCYLLA)
    shutil.copy(start.SCRIPT, gpt.__file__)
    train(dataset, "logs")
    for shard in spare.rglob("fineweb_train_*.bin"):  # Scoring does without them.
        shard.unlink()
    scoring = start.plan({"START_FROM": "logs/run/model.bin"}, 1, spare)[1]
    assert scoring["DATA_PATH"] == str(spare / "datasets" / gpt.SCYLLA)


@pytest.mark.parametrize(
    ("env", "gpus", "libraries"),
    [
        ({}, 0, {"sentencepiece", "tqdm"}),
        ({}, 8, {"sentencepiece", "tqdm", "huggingface_hub"}),
        ({"VOCAB_SIZE": "998"}, 8, set()),
        ({"DATA_PATH": "mine"}, 8, {"sentencepiece"}),
        ({"DATA_PATH": "mine", "TOKENIZER_PATH": "a.vocab"}, 8, set()),
        ({"DATA_PATH": "mine", "PACK": "1"}, 0, {"sentencepiece", "python_minifier"}),
        ({"DATA_PATH": "mine", "RECIPE": "frontier"}, 8, {"sentencepiece", "constriction", "numba"}),
        ({"DATA_PATH": "mine", "RECIPE": "frontier", "EXPORT": "int6"}, 8, {"sentencepiece"}),
    ],
)
def test_the_settings_decide_which_libraries_are_needed(data_dir, dataset, monkeypatch, env, gpus, libraries):
    monkeypatch.setattr(start, "count_gpus", lambda _: gpus)
    monkeypatch.setattr(start, "data_folder", lambda _: data_dir)
    shutil.copytree(dataset, "mine")
    assert {module for module in start.modules_needed(env) if not module.startswith("golf.")} == libraries


@pytest.mark.parametrize("place", ["the checkout", "elsewhere"])
def test_a_printed_golf_command_works_with_nothing_installed(tmp_path, monkeypatch, place):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare env"], check=True)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bare env/bin/python"))
    monkeypatch.chdir(places.ROOT if place == "the checkout" else tmp_path)
    done = subprocess.run(places.golf_command("--help"), shell=True, env={}, capture_output=True, text=True)
    assert done.stdout.startswith("usage: golf COMMAND")


def test_run_sh_and_a_sweep_share_one_packed_copy(tmp_path, monkeypatch):
    script = tmp_path / "train_gpt.py"
    script.write_text("Config = dict\nclass UserError(Exception): pass\n")
    monkeypatch.setattr(start, "SCRIPT", script)
    env = {"PACK": "1", "OUT_DIR": str(tmp_path)}
    packed = start.provide_script(env)
    assert packed == Script(script, packed=True).frozen_path(tmp_path) != Script(script, False).frozen_path(tmp_path)
    packed.write_text("# As another version of the minifier packed it.")
    Script(script, packed=True).freeze(tmp_path)
    assert start.provide_script(env).read_text().startswith("# As another")
    script.write_text("edited = True\n")
    assert start.provide_script(env) != packed


def test_the_contender_is_packed_unless_the_user_says_otherwise():
    cases = [{"RECIPE": "contender"}, {"RECIPE": "contender", "PACK": "0"}, {"RECIPE": "frontier"}, {"PACK": "1"}]
    assert [start.packs(env) for env in cases] == [True, False, False, True]
