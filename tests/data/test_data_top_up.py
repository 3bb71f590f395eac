"""run.sh adds the shards that an earlier run left out, against a loopback stand-in for the hub."""

import json
import shutil
import sys

import pytest
from data_support import golf, visible_files
from hub_stand_in import MAIN, TRAIN, VAL
from support import SCRIPT, read_result, tiny_env

import train_gpt as gpt
from golf.launch import provision, start


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data/datasets/fineweb10B_sp1024"


@pytest.fixture
def plan(hub, tmp_path, monkeypatch):
    """Launch on a machine whose first run had TRAIN_SHARDS=1. Returns the variables that the script gets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpt, "__file__", shutil.copy(SCRIPT, tmp_path))  # Away from the checkout's data.

    def run(gpus=1, **settings):
        hub.requests.clear()
        return start.plan(tiny_env(**settings), gpus, tmp_path / "data")[1]

    assert shards_seen(run(TRAIN_SHARDS=1)) == TRAIN[:1]
    return run


def shards_seen(env):
    """The script's own view, which also checks the manifest."""
    return [path.name for path in gpt.Dataset(gpt.Config.from_env(env), gpt.Log(silent=True)).train]


def test_a_later_run_fetches_the_missing_shards_and_then_asks_nothing(hub, plan, folder):
    assert shards_seen(plan(TRAIN_SHARDS=2)) == TRAIN[:2]
    assert hub.downloads() == [TRAIN[1]]
    assert shards_seen(plan()) == TRAIN
    assert hub.downloads() == [TRAIN[2]]
    for name in TRAIN:
        assert (folder / name).read_bytes() == hub.files[MAIN, f"datasets/datasets/{folder.name}/{name}"]
    for settings in ({}, {"TRAIN_SHARDS": 1}):
        assert shards_seen(plan(**settings)) == TRAIN
        assert hub.requests == []
    assert (golf("data", "fetch", "sp1024"), hub.requests) == (0, [])


def test_more_shards_than_are_hosted_means_all(plan):
    assert shards_seen(plan(TRAIN_SHARDS=500)) == TRAIN


def test_shards_from_the_challenges_own_downloader_are_topped_up_too(hub, plan, folder):
    for name in (".fetch.json", "manifest.json"):
        (folder / name).unlink()
    assert shards_seen(plan()) == TRAIN
    assert hub.downloads() == [*TRAIN[1:], "manifest.json"]


def test_a_hub_that_is_down_is_asked_once_and_the_run_goes_on(hub, plan, capsys):
    hub.faults["HEAD", "manifest.json"] = [503] * 9
    assert shards_seen(plan()) == TRAIN[:1]
    assert hub.requests == [("HEAD", "manifest.json")]
    assert "going on with 1 of 4 training shards: cannot fetch" in capsys.readouterr().out


@pytest.mark.parametrize("lost", [1, 2])
def test_a_top_up_that_fails_leaves_the_first_shards_usable(hub, plan, folder, capsys, lost):
    hub.faults["GET", TRAIN[lost]] = [404]
    assert shards_seen(plan()) == TRAIN[:lost]
    assert f"going on with {lost} of 4" in capsys.readouterr().out
    assert visible_files(folder).keys() == {"manifest.json", VAL, *TRAIN[:lost]}
    assert shards_seen(plan()) == TRAIN


def test_the_set_is_usable_all_through_a_top_up(hub, plan, folder):
    """So that a kill, followed by a run with no network, loses nothing."""
    seen = []
    hub.faults["GET", TRAIN[1]] = [lambda: seen.append(shards_seen(tiny_env(DATA_PATH=folder)))]
    plan()
    assert seen == [TRAIN[:1]]


def test_a_shard_that_the_user_changed_is_never_replaced(plan, folder, capsys):
    (folder / TRAIN[0]).write_bytes((folder / TRAIN[0]).read_bytes()[:-2] + b"\x07\x01")
    before = visible_files(folder)
    plan()
    assert visible_files(folder) == before
    assert "differs from the hosted file" in capsys.readouterr().out


def test_without_the_hubs_library_or_a_writable_folder_the_run_goes_on(hub, plan, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "golf.data.fetch.mirror", None)
    assert shards_seen(plan()) == TRAIN[:1]
    assert "-m pip install" in capsys.readouterr().out
    monkeypatch.setattr(provision, "writable", lambda _: False)
    assert shards_seen(plan()) == TRAIN[:1]
    assert "is read-only" in capsys.readouterr().out


def test_nothing_is_fetched_unasked_for_a_cpu_a_named_folder_or_several_resuming_nodes(hub, plan, folder):
    nodes = {"NNODES": 2, "NODE_RANK": 1, "MASTER_ADDR": "127.0.0.1", "RESUME": 1}
    for settings in ({"gpus": 0, "RECIPE": "window"}, {"DATA_PATH": folder}, nodes):
        assert shards_seen(plan(**settings)) == TRAIN[:1]
        assert hub.requests == []
    assert shards_seen(plan(gpus=0, RECIPE="window", TRAIN_SHARDS=2)) == TRAIN[:2]


def test_a_paused_run_resumes_on_its_own_shards_whatever_was_fetched_since(hub, plan, tmp_path):
    assert gpt.main(plan(TRAIN_SHARDS=1, RUN_ID="straight")) == 0
    assert gpt.main(plan(TRAIN_SHARDS=1, RESUME=1, EXIT_AFTER_SECONDS=0.001)) == 0
    assert json.loads((tmp_path / "logs/run/run.json").read_text()).get("training") is None

    assert shards_seen(plan(RESUME=1)) == TRAIN[:1]
    assert hub.requests == []
    assert shards_seen(plan(RESUME=1, RUN_ID="new")) == TRAIN
    assert shards_seen(plan(RESUME=1)) == TRAIN[:1]
    assert gpt.main(plan(RESUME=1)) == 0
    resumed, straight = (read_result(tmp_path / "logs" / name) for name in ("run", "straight"))
    assert resumed["resumes"] == 1
    assert (resumed["val_loss"], resumed["data"]) == (straight["val_loss"], straight["data"])


@pytest.mark.parametrize("has_some", [False, True])
def test_another_machine_gets_just_the_shards_that_a_run_began_with(hub, plan, tmp_path, has_some):
    assert gpt.main(plan(TRAIN_SHARDS=2, STOP_AFTER="train")) == 0
    shutil.rmtree(tmp_path / "data")
    if has_some:
        plan(TRAIN_SHARDS=1, RUN_ID="other")
    env = plan(RESUME=1)
    assert (shards_seen(env), gpt.main(env)) == (TRAIN[:2], 0)
