"""A cached pack is the one that packing gives, and no state of the cache stands in its way."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import ROOT

from golf.script import cache, coder
from golf.script.pack import pack, unpack

NAME = Path("script.py")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/golf-trainer/pack"


def printed_by(packed):
    seen = []
    exec(packed, {"__file__": "packed.py", "print": seen.append})
    return seen


def test_each_source_is_packed_once_and_an_edit_is_packed_anew(folder):
    with mock.patch.object(coder, "encode", wraps=coder.encode) as encode:
        results = [printed_by(pack(f"print({number})", NAME)) for number in (1, 2, 1, 2)]
    assert results == [[1], [2], [1], [2]]
    assert encode.call_count == 2


def test_unpacking_is_done_once_and_takes_nothing_from_packing(folder):
    packed = pack("print( 1 )", NAME)
    with mock.patch.object(coder, "decode", wraps=coder.decode) as decode:
        assert unpack(packed, NAME) == unpack(packed, NAME) == "print(1)\n"
    assert decode.call_count == 1


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda whole: whole[:-9], lambda whole: whole.replace(b"=", b"\xff")]
)
def test_a_damaged_entry_is_replaced(folder, damage):
    packed = pack("print(1)", NAME)
    [entry] = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert pack("print(1)", NAME) == packed
    assert entry.read_bytes() == whole


@pytest.mark.parametrize("place", ["{here}/file", "relative"])
def test_with_no_folder_for_it_packing_works_and_writes_nothing(tmp_path, monkeypatch, place):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", place.format(here=tmp_path))
    assert printed_by(pack("print(1)", NAME)) == [1]
    assert os.listdir(tmp_path) == ["file"]


def test_the_entry_that_was_used_least_recently_goes(folder, monkeypatch):
    monkeypatch.setattr(cache, "KEPT", 2)
    for age, key in enumerate("ab"):
        cache.cached([key], lambda key=key: f"first {key}")
        [entry] = [path for path in folder.iterdir() if path.read_text().endswith(f"first {key}")]
        os.utime(entry, (age, age))
    answers = [cache.cached([key], lambda: "again") for key in "acab"]
    assert answers == ["first a", "again", "first a", "again"]


def test_an_edit_to_any_part_of_the_packer_makes_it_pack_anew(folder, tmp_path):
    shutil.copytree(ROOT / "golf", tmp_path / "golf", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / NAME).write_text("print(1)")

    def entries_after_packing():
        subprocess.run([sys.executable, "-m", "golf", "pack", NAME], cwd=tmp_path, check=True)
        return len(os.listdir(folder))

    counts = [entries_after_packing(), entries_after_packing()]
    for part in ("pack", "coder", "minify"):
        with (tmp_path / f"golf/script/{part}.py").open("a") as file:
            file.write("EDITED = True\n")
        counts.append(entries_after_packing())
    assert counts == [1, 1, 2, 3, 4]
