"""Building through the real tokenmonster package, with a stand-in for its helper program that replays recorded ids."""

from pathlib import Path

import numpy as np
import pytest
from data_support import HELPER, golf, manifest_of, read_vectors, tokens_of, write_jsonl, write_vocab

from golf.data import workers

PIECES = [b"D", b"C", b" he", b"llo", b" world", b"\xc3", b"\xa9"]
RECORDED = {"Hello": [0, 1, 2, 3], " world": [4], "é中": [5, 6], "中": []}


def build(tmp_path, vocab, texts, *options):
    source = write_jsonl(tmp_path / "in.jsonl", texts)
    return golf("data", "build", source, "--out", tmp_path / "out", "--tokenizer", vocab, "--workers", 1, *options)


@pytest.mark.parametrize(("options", "marker"), [([], []), (["--document-marker"], [7])])
def test_ids_are_stored_and_lost_bytes_counted(tmp_path, helper, options, marker):
    helper(RECORDED)
    assert build(tmp_path, write_vocab(tmp_path / "a.vocab", PIECES, 2), RECORDED, "--val-docs", 1, *options) == 0
    assert tokens_of(tmp_path / "out", "val").tolist() == [*marker, 0, 1, 2, 3]
    assert tokens_of(tmp_path / "out", "train").tolist() == [*marker, 4, *marker, 5, 6]
    train = manifest_of(tmp_path / "out")["splits"]["train"]
    assert [train[key] for key in ("source_bytes", "decoded_bytes", "altered")] == [11, 8, 1]
    assert train["dropped"]["empty"] == 1
    assert golf("data", "audit", tmp_path / "out") == 0


@pytest.mark.parametrize(("fault", "message"), [("die", "helper failed"), ("hang", "gave no answer")])
def test_a_helper_that_dies_or_hangs_is_reported(tmp_path, helper, monkeypatch, capsys, fault, message):
    helper({**RECORDED, "Hello": fault})
    if fault == "hang":
        monkeypatch.setattr(workers, "PATIENCE_SECONDS", 1)
    assert build(tmp_path, write_vocab(tmp_path / "a.vocab", PIECES, 2), RECORDED, "--val-docs", 1) == 2
    assert message in capsys.readouterr().err


def test_a_helper_that_cannot_start_is_reported(tmp_path, helper, capsys):
    (tmp_path / HELPER).chmod(0o644)
    assert build(tmp_path, write_vocab(tmp_path / "a.vocab", PIECES, 2), RECORDED, "--val-docs", 1) == 2
    assert "needs its helper program" in capsys.readouterr().err


def test_a_helper_that_ends_without_a_word_is_reported(tmp_path, helper, capsys):
    (tmp_path / HELPER).write_text("#!/bin/sh\nhead -c 12 >/dev/null\n")
    assert build(tmp_path, write_vocab(tmp_path / "a.vocab", PIECES, 2), RECORDED, "--val-docs", 1) == 2
    assert "needs its helper program" in capsys.readouterr().err


def check_recorded_vectors(tmp_path, vocab, vectors):
    """All the vectors as the validation split, so that none is dropped as a repeat of another."""
    val = write_jsonl(tmp_path / "val.jsonl", [row["text"] for row in vectors])
    assert build(tmp_path, vocab, ["training text"], "--val", val) == 0
    kept = [row for row in vectors if row["ids"]]
    assert np.array_equal(tokens_of(tmp_path / "out", "val"), np.concatenate([row["ids"] for row in kept]))
    split = manifest_of(tmp_path / "out")["splits"]["val"]
    assert split["source_bytes"] == sum(row["source_bytes"] for row in kept)
    assert split["decoded_bytes"] == sum(len(row["decoded_hex"]) // 2 for row in kept)
    assert split["altered"] == sum(row["decoded_hex"] != row["text"].encode().hex() for row in kept)


@pytest.mark.parametrize("name", ["candidate.vocab", "scylla.vocab"])
def test_scylla_against_recorded_ids(tmp_path, helper, reference_data, name):
    vectors = [row for row in read_vectors(reference_data) if row["vocab"] == name]
    helper({"training text": [500] * 40, **{row["text"]: row["ids"] for row in vectors}})
    check_recorded_vectors(tmp_path, reference_data / "scylla" / name, vectors)


@pytest.mark.skipif(not (Path.home() / HELPER).exists(), reason=f"the real helper is not at ~/{HELPER}")
@pytest.mark.parametrize("name", ["candidate.vocab", "scylla.vocab"])
def test_scylla_through_the_real_helper(tmp_path, reference_data, name):
    vectors = [row for row in read_vectors(reference_data) if row["vocab"] == name]
    check_recorded_vectors(tmp_path, reference_data / "scylla" / name, vectors)
