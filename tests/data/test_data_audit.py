"""`golf data audit` passes sound data sets and names each fault that is put into one."""

import json

import numpy as np
import pytest
from data_support import (
    CASEOPS_MODEL,
    encode,
    golf,
    manifest_of,
    prose,
    read_corpus,
    read_vectors,
    shard_bytes,
    tokens_of,
    write_caseops_model,
    write_jsonl,
    write_model,
    write_shards,
    write_vocab,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from golf.data.audit import bytecount
from golf.data.audit.leaks import BLOCK, CHUNK, window_hashes

VAL, TRAIN = prose(6, seed=1, words=400), prose(30, seed=2)
TRAIN_SHARD = "fineweb_train_000000.bin"


@pytest.fixture
def audit(capsys):
    """The report's checks, after asserting that exactly these fail."""

    def run(folder, *options, failing=()):
        capsys.readouterr()
        assert golf("data", "audit", folder, "--json", "--workers", 1, *options) == (1 if failing else 0)
        checks = json.loads(capsys.readouterr().out)["checks"]
        assert [name for name, check in checks.items() if not check["ok"]] == list(failing)
        return checks

    return run


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "small.model")


@pytest.fixture
def plain(tmp_path, model):
    """Shards with no manifest, as the challenge hands them out."""
    return write_shards(tmp_path / "plain", val=encode(model, VAL), train=encode(model, TRAIN))


@pytest.fixture
def built(tmp_path, model):
    source, out = write_jsonl(tmp_path / "in.jsonl", VAL + TRAIN), tmp_path / "built"
    assert golf("data", "build", source, "--out", out, "--tokenizer", model, "--val-docs", 6, "--workers", 1) == 0
    return out


def write_meta(path, base_bytes, leading_space=None, boundary=None):
    flags = np.zeros(len(base_bytes), bool)
    np.savez(
        path,
        format_version=1,
        tokenizer_kind="tokenmonster",
        vocab_size=len(base_bytes),
        base_bytes=np.array(base_bytes, np.int16),
        has_leading_space=flags if leading_space is None else np.array(leading_space, bool),
        is_boundary_token=flags if boundary is None else np.array(boundary, bool),
    )
    return path


def test_sound_data_passes_with_or_without_a_manifest(audit, plain, built, model, monkeypatch):
    monkeypatch.setattr(bytecount, "PIECE_TOKENS", 1000)
    for checks in (audit(plain, "--tokenizer", model), audit(built)):
        assert checks["bytes"]["decoded"] == checks["bytes"]["claims"][0]["claimed"] == len("".join(VAL).encode())
        assert checks["leaks"]["shared_share"] == 0


def edit_manifest(folder, section, key, **changes):
    manifest = manifest_of(folder)
    manifest[section][key].update(changes)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def change_shard(folder, change):
    (folder / TRAIN_SHARD).write_bytes(change((folder / TRAIN_SHARD).read_bytes()))


FAULTS = {
    "cut": (lambda f: change_shard(f, lambda data: data[:-1]), ["shards"], TRAIN_SHARD),
    "emptied": (lambda f: change_shard(f, lambda data: b""), ["shards"], TRAIN_SHARD),
    "no magic": (lambda f: change_shard(f, lambda data: bytes(4) + data[4:]), ["shards"], TRAIN_SHARD),
    "flipped": (lambda f: change_shard(f, lambda data: data[:-2] + b"\5\0"), ["manifest"], "has changed"),
    "bad id": (lambda f: change_shard(f, lambda data: data[:-2] + b"\x90\1"), ["manifest", "ids"], "has id 400"),
    "missing": (lambda f: (f / "fineweb_val_000000.bin").unlink(), ["shards", "manifest"], "listed but missing"),
    "extra": (lambda f: (f / "fineweb_train_000001.bin").write_bytes(shard_bytes([5])), ["manifest"], "not listed"),
    "unfinished": (lambda f: (f / "INCOMPLETE").touch(), ["shards"], "did not finish"),
    "overlap": (lambda f: edit_manifest(f, "splits", "train", documents=[5, 36]), ["manifest"], "overlap"),
    "source": (lambda f: edit_manifest(f, "splits", "val", source_bytes=9000), ["bytes"], "for 9,000"),
    "tokenizer": (lambda f: write_model(f / "small.model", seed=5), ["manifest", "tokenizer", "bytes"], "that wrote"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_named(audit, built, capsys, name):
    damage, failing, message = FAULTS[name]
    damage(built)
    audit(built, failing=failing)
    assert golf("data", "audit", built) == 1
    assert message in capsys.readouterr().out


def test_another_tokenizer_of_equal_size_is_noticed_without_a_manifest(audit, plain, tmp_path):
    audit(plain, "--tokenizer", write_model(tmp_path / "other.model", seed=5), failing=["tokenizer"])


@pytest.mark.parametrize(
    "options",
    [
        {"add_dummy_prefix": True, "remove_extra_whitespaces": False},
        {"model_type": "unigram", "byte_fallback": False, "vocab_size": 100},
    ],
)
def test_other_kinds_of_sentencepiece_model_pass(audit, tmp_path, options):
    model = write_model(tmp_path / "a.model", **options)
    folder = write_shards(tmp_path / "set", val=encode(model, prose(99, 1, words=4)), train=encode(model, TRAIN))
    audit(folder, "--tokenizer", model)


def test_caseops_needs_its_sidecar(audit, tmp_path):
    model = write_caseops_model(tmp_path / "a.model")
    folder = write_shards(tmp_path / "set", val=encode(model, VAL), train=encode(model, TRAIN))
    assert "no byte sidecar" in audit(folder, "--tokenizer", model, failing=["shards"])["shards"]["faults"][0]


def test_a_sidecar_is_checked_for_length_and_sum(audit, plain, model):
    count, true = len(tokens_of(plain, "val")), len("".join(VAL).encode())
    write_shards(plain, val_bytes=[3] * count)
    [claim] = audit(plain, "--tokenizer", model, failing=["bytes"])["bytes"]["claims"]
    assert claim["factor"] == 3 * (count - 1) / true
    write_shards(plain, val_bytes=[0, true])
    audit(plain, "--tokenizer", model, failing=["shards"])


@pytest.mark.parametrize(("base_bytes", "factor"), [([-1, 2, 1], 1), ([0, 2, 3], 2.5), ([-1, 2, 0], 0.5)])
def test_a_byte_table_is_held_against_the_decoded_text(audit, tmp_path, base_bytes, factor):
    vocab = write_vocab(tmp_path / "a.vocab", [b"D", b" a", b"\xc3"], capcode=2)
    folder = write_shards(tmp_path / "set", val=[2, *[0, 1, 2] * 50], train=[1] * 50)
    meta = write_meta(tmp_path / "a.meta.npz", base_bytes)
    checks = audit(folder, "--tokenizer", vocab, "--meta", meta, failing=[] if factor == 1 else ["bytes"])
    assert checks["bytes"]["decoded"] == 100
    assert [claim["factor"] for claim in checks["bytes"]["claims"]] == [1, factor]


@pytest.mark.parametrize("markers", [True, False])
@pytest.mark.parametrize("offset", [0, 777, CHUNK - 100])
def test_a_leaked_document_is_found_wherever_it_starts(audit, model, tmp_path, markers, offset):
    val = [encode(model, [text])[0 if markers else 1 :] for text in VAL]
    before = np.resize(encode(model, TRAIN), offset)
    folder = write_shards(tmp_path / "set", val=np.concatenate(val), train=[*before, *val[3][1:], 5, 5])
    [leak] = audit(folder, "--tokenizer", model, "--workers", 2, failing=["leaks"])["leaks"]["leaks"]
    assert leak["start"] == pytest.approx(sum(map(len, val[:3])), abs=BLOCK)
    assert leak["end"] == pytest.approx(sum(map(len, val[:4])), abs=BLOCK)
    assert (leak["shard"], leak["position"]) == (TRAIN_SHARD, pytest.approx(offset, abs=BLOCK))


def test_a_short_document_is_found_across_two_shards(audit, model, tmp_path):
    short = encode(model, VAL[:1])[:50]
    folder = write_shards(tmp_path / "set", val=[*short, *encode(model, VAL[1:])], train=[5, *short[:25]])
    (folder / "fineweb_train_000001.bin").write_bytes(shard_bytes(short[25:]))
    audit(folder, "--tokenizer", model, failing=["leaks"])


def test_a_shared_notice_or_ruler_is_no_leak_unless_the_bar_is_lowered(audit, model, tmp_path):
    shared = prose(1, seed=3, words=60)[0] + " " + "-" * 700
    val, train = ([text + " " + shared for text in texts] for texts in (VAL, TRAIN))
    folder = write_shards(tmp_path / "set", val=encode(model, val), train=encode(model, train))
    assert audit(folder, "--tokenizer", model)["leaks"]["shared_share"] > 0.3
    assert len(audit(folder, "--tokenizer", model, "--min-passage", 96, failing=["leaks"])["leaks"]["leaks"]) == 6


@pytest.mark.parametrize("markers", [True, False])
def test_a_footer_is_noted_and_only_a_large_share_of_such_passages_is_a_fault(audit, model, tmp_path, markers):
    footer = prose(1, seed=3, words=400)[0]
    pages = prose(30, seed=4, words=400)
    train = encode(model, [f"{text} {footer}" for text in TRAIN])

    def audit_with(count, failing):
        val = encode(model, [f"{text} {footer}" for text in pages[:count]] + pages[count:])
        folder = write_shards(tmp_path / str(count), val=val if markers else val[val != 1], train=train)
        return audit(folder, "--tokenizer", model, failing=failing)["leaks"]

    few = audit_with(2, failing=[])
    assert (few["status"], len(few["boilerplate"]), few["leaks"]) == ("warning", 2, [])
    assert len(audit_with(8, failing=["leaks"])["leaks"]) == 8


def test_a_check_that_did_not_run_never_says_ok(audit, plain, model, capsys):
    assert audit(plain, "--tokenizer", model)["manifest"]["status"] == "unchecked"
    write_shards(plain, val=[1, 5, 60000])
    assert golf("data", "audit", plain, "--tokenizer", model, "--workers", 1) == 1
    verdicts = dict(line.split()[:2] for line in capsys.readouterr().out.splitlines())
    assert [verdicts[check] for check in ("manifest", "tokenizer", "bytes", "leaks")] == ["unchecked"] * 4


def test_a_leak_is_found_when_only_one_split_is_fused(audit, tmp_path):
    model, source = write_caseops_model(tmp_path / "a.model"), write_jsonl(tmp_path / "in.jsonl", VAL)
    for name, *options in (["fused", "--fuse-case", "--val-docs", 3], ["plain", "--val-docs", 2]):
        words = [source, "--out", tmp_path / name, "--tokenizer", model, "--workers", 1, *options]
        assert golf("data", "build", *words) == 0
    parts = {kind: tokens_of(tmp_path / "fused", kind) for kind in ("val", "val_bytes")}
    folder = write_shards(tmp_path / "set", **parts, train=tokens_of(tmp_path / "plain", "train"))
    assert len(audit(folder, "--tokenizer", model, failing=["leaks"])["leaks"]["leaks"]) == 1


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 1, 65535]), max_size=50))
def test_windows_hash_alike_exactly_when_they_are_alike(half):
    tokens = half * 2
    windows = [tuple(tokens[at : at + BLOCK]) for at in range(len(tokens) - BLOCK + 1)]
    hashes = window_hashes(np.array(tokens, np.uint16)).tolist()
    assert [hashes.index(value) for value in hashes] == [windows.index(window) for window in windows]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "Pass --tokenizer"),
        ("{", "not valid JSON"),
        ('{"format": "golf-dataset", "version": 2}', "has version 2"),
        ('{"format": "golf-dataset", "version": 1, "splits": []}', "is malformed"),
    ],
)
def test_what_cannot_be_audited_gets_one_line(plain, capsys, manifest, message):
    if manifest:
        (plain / "manifest.json").write_text(manifest)
    assert golf("data", "audit", plain) == 2
    assert message in capsys.readouterr().err
    assert golf("data", "audit", plain.parent) == 2
    assert "holds no fineweb_*.bin" in capsys.readouterr().err


def test_the_published_scylla_table_overcounts(audit, reference_data):
    scylla = reference_data / "scylla"
    options = ["--tokenizer", scylla / "candidate.vocab", "--meta", scylla / "candidate.meta.npz"]
    own, published = audit(reference_data / "shards/scylla", *options, failing=["bytes"])["bytes"]["claims"]
    assert own["ok"]
    assert own["true"] == pytest.approx(569_752, abs=1)
    assert published["claimed"] == 593_083


def test_the_second_scylla_table_is_exact(audit, reference_data, tmp_path):
    scylla = reference_data / "scylla"
    vectors = [row for row in read_vectors(reference_data) if row["vocab"] == "scylla.vocab"]
    val = [token for row in vectors for token in (1253, *row["ids"])]
    folder = write_shards(tmp_path / "set", val=val, train=[1253, 500, 501])
    checks = audit(folder, "--tokenizer", scylla / "scylla.vocab", "--meta", scylla / "scylla.meta.npz")
    assert [claim["claimed"] for claim in checks["bytes"]["claims"]] == [sum(r["source_bytes"] for r in vectors)] * 2


def test_the_challenges_own_shards_pass(audit, reference_data):
    audit(reference_data / "shards/sp1024", "--tokenizer", reference_data / "tokenizers/fineweb_1024_bpe.model")


def test_caseops_shards_under_the_plain_tokenizer_are_caught(audit, reference_data, tmp_path):
    source, out = write_jsonl(tmp_path / "in.jsonl", read_corpus(reference_data, "val")[:30]), tmp_path / "out"
    options = ["--tokenizer", reference_data / CASEOPS_MODEL, "--val-docs", 20, "--workers", 1]
    assert golf("data", "build", source, "--out", out, *options) == 0
    audit(out)
    bare = write_shards(tmp_path / "bare", val=tokens_of(out, "val"), train=tokens_of(out, "train"))
    audit(bare, "--tokenizer", reference_data / "tokenizers/fineweb_8192_bpe.model", failing=["tokenizer"])


def test_the_corpus_builds_to_the_librarys_tokens_and_one_leak_in_it_is_found(audit, reference_data, tmp_path):
    model, corpus, out = reference_data / "tokenizers/fineweb_1024_bpe.model", reference_data / "corpus", tmp_path / "a"
    options = ["--val", corpus / "val.jsonl.xz", "--tokenizer", model, "--workers", 1]
    assert golf("data", "build", corpus / "train.jsonl.xz", "--out", out, *options) == 0
    val, train, texts = tokens_of(out, "val"), tokens_of(out, "train"), read_corpus(reference_data, "val")
    assert np.array_equal(val, encode(model, texts))
    assert len(train) == 15_091_868
    last = encode(model, read_corpus(reference_data, "train")[-300:])
    assert np.array_equal(train[-len(last) :], last)
    audit(out)
    leaky = np.insert(train, np.flatnonzero(train == 1)[5000], encode(model, texts[77:78]))
    for name, keep in (("marked", lambda tokens: tokens), ("unmarked", lambda tokens: tokens[tokens != 1])):
        folder = write_shards(tmp_path / name, val=keep(val), train=keep(leaky))
        assert len(audit(folder, "--tokenizer", model, failing=["leaks"])["leaks"]["leaks"]) == 1


def test_a_copy_of_a_validation_shard_fails_whatever_its_name(audit, plain, model):
    (plain / "fineweb_val_000000 (1).bin").write_bytes((plain / "fineweb_val_000000.bin").read_bytes())
    repeats = audit(plain, "--tokenizer", model, failing=["repeats"])["repeats"]
    assert "fineweb_val_000000 (1).bin" in repeats["faults"][0]
    assert repeats["repeated_share"] == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("marked", [True, False])
def test_a_document_that_validation_holds_twice_fails(audit, tmp_path, model, marked):
    val = np.array(encode(model, [*VAL, VAL[2]]))
    folder = write_shards(tmp_path / "twice", val=val if marked else val[val != 1], train=encode(model, TRAIN))
    [repeat] = audit(folder, "--tokenizer", model, failing=["repeats"])["repeats"]["repeats"]
    assert repeat["end"] - repeat["start"] == pytest.approx(len(encode(model, [VAL[2]])), abs=2 * BLOCK)


def test_a_footer_that_validation_documents_share_is_no_repeat(audit, tmp_path, model):
    [footer] = prose(1, seed=9, words=60)
    val = encode(model, [f"{text} {footer}" for text in VAL])
    folder = write_shards(tmp_path / "footers", val=val, train=encode(model, TRAIN))
    assert audit(folder, "--tokenizer", model)["repeats"]["repeats"] == []
