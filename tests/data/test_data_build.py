"""`golf data build` with SentencePiece, from the command line to the files."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from data_support import (
    encode,
    golf,
    manifest_of,
    prose,
    shard_bytes,
    tokens_of,
    visible_files,
    write_jsonl,
    write_model,
)
from filelock import FileLock

from golf.data.build import splits
from golf.data.tokenizers import vocabulary
from golf.data.tokenizers.decode import decoder_for
from golf.data.tokenizers.encode import SentencePieceEncoder

TEXTS = prose(40)


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "small.model")


@pytest.fixture
def build(tmp_path, model, monkeypatch):
    """Build these texts in small batches; a test's options come last, so they win."""
    monkeypatch.setattr(splits, "BATCH_BYTES", 2000)

    def run(*options, texts=TEXTS, out="out", status=0):
        source = write_jsonl(tmp_path / "in.jsonl", texts)
        split = [] if "--val" in options else ["--val-docs", 4]
        tokenizer = [] if "--vocab-size" in options else ["--tokenizer", model]
        words = [source, "--out", tmp_path / out, "--workers", 1, *split, *tokenizer, *options]
        assert golf("data", "build", *words) == status
        return tmp_path / out

    return run


def pieces_of(folder):
    processor = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    return [processor.id_to_piece(index) for index in range(len(processor))]


def test_shards_hold_the_librarys_tokens_and_the_manifest_binds_them(build, model, capsys):
    out = build("--json")
    files, manifest = visible_files(out), manifest_of(out)
    assert json.loads(capsys.readouterr().out) == manifest
    assert (manifest["format"], manifest["version"]) == ("golf-dataset", 1)
    assert files[manifest["tokenizer"]["file"]] == model.read_bytes()
    assert manifest["tokenizer"]["sha256"] == hashlib.sha256(model.read_bytes()).hexdigest()
    for split, start, end in (("val", 0, 4), ("train", 4, 40)):
        name, tokens = f"fineweb_{split}_000000.bin", encode(model, TEXTS[start:end])
        assert files[name] == shard_bytes(tokens)
        assert manifest["shards"][name] == {"tokens": len(tokens), "sha256": hashlib.sha256(files[name]).hexdigest()}
        assert manifest["splits"][split]["documents"] == [start, end]
        assert manifest["splits"][split]["source_bytes"] == len("".join(TEXTS[start:end]).encode())
    assert len(files) == 4


def test_worker_processes_give_the_same_files(build):
    assert visible_files(build("--workers", 2, out="two")) == visible_files(build())


def test_a_separate_validation_input_gives_the_same_shards(build, tmp_path):
    apart = build("--val", write_jsonl(tmp_path / "val.jsonl", TEXTS[:4]), texts=TEXTS[4:], out="apart")
    assert all(manifest_of(apart)[key] == manifest_of(build())[key] for key in ("shards", "splits"))


def test_reading_options_reach_the_reader(build, model, tmp_path):
    (tmp_path / "a.txt").write_text("\r\n\r\n".join(TEXTS), encoding="utf-16")
    (tmp_path / "b.txt").write_text(json.dumps([{"text": "no", "essay": text} for text in TEXTS]))
    for name, *options in (["a.txt", "--separator", r"\n\n"], ["b.txt", "--format", "json", "--text-field", "essay"]):
        out = tmp_path / name[0]
        words = [tmp_path / name, "--out", out, "--tokenizer", model, "--val-docs", 4, "--workers", 1, *options]
        assert golf("data", "build", *words) == 0
        assert manifest_of(out)["shards"] == manifest_of(build())["shards"]


def test_shard_size_cuts_the_stream_and_a_shard_limit_ends_it_on_a_document(build, model):
    cut = build("--shard-tokens", 1000)
    assert np.array_equal(tokens_of(cut, "train"), encode(model, TEXTS[4:]))
    assert manifest_of(cut)["shards"]["fineweb_train_000002.bin"]["tokens"] == 1000
    short = build("--shard-tokens", 1000, "--train-shards", 2, out="short")
    end = manifest_of(short)["splits"]["train"]["documents"][1]
    assert np.array_equal(tokens_of(short, "train"), encode(model, TEXTS[4:end]))
    assert len(tokens_of(short, "train")) <= 2000 < len(encode(model, TEXTS[4 : end + 1]))


def test_repeats_of_validation_and_empty_documents_are_dropped_and_counted(build, model):
    repeats = [TEXTS[0], TEXTS[1].replace(" ", "\n ") + "\n", TEXTS[2].replace(" ", "\xa0"), TEXTS[3].replace("b", "B")]
    out = build(texts=[*TEXTS[:9], *repeats, "", *TEXTS[9:]])
    assert np.array_equal(tokens_of(out, "train"), encode(model, TEXTS[4:]))
    assert manifest_of(out)["splits"]["train"]["dropped"] == {"empty": 1, "repeats_validation": 4, "repetitive": 0}


def test_repetitive_documents_are_dropped_on_request_and_only_from_training(build, model):
    texts = ["spam " * 300, *TEXTS, "buy now " * 300]
    assert np.array_equal(tokens_of(build(texts=texts), "train"), encode(model, texts[4:]))
    out = build("--drop-repetitive", texts=texts, out="filtered")
    assert np.array_equal(tokens_of(out, "val"), encode(model, texts[:4]))
    assert np.array_equal(tokens_of(out, "train"), encode(model, texts[4:-1]))
    assert manifest_of(out)["splits"]["train"]["dropped"]["repetitive"] == 1


def test_text_that_does_not_come_back_is_counted_and_growth_is_warned_of(build, capsys):
    out = build(texts=["½", "one", "two", "three", "four  five", "six 中"])
    val, train = (manifest_of(out)["splits"][name] for name in ("val", "train"))
    assert (val["altered"], val["decoded_bytes"] - val["source_bytes"]) == (1, 3)
    assert (train["altered"], train["decoded_bytes"] - train["source_bytes"]) == (1, -1)
    printed = capsys.readouterr()
    assert "does not give back" in printed.out
    assert "would flatter the score" in printed.err
    assert golf("data", "audit", out) == 1


def test_a_new_tokenizer_is_lossless_unless_asked_to_normalise(build):
    texts = [*TEXTS, "def f():\r\n\treturn  '½'\x01\n\n    "]
    out = build("--vocab-size", 500, texts=texts)
    assert len(pieces_of(out)) == 500
    assert decoder_for(out / "tokenizer.model")(tokens_of(out, "train")) == "".join(texts[4:]).encode()
    lossy = build("--vocab-size", 500, "--normalize", texts=texts, out="lossy")
    assert decoder_for(lossy / "tokenizer.model")(tokens_of(lossy, "train")).endswith("f(): return '1⁄2'".encode())


def test_a_new_tokenizer_never_sees_validation_text(build):
    secret, long = "xyzzy " * 500, "qwqw " * 3000
    pieces = pieces_of(build("--vocab-size", 500, texts=[secret, *TEXTS, secret, long]))
    assert "▁qwqw" in pieces
    assert not any("zz" in piece for piece in pieces)


def test_a_new_tokenizer_has_a_space_even_if_its_text_has_none(build):
    assert "▁" in pieces_of(build("--vocab-size", 400, texts=[text.replace(" ", "") for text in TEXTS]))


def test_the_tokenizers_sample_is_bounded_and_drawn_from_all_of_the_input(build, capsys):
    documents = [b"%04d" % index for index in range(1000)]
    sample = vocabulary.sample(documents, 400)
    assert len(sample) == 100
    assert {document[1] for document in sample} == set(b"0123456789")
    build("--vocab-size", 320, "--sample-mb", 1, "--shard-tokens", 5000, "--train-shards", 1, texts=prose(2000))
    assert "pieces on 1,000," in capsys.readouterr().err


def count_encoded(monkeypatch, fail_after=None):
    """The list of documents that reach the tokenizer from now on."""
    seen, original = [], SentencePieceEncoder.encode

    def encode_and_count(self, documents):
        if fail_after is not None and len(seen) >= fail_after:
            raise KeyboardInterrupt
        seen.extend(documents)
        return original(self, documents)

    monkeypatch.setattr(SentencePieceEncoder, "encode", encode_and_count)
    return seen


def interrupt(build, *options, save_seconds=0, **keywords):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splits, "SAVE_SECONDS", save_seconds)
        return count_encoded(patch, fail_after=20), build(*options, status=130, **keywords)


@pytest.mark.parametrize("save_seconds", [0, 1000])
def test_an_interrupted_build_looks_unfinished_and_goes_on(build, monkeypatch, save_seconds):
    first, out = interrupt(build, "--shard-tokens", 1000, save_seconds=save_seconds)
    assert list(visible_files(out)) == ["INCOMPLETE"]
    second = count_encoded(monkeypatch)
    build("--shard-tokens", 1000)
    saved = 1 if save_seconds else len(first) - 4
    assert second == [text.encode() for text in TEXTS[:4] + TEXTS[4 + saved :]]
    assert visible_files(out) == visible_files(build("--shard-tokens", 1000, out="whole"))


@pytest.mark.parametrize("change", ["input", "lost shard", "damaged progress"])
def test_work_is_not_kept_if_it_cannot_be_trusted(build, model, change):
    _, out = interrupt(build, "--shard-tokens", 1000)
    texts = prose(40, seed=1) if change == "input" else TEXTS
    if change == "lost shard":
        (out / ".build/fineweb_train_000001.bin").unlink()
    if change == "damaged progress":
        (out / ".build/progress.json").write_text("{")
    build("--shard-tokens", 1000, texts=texts)
    assert np.array_equal(tokens_of(out, "train"), encode(model, texts[4:]))


@pytest.mark.parametrize("name", ["fineweb_train_000000.bin", "small.model", "manifest.json"])
def test_a_crash_while_moving_files_into_place_is_mended(build, tmp_path, name):
    def replace(path, target):
        if target == tmp_path / "out" / name:
            raise KeyboardInterrupt
        os.replace(path, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert "INCOMPLETE" in visible_files(build(status=130))
    assert visible_files(build()) == visible_files(build(out="whole"))


def test_a_killed_build_leaves_no_workers_and_goes_on(model, tmp_path):
    texts, out = prose(50) * 160, tmp_path / "out"
    source, val = write_jsonl(tmp_path / "in.jsonl", texts), write_jsonl(tmp_path / "val.jsonl", prose(2, seed=1))
    words = ["data", "build", source, "--val", val, "--out", out, "--tokenizer", model]
    command = [sys.executable, "-m", "golf", *map(str, words), "--workers", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as process:
        while process.poll() is None and not (out / ".build/progress.json").exists():
            time.sleep(0.005)
        process.kill()
        process.communicate(timeout=120)  # The pipe closes only when the workers have gone too.
    assert process.returncode == -signal.SIGKILL
    assert list(visible_files(out)) == ["INCOMPLETE"]
    assert golf(*words, "--workers", 1) == 0
    assert np.array_equal(tokens_of(out, "train"), np.tile(encode(model, texts[:50]), 160))


def test_a_finished_build_is_kept_unless_overwritten(build, model, monkeypatch, capsys):
    before = visible_files(build("--shard-tokens", 1000))
    seen = count_encoded(monkeypatch)
    assert visible_files(build("--shard-tokens", 1000)) == before
    assert not seen
    assert visible_files(build(status=2)) == before
    assert "--overwrite" in capsys.readouterr().err
    assert visible_files(interrupt(build, "--overwrite")[1]) == before
    assert visible_files(build("--overwrite")) == visible_files(build(out="fresh"))


def test_a_damaged_build_is_not_called_up_to_date(build):
    shard = build() / "fineweb_train_000000.bin"
    shard.write_bytes(shard.read_bytes()[:-2] + b"\xff\xff")
    build(status=2)


def test_two_builds_cannot_share_a_folder(build, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    with FileLock(tmp_path / "out/.lock"):
        build(status=2)
    assert "another golf command" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "texts", "message"),
    [
        (["--val-docs", 40], TEXTS, "leaves none of the 40 documents"),
        ([], [], "holds no documents"),
        (["--val", "nowhere.jsonl"], TEXTS, "nowhere.jsonl does not exist"),
        (["--tokenizer", "nowhere.model"], TEXTS, "nowhere.model"),
        (["--fuse-case"], TEXTS, "--fuse-case needs CaseOps"),
        (["--caseops"], TEXTS, "shape a new model"),
        (["--document-marker"], TEXTS, "is for TokenMonster"),
        (["--vocab-size", 270], TEXTS, "Raise --vocab-size"),
        ([], TEXTS[:4] * 2, "no training document is left (4 repeats_validation)"),
        ([], [*TEXTS, None], "in.jsonl, line 41"),
    ],
)
def test_bad_input_gets_one_line_and_no_data_set(build, capsys, options, texts, message):
    out = build(*options, texts=texts, status=2)
    assert message in capsys.readouterr().err
    assert not list(out.glob("*.bin")) + list(out.glob("manifest.json"))


def test_the_challenges_text_keeps_the_challenges_split(model, tmp_path, capsys):
    source = write_jsonl(tmp_path / "docs_selected.jsonl", map(str, range(50_002)))
    words = ["data", "build", source, "--out", tmp_path / "out", "--tokenizer", model, "--workers", 1]
    assert golf(*words, "--val-docs", 10_000) == 2
    assert "first 50,000 documents" in capsys.readouterr().err
    assert golf(*words) == 0
    assert manifest_of(tmp_path / "out")["splits"]["train"]["documents"] == [50_000, 50_002]
