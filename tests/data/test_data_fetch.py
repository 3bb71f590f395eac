"""`golf data fetch` through the real huggingface_hub, against a loopback stand-in for the hub."""

import hashlib
import json
import random
import shutil
import threading
from types import SimpleNamespace

import pytest
from data_support import golf, manifest_of, visible_files
from filelock import FileLock
from hub_stand_in import MAIN, TRAIN, VAL, host, listing

import train_gpt
from golf.data.fetch import mirror, stream

KEVCLARK = "kevclark/parameter-golf"
CASEOPS, CASEOPS_NAME = "romeerp/parameter-golf-caseops-v1", "fineweb10B_sp8192_lossless_caps_caseops_v1_reserved"
RAW = "docs_selected.jsonl"


@pytest.fixture
def fetch(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 8)  # Older releases of the library drop the chunk that a cut falls in.

    def run(*options, variant="sp1024"):
        hub.requests.clear()
        return golf("data", "fetch", variant, "--data-dir", tmp_path / "data", *options)

    return run


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data/datasets/fineweb10B_sp1024"


def assert_mirrors(hub, folder, names, repo=MAIN):
    files = visible_files(folder)
    assert json.loads(files.pop("manifest.json"))["shards"] == {
        name: {"tokens": len(content) // 2 - 512, "sha256": hashlib.sha256(content).hexdigest()}
        for name, content in files.items()
    }
    assert files == {name: hub.files[repo, f"datasets/datasets/{folder.name}/{name}"] for name in names}


def test_a_fetch_leaves_one_copy_that_the_audit_and_the_trainer_accept(hub, fetch, folder, tmp_path):
    assert fetch() == 0
    assert_mirrors(hub, folder, [VAL, *TRAIN])
    assert [split["documents"] for split in manifest_of(folder)["splits"].values()] == [[0, 5], [5, 20]]
    assert visible_files(tmp_path / "data/tokenizers") == {"hosted.model": (tmp_path / "small.model").read_bytes()}
    assert len(list(tmp_path.rglob("*.bin*"))) == 4
    assert not (tmp_path / "cache").exists()
    assert golf("data", "audit", folder) == 0
    opened = train_gpt.Dataset(train_gpt.Config(data_path=str(folder)), train_gpt.Log(silent=True))
    assert (len(opened.train), opened.manifest) == (3, manifest_of(folder))


@pytest.mark.parametrize(
    ("variant", "repo", "options", "count", "tokenizer"),
    [
        ("sp1024", MAIN, [], 80, "fineweb_1024_bpe.model"),
        ("sp4096", KEVCLARK, ["--train-shards", 1], 1, "fineweb_4096_bpe.model"),
        ("sp8192", KEVCLARK, ["--train-shards", 0], 0, "fineweb_8192_bpe.model"),
    ],
)
def test_the_real_manifests(hub, fetch, tmp_path, reference_data, variant, repo, options, count, tokenizer):
    manifest = json.loads((reference_data / f"hub/manifest.{repo.split('/')[0]}.json").read_text())
    host(hub, repo, manifest, tmp_path / "small.model")
    assert fetch(*options, variant=variant) == 0
    folder = tmp_path / f"data/datasets/fineweb10B_{variant}"
    assert_mirrors(hub, folder, [VAL, *(f"fineweb_train_{index:06d}.bin" for index in range(count))], repo)
    assert manifest_of(folder)["tokenizer"]["file"] == tokenizer
    assert manifest_of(folder)["splits"]["train"]["documents"] == [50_000, 15_368_808]


def test_caseops_brings_its_sidecar(hub, fetch, tmp_path):
    host(hub, CASEOPS, listing(CASEOPS_NAME), tmp_path / "small.model")
    assert fetch(variant="CaseOps") == 0
    names = [VAL, "fineweb_val_bytes_000000.bin", *TRAIN]
    assert_mirrors(hub, tmp_path / "data/datasets" / CASEOPS_NAME, names, CASEOPS)


def test_raw_text(hub, fetch, tmp_path):
    hub.files[MAIN, "datasets/docs_selected.jsonl"] = b'{"text": "a"}\n'
    assert fetch(variant="raw") == 0
    assert visible_files(tmp_path / "data/raw") == {"docs_selected.jsonl": b'{"text": "a"}\n'}
    assert fetch(variant="raw") == 0
    assert not hub.requests


@pytest.fixture
def cut_text(hub, fetch, tmp_path):
    """A fetch of the raw text that got half of it before the hub refused the rest. Returns the text."""
    text = hub.files[MAIN, f"datasets/{RAW}"] = random.Random(0).randbytes(2000)
    hub.faults["GET", RAW] = ["cut", 403]
    assert fetch(variant="raw") == 2
    assert visible_files(tmp_path / "data/raw").keys() == {"INCOMPLETE"}
    hub.starts.clear()
    return text


def assert_only_the_text(folder, text):
    assert visible_files(folder) == {RAW: text}
    assert not list(folder.glob(f".{RAW}*"))


def test_a_cut_text_goes_on_in_the_next_command_and_needs_room_only_for_the_rest(
    hub, fetch, cut_text, tmp_path, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=999))
    assert fetch(variant="raw") == 2
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    hub.faults["GET", RAW] = ["redirected"]  # As the hub sends large files on to its storage.
    assert fetch(variant="raw") == 0
    assert hub.starts == [1000]
    assert_only_the_text(tmp_path / "data/raw", cut_text)


def test_a_part_is_not_joined_to_a_newer_text(hub, fetch, cut_text, tmp_path):
    newer = hub.files[MAIN, f"datasets/{RAW}"] = cut_text[::-1]
    assert fetch(variant="raw") == 0
    assert hub.starts == [0]
    assert_only_the_text(tmp_path / "data/raw", newer)


@pytest.mark.parametrize(("content", "starts"), [(bytes(1000), [1000, 0]), (bytes(3000), [0])], ids=["wrong", "long"])
def test_a_damaged_part_is_fetched_again(hub, fetch, cut_text, tmp_path, content, starts):
    [part] = (tmp_path / "data/raw").glob(f".{RAW}*")
    part.write_bytes(content)
    assert fetch(variant="raw") == 0
    assert hub.starts == starts
    assert_only_the_text(tmp_path / "data/raw", cut_text)


def test_a_server_that_ignores_ranges_still_gives_the_text(hub, fetch, cut_text, tmp_path):
    hub.faults["GET", RAW] = ["whole"]
    assert fetch(variant="raw") == 0
    assert_only_the_text(tmp_path / "data/raw", cut_text)


def test_a_text_outlasts_more_cuts_than_there_are_retries_while_each_try_brings_something(hub, fetch, tmp_path):
    text = hub.files[MAIN, f"datasets/{RAW}"] = random.Random(0).randbytes(2048)
    hub.faults["GET", RAW] = ["cut"] * 5
    assert fetch(variant="raw") == 0
    assert hub.starts == [0, 1024, 1536, 1792, 1920, 1984]
    assert_only_the_text(tmp_path / "data/raw", text)


def test_when_all_is_there_nothing_is_asked_or_read_unless_told_to_rehash(hub, fetch, monkeypatch):
    assert fetch() == 0
    hashed, original = [], mirror.hash_file
    monkeypatch.setattr(mirror, "hash_file", lambda path: hashed.append(path) or original(path))
    assert (fetch(), hub.requests, len(hashed)) == (0, [], 0)
    assert (fetch("--rehash"), hub.requests, len(hashed)) == (0, [], 5)


def test_more_shards_are_added_and_fewer_removes_none(hub, fetch, folder):
    assert fetch("--train-shards", 1) == 0
    assert_mirrors(hub, folder, [VAL, TRAIN[0]])
    assert fetch("--train-shards", 2) == 0
    assert hub.downloads() == [TRAIN[1]]
    assert fetch("--train-shards", 1) == 0
    assert_mirrors(hub, folder, [VAL, *TRAIN[:2]])


@pytest.mark.parametrize("own_records", [True, False], ids=["fetched here", "from another downloader"])
def test_only_what_is_damaged_is_fetched_again(hub, fetch, folder, own_records):
    assert fetch() == 0
    (folder / TRAIN[0]).write_bytes((folder / TRAIN[0]).read_bytes()[:-1])
    (folder / TRAIN[1]).write_bytes((folder / TRAIN[1]).read_bytes()[:-2] + b"\x07\x01")
    (folder / VAL).unlink()
    for name in () if own_records else (".fetch.json", "manifest.json"):
        (folder / name).unlink()
    assert fetch() == 0
    assert [name for name in hub.downloads() if name != "manifest.json"] == [*TRAIN[:2], VAL]
    assert_mirrors(hub, folder, [VAL, *TRAIN])


MIRRORS_TAGS = {
    "time and size": lambda name, content: f"65f1c2a0-{len(content):x}",
    "MD5": lambda name, content: hashlib.md5(content).hexdigest(),
    "SHA-1": lambda name, content: hashlib.sha1(content).hexdigest(),
}


@pytest.mark.parametrize("own_records", [True, False], ids=["fetched here", "from another downloader"])
@pytest.mark.parametrize("tags", MIRRORS_TAGS)
def test_damage_is_found_whatever_a_mirror_tags_its_files_with(hub, fetch, folder, tags, own_records):
    hub.etag = MIRRORS_TAGS[tags]
    hub.faults["GET", TRAIN[0]] = ["garbled"]
    assert fetch() == 0
    assert_mirrors(hub, folder, [VAL, *TRAIN])
    sound = (folder / VAL).stat().st_ino
    (folder / TRAIN[1]).write_bytes((folder / TRAIN[1]).read_bytes()[:-2] + b"\x07\x01")
    for name in () if own_records else (".fetch.json", "manifest.json"):
        (folder / name).unlink()
    assert fetch() == 0
    assert_mirrors(hub, folder, [VAL, *TRAIN])
    assert (folder / VAL).stat().st_ino == sound
    assert (fetch("--rehash"), hub.requests) == (0, [])


def test_a_damaged_part_is_found_on_a_mirror_that_gives_no_hashes(hub, fetch, tmp_path, capsys):
    hub.etag = MIRRORS_TAGS["time and size"]
    text = hub.files[MAIN, f"datasets/{RAW}"] = random.Random(0).randbytes(2000)
    hub.faults["GET", RAW] = ["cut", 403]
    assert fetch(variant="raw") == 2
    [part] = (tmp_path / "data/raw").glob(f".{RAW}*")
    part.write_bytes(bytes(1000))
    assert fetch(variant="raw") == 0
    assert_only_the_text(tmp_path / "data/raw", text)
    assert "gives no hashes" in capsys.readouterr().err


@pytest.mark.parametrize("own_records", [True, False], ids=["fetched here", "from another downloader"])
@pytest.mark.parametrize("lost", [1, 2])
def test_a_failed_fetch_of_more_shards_leaves_the_set_usable(hub, fetch, folder, lost, own_records):
    assert fetch("--train-shards", 1) == 0
    for name in () if own_records else (".fetch.json", "manifest.json"):
        (folder / name).unlink()
    hub.faults["GET", TRAIN[lost]] = [404]
    assert fetch() == 2
    config = train_gpt.Config(data_path=str(folder), tokenizer_path=str(folder / "../../tokenizers/hosted.model"))
    opened = train_gpt.Dataset(config, train_gpt.Log(silent=True))
    assert [path.name for path in opened.train] == TRAIN[:lost]
    assert fetch() == 0
    assert_mirrors(hub, folder, [VAL, *TRAIN])


def test_a_failed_repair_leaves_the_set_marked_as_unfinished(hub, fetch, folder):
    assert fetch() == 0
    (folder / TRAIN[1]).unlink()
    hub.faults["GET", TRAIN[1]] = [404]
    assert fetch() == 2
    assert "INCOMPLETE" in visible_files(folder)


def test_passing_faults_are_outlasted(hub, fetch, folder):
    hub.faults["GET", TRAIN[0]] = ["cut"]
    hub.faults["GET", TRAIN[1]] = [429, 503]
    hub.faults["GET", TRAIN[2]] = ["garbled"]
    hub.faults["HEAD", VAL] = [429, 503, None, 503]
    hub.faults["GET", "manifest.json"] = [503, "garbled"]
    assert fetch() == 0
    assert not any(hub.faults.values())
    assert_mirrors(hub, folder, [VAL, *TRAIN])


@pytest.mark.parametrize(("fault", "message"), [(503, "503"), ("garbled", "the hub's hash"), (404, "answers 404")])
def test_a_lasting_fault_leaves_an_unfinished_folder_and_the_next_run_goes_on(
    hub, fetch, folder, capsys, fault, message
):
    hub.faults["GET", TRAIN[2]] = [fault] * 3
    assert fetch("--workers", 1) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert {"INCOMPLETE", TRAIN[0], TRAIN[1]} <= visible_files(folder).keys() <= {"INCOMPLETE", VAL, *TRAIN[:2]}
    hub.faults.clear()
    assert fetch() == 0
    assert not set(TRAIN[:2]) & set(hub.downloads())
    assert_mirrors(hub, folder, [VAL, *TRAIN])


def test_downloads_run_side_by_side(hub, fetch):
    all_under_way = threading.Barrier(3, timeout=60)
    for name in TRAIN:
        hub.faults["GET", name] = [all_under_way.wait]
    assert fetch("--workers", 3) == 0
    assert not all_under_way.broken


def test_a_hosted_shard_with_a_wrong_header_is_refused(hub, fetch, folder, capsys):
    hub.files[MAIN, f"datasets/datasets/{folder.name}/{TRAIN[0]}"] += b"\0\0"
    assert fetch() == 2
    assert TRAIN[0] in capsys.readouterr().err
    assert "INCOMPLETE" in visible_files(folder)


def test_free_space_is_checked_before_any_shard_is_fetched(hub, fetch, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=5000))
    assert fetch() == 2
    assert "fewer --train-shards" in capsys.readouterr().err
    assert hub.downloads() == ["manifest.json"]


def test_a_second_fetch_waits_for_the_first(hub, fetch, folder, monkeypatch):
    folder.mkdir(parents=True)
    lock, notes = FileLock(folder / ".lock"), []
    lock.acquire()
    monkeypatch.setattr(mirror, "note", lambda text: notes.append((text, list(hub.requests))) or lock.release())
    assert fetch() == 0
    assert notes[0] == (f"Waiting for another golf command that is writing to {folder}", [])


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("sp2048", [], "The variants are sp1024, sp4096, sp8192, caseops, raw, scylla."),
        ("scylla", ["--train-shards", 0], "at least one training shard"),
        ("sp1024", ["--train-shards", 4], "has 3 training shards"),
        ("sp4096", [], "It has: fineweb10B_other"),
        ("caseops", [], "answers 404"),
        ("raw", ["--train-shards", 1], "one file"),
    ],
)
def test_what_is_not_hosted_fails_at_once(hub, fetch, tmp_path, capsys, variant, options, message):
    host(hub, KEVCLARK, listing("fineweb10B_other"), tmp_path / "small.model")
    assert fetch(*options, variant=variant) == 2
    assert message in capsys.readouterr().err
    assert set(hub.downloads()) <= {"manifest.json"}


@pytest.mark.parametrize(
    ("name", "content"),
    [("manifest.json", '{"format": "golf-dataset", "version": 1, "recipe": {}}'), ("fineweb_train_000009.bin", "mine")],
)
def test_the_users_own_data_is_left_alone(fetch, folder, name, content):
    folder.mkdir(parents=True)
    (folder / name).write_text(content)
    assert fetch() == 2
    assert visible_files(folder) == {name: content.encode()}
