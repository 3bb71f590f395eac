"""`golf data fetch scylla`, against loopback stand-ins for both hosts and one for TokenMonster's helper."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
from data_support import HELPER, golf, manifest_of, tokens_of, visible_files, write_shards, write_vocab
from hub_stand_in import MAIN

import train_gpt as gpt
from golf.data.fetch import scylla

RAW, VOCABULARY = "docs_selected.jsonl", "candidate.vocab"
PIECES = [b"D", b"C", b" he", b"llo", b" world", b" again"]
RECORDED = {"Hello": [0, 1, 2, 3], " world": [4], " again" * 1000: [5] * 1000}
TEXTS = [" world"] * 50_000 + [" again" * 1000] * 180  # The challenge's validation split, then three shards' worth.
SHARD_TOKENS = 60_000


@pytest.fixture
def fetch(hub, helper, tmp_path, monkeypatch):
    helper(RECORDED)
    vocabulary = write_vocab(tmp_path / "made.vocab", PIECES, capcode=2).read_bytes()
    hub.files["git/host", VOCABULARY] = vocabulary
    hub.files[MAIN, f"datasets/{RAW}"] = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()
    monkeypatch.setattr(scylla, "VOCABULARY_URL", f"{hub.url}/datasets/git/host/resolve/main/{VOCABULARY}")
    monkeypatch.setattr(scylla, "VOCABULARY_SHA256", hashlib.sha256(vocabulary).hexdigest())
    monkeypatch.setattr(scylla, "SHARD_TOKENS", SHARD_TOKENS)
    monkeypatch.chdir(tmp_path)

    def run(*options):
        hub.requests.clear()
        return golf("data", "fetch", "scylla", "--workers", 1, *options)

    return run


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data/datasets/fineweb10B_scylla"


def test_one_command_makes_the_set_that_the_default_recipe_opens(hub, fetch, folder, tmp_path):
    assert fetch() == 0
    assert hub.downloads() == [VOCABULARY, RAW]
    assert tokens_of(folder, "val").tolist() == [4] * 50_000
    assert tokens_of(folder, "train").tolist() == [5] * 180_000
    assert manifest_of(folder)["recipe"]["train_shards"] == 80
    opened = gpt.Dataset(gpt.Config(), gpt.Log(silent=True))
    assert opened.folder.samefile(folder)
    assert opened.val_bytes == len(" world") * 49_999  # The first token is no target.

    shutil.rmtree(tmp_path / "data/raw")  # Nobody keeps 45 GB for nothing.
    assert (fetch(), fetch("--rehash"), hub.requests) == (0, 0, [])


def test_a_cut_download_goes_on_in_the_next_command(hub, fetch, folder, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 10)
    hub.faults["GET", RAW] = ["cut", 403]
    assert fetch() == 2
    assert visible_files(folder) == {}
    assert fetch() == 0
    assert hub.downloads() == [RAW]
    assert hub.starts[-1] == len(hub.files[MAIN, f"datasets/{RAW}"]) // 2
    assert len(tokens_of(folder, "train")) == 180_000


def test_asking_for_more_shards_builds_them_and_asking_for_fewer_removes_none(hub, fetch, folder):
    for asked, held in ((1, 1), (2, 2), (1, 2)):
        assert fetch("--train-shards", asked) == 0
        assert len(tokens_of(folder, "train")) == held * SHARD_TOKENS


def test_a_damaged_set_is_built_again_with_no_download(hub, fetch, folder):
    assert fetch() == 0
    sound = visible_files(folder)
    shard = folder / "fineweb_train_000001.bin"
    for damaged, options in ((sound[shard.name][:-2], []), (sound[shard.name][:-2] + bytes(2), ["--rehash"])):
        shard.write_bytes(damaged)
        assert fetch(*options) == 0
        assert (visible_files(folder), hub.requests) == (sound, [])


def test_a_manifest_with_a_spoilt_count_is_built_again(fetch, folder):
    assert fetch("--train-shards", 1) == 0
    sound = manifest_of(folder)
    spoilt = sound | {"shards": {name: {"tokens": None} for name in sound["shards"]}}
    (folder / "manifest.json").write_text(json.dumps(spoilt))
    assert fetch("--train-shards", 1) == 0
    assert manifest_of(folder) == sound


@pytest.fixture
def refusal(hub, fetch, capsys):
    def message():
        """The one line of a fetch that stops before it has asked for any of the text."""
        assert fetch() == 2
        assert RAW not in hub.downloads()
        [line] = capsys.readouterr().err.splitlines()
        return line

    return message


def test_a_vocabulary_with_another_hash_is_not_kept(hub, refusal, tmp_path):
    hub.faults["GET", VOCABULARY] = ["garbled"]
    assert "wrong SHA-256" in refusal()
    assert not list(tmp_path.rglob(VOCABULARY))


@pytest.mark.parametrize("fault", [404, "cut"])
def test_a_vocabulary_out_of_reach_can_be_put_there_by_hand(hub, fetch, refusal, tmp_path, fault):
    hub.faults["GET", VOCABULARY] = [fault] * 2
    assert refusal().endswith(f"as data/tokenizers/{VOCABULARY}.")
    (tmp_path / "data/tokenizers").mkdir()
    shutil.copy(tmp_path / "made.vocab", tmp_path / "data/tokenizers" / VOCABULARY)
    assert fetch("--train-shards", 1) == 0


def test_another_file_of_the_vocabularys_name_is_left_alone(refusal, tmp_path):
    mine = tmp_path / "data/tokenizers" / VOCABULARY
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert "Move it away" in refusal()
    assert mine.read_text() == "mine"


def test_a_missing_library_shows_before_the_download(refusal, tmp_path, monkeypatch):
    (tmp_path / "tokenmonster.py").write_text("raise ModuleNotFoundError(name=__name__)")
    monkeypatch.syspath_prepend(tmp_path)
    assert refusal().endswith("-m pip install tokenmonster")


def test_a_helper_that_cannot_start_shows_before_the_download(refusal, tmp_path):
    (tmp_path / HELPER).chmod(0o644)
    assert "needs its helper program" in refusal()


def test_the_disk_must_hold_the_text_and_the_shards_together(hub, refusal, monkeypatch):
    text, shards = len(hub.files[MAIN, f"datasets/{RAW}"]), 80 * 2 * SHARD_TOKENS
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=shards + text // 2))
    assert "fewer --train-shards" in refusal()


def test_shards_from_elsewhere_are_left_alone(refusal, folder):
    before = visible_files(write_shards(folder, train=[1, 2], val=[3, 4]))
    assert "did not build" in refusal()
    assert visible_files(folder) == before


def test_the_pinned_hash_is_that_of_the_published_vocabulary(reference_data):
    published = (reference_data / "scylla" / VOCABULARY).read_bytes()
    assert hashlib.sha256(published).hexdigest() == scylla.VOCABULARY_SHA256
