"""Ids back to bytes: SentencePiece against its library, TokenMonster against recorded and worked examples."""

import unicodedata

import pytest
import sentencepiece
from data_support import encode, prose, read_vectors, write_model, write_vocab
from hypothesis import given, settings
from hypothesis import strategies as st

from golf.data.tokenizers import capcode
from golf.data.tokenizers.decode import decoder_for


@pytest.mark.parametrize("dummy_prefix", [False, True])
def test_sentencepiece_documents_decode_as_the_library_decodes_them(tmp_path, dummy_prefix):
    model = write_model(tmp_path / "a.model", add_dummy_prefix=dummy_prefix)
    library = sentencepiece.SentencePieceProcessor(model_file=str(model))
    texts = prose(5)
    expected = "".join(library.decode(library.encode(text)) for text in texts)
    assert decoder_for(model)(encode(model, texts).tolist()) == expected.encode()


def test_stray_bytes_stay_bytes_and_unknown_ids_add_nothing(tmp_path):
    decode = decoder_for(write_model(tmp_path / "a.model"))
    assert decode([1, 4 + 0xE4, 3, 60000]) == b"\xe4"
    assert decode([]) == b""


@pytest.mark.parametrize(("name", "count"), [("vectors.jsonl", 120), ("decode_vectors.jsonl", 100)])
def test_tokenmonster_matches_every_recorded_vector(reference_data, name, count):
    decoders = {vocab: decoder_for(reference_data / "scylla" / vocab) for vocab in ("candidate.vocab", "scylla.vocab")}
    vectors = read_vectors(reference_data, name)
    assert len(vectors) == count
    assert [decoders[row["vocab"]](row["ids"]).hex() for row in vectors] == [row["decoded_hex"] for row in vectors]


@pytest.mark.parametrize(
    ("level", "joined", "text"),
    [
        (2, "DC heD llD oC world", "Hello World"),
        (2, "DW naD sa's x", "NASA'S x"),
        (2, "DDab", "b"),
        (2, "W a1b-c", " A1B-c"),
        (2, "C ß C é", " ß  É"),
        (1, "a\x7f bC", "abC"),
        (0, "DC a", "DC a"),
    ],
)
def test_markers_act_across_token_boundaries(tmp_path, level, joined, text):
    vocab = write_vocab(tmp_path / "bytes.vocab", [bytes([byte]) for byte in range(256)], level)
    assert decoder_for(vocab)(list(joined.encode())) == text.encode()


def decode_by_the_rules(text):
    """The rules applied to every character, with none of the decoder's short cuts."""
    out, drop, one, word, fresh = "", False, False, False, False
    for character in text:
        if character == "C":
            one, word = True, False
        elif character == "W":
            word, fresh, one = True, True, False
        elif character == "D":
            drop = True
        elif drop:
            drop = fresh = False
        else:
            category = unicodedata.category(character)
            out += character.upper() if one or word else character
            if character == " ":
                word = word and fresh
            elif not one and category not in ("Ll", "Lu") and category[0] not in "NM" and character != "'":
                word = False
            one, fresh = one and character == " ", False
    return out


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*"CWD ab1'.é\u0301中\udcff", "D "]), max_size=14).map("".join))
def test_short_cuts_agree_with_the_plain_rules(text):
    expected = decode_by_the_rules(text).encode(errors="surrogateescape")
    assert capcode.decode(text.encode(errors="surrogateescape"), 2) == expected
