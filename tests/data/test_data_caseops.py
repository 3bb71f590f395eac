"""CaseOps gives back any text, and its sidecar accounts for every byte."""

import itertools
import string

import numpy as np
import pytest
import support
from data_support import (
    CASEOPS_MODEL,
    MARKERS,
    golf,
    manifest_of,
    prose,
    tokens_of,
    write_caseops_model,
    write_jsonl,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import train_gpt
from golf.data.tokenizers import caseops
from golf.data.tokenizers.decode import decoder_for
from golf.data.tokenizers.encode import CaseOpsEncoder

TITLE, ALLCAPS, CAPNEXT, ESCAPE = MARKERS
AWKWARD = st.sampled_from([*MARKERS, *"AbCd  \n\t\x00\x01\x02\u25810123éİß½ﬁ\u0301\xa0"])
ANY_TEXT = st.text(st.characters(codec="utf-8") | AWKWARD | AWKWARD, max_size=40)
quick = settings(max_examples=300, derandomize=True, deadline=None)


def build(folder, texts, *options):
    source = write_jsonl(folder.with_suffix(".jsonl"), texts)
    assert golf("data", "build", source, "--out", folder, "--val-docs", 5, "--workers", 1, *options) == 0
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("caseops") / "set", prose(60), "--vocab-size", 400, "--caseops")


@pytest.fixture(scope="module")
def lossless(built):
    path = built / "tokenizer.model"
    return CaseOpsEncoder(path), decoder_for(path), train_gpt.load_tokenizer(path).space_id


@pytest.fixture(scope="module", params=["made here", "the challenge's"])
def normalising(request, tmp_path_factory):
    if request.param == "made here":
        return CaseOpsEncoder(write_caseops_model(tmp_path_factory.mktemp("model") / "nfkc.model"))
    return CaseOpsEncoder(request.getfixturevalue("reference_data") / CASEOPS_MODEL)


def mark_by_the_rules(word):
    if len(word) > 1 and word.isupper():
        return ALLCAPS + word.lower()
    return "".join(((CAPNEXT if i else TITLE) if c.isupper() else "") + c.lower() for i, c in enumerate(word))


def test_worked_examples():
    assert caseops.encode("McKay, I") == f"{TITLE}mc{CAPNEXT}kay, {TITLE}i"
    assert caseops.encode("NASA éA") == f"{ALLCAPS}nasa é{TITLE}a"
    assert caseops.encode(f"iOS{TITLE}") == f"i{CAPNEXT}o{CAPNEXT}s{ESCAPE}{TITLE}"


@quick
@given(st.text("abAB é1", max_size=20))
def test_each_word_is_marked_by_the_rules(text):
    runs = [(letters, "".join(run)) for letters, run in itertools.groupby(text, string.ascii_letters.__contains__)]
    assert caseops.encode(text) == "".join(mark_by_the_rules(run) if letters else run for letters, run in runs)


@quick
@given(ANY_TEXT)
def test_the_transform_round_trips(text):
    assert caseops.decode(caseops.encode(text)) == text


@quick
@given(text=ANY_TEXT.filter(bool))
def test_tokens_round_trip_and_sizes_sum_fused_or_not(lossless, text):
    encoder, decode, space_id = lossless
    [ids] = encoder.encode([text.encode()])
    sizes = encoder.sizes(text.encode(), ids)
    fused = train_gpt.fuse_case_tokens(ids.astype(np.uint16), space_id, sizes.astype(np.uint16))
    for tokens, counts in ((ids, sizes), fused):
        assert decode(tokens) == text.encode()
        assert len(counts) == len(tokens)
        assert counts.sum() == len(text.encode())


@quick
@given(text=ANY_TEXT)
def test_sizes_sum_to_the_source_even_when_the_model_normalises(normalising, text):
    document = f"{text}x{text}".encode()
    [ids] = normalising.encode([document])
    sizes = normalising.sizes(document, ids)
    assert not np.isin(ids, [8, 9, 10]).any()
    assert sizes.min() >= 0
    assert sizes.sum() == len(document)


def test_each_token_gets_the_bytes_of_its_own_span(normalising):
    document = "Z  Q\U0001f600Z".encode()
    [ids] = normalising.encode([document])
    # Marker, z, two spaces merged into one, marker, q, four bytes credited to the last, marker, z.
    assert normalising.sizes(document, ids).tolist() == [0, 1, 2, 0, 1, 0, 0, 0, 4, 0, 1]


def test_fusing_shortens_the_shards_and_keeps_text_and_bytes(built, tmp_path):
    fused = build(tmp_path / "fused", prose(60), "--tokenizer", built / "tokenizer.model", "--fuse-case")
    decode, val = decoder_for(built / "tokenizer.model"), "".join(prose(5)).encode()
    assert len(tokens_of(fused, "train")) < len(tokens_of(built, "train"))
    for folder in (built, fused):
        assert decode(tokens_of(folder, "val")) == val
        assert decode(tokens_of(folder, "train")) == "".join(prose(60)[5:]).encode()
        assert len(tokens_of(folder, "val_bytes")) == len(tokens_of(folder, "val"))
        assert tokens_of(folder, "val_bytes")[1:].sum() == len(val)
        assert "fineweb_val_bytes_000000.bin" in manifest_of(folder)["shards"]
        assert golf("data", "audit", folder) == 0


def test_a_model_trains_and_scores_on_it_fused_or_not(built, tmp_path):
    fused = build(tmp_path / "fused", prose(60), "--tokenizer", built / "tokenizer.model", "--fuse-case")
    stored, loaded = (support.train(folder, tmp_path / f"{folder.name}-logs") for folder in (fused, built))
    assert stored["val_bytes"] == loaded["val_bytes"] == len("".join(prose(5)).encode())
    assert stored["val_tokens"] == loaded["val_tokens"] == len(tokens_of(fused, "val")) - 1
    assert max(stored["val_loss"], loaded["val_loss"]) < np.log(400) - 0.3


def test_a_span_too_long_for_the_sidecar_is_refused(tmp_path, capsys):
    source = write_jsonl(tmp_path / "in.jsonl", ["a" + " " * 70000 + "b", *prose(2)])
    options = ["--tokenizer", write_caseops_model(tmp_path / "a.model"), "--val-docs", 1, "--workers", 1]
    assert golf("data", "build", source, "--out", tmp_path / "out", *options) == 2
    assert "more than a sidecar can record" in capsys.readouterr().err
