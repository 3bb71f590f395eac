"""Encoding word by word gives exactly the ids that SentencePiece gives for the whole text."""

from unittest import mock

import pytest
import sentencepiece
from data_support import CASEOPS_MODEL, MARKERS, prose, write_model
from hypothesis import given, settings
from hypothesis import strategies as st

from golf.data.tokenizers import wordcache
from golf.data.tokenizers.encode import SentencePieceEncoder

LOSSLESS = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
# The options of each model, and whether its words may be cached.
MODELS = {
    "the challenge's options": ({}, True),
    "runs of spaces": ({**LOSSLESS, "user_defined_symbols": "▁▁▁▁,▁▁"}, True),
    "dummy prefix": ({"add_dummy_prefix": True}, True),
    "unknown pieces": ({"byte_fallback": False}, True),
    "pieces across words": ({"user_defined_symbols": "a▁b,e▁"}, False),
    "space as suffix": ({"treat_whitespace_as_suffix": True}, False),
    "unigram": ({"model_type": "unigram", "vocab_size": 330}, False),
}
PARTS = st.sampled_from([*prose(1, words=20)[0].split(), *MARKERS, *"      \n\t\x00▁\xa0\u0301¨ﬁ"]) | st.characters(
    codec="utf-8"
)
TEXTS = st.lists(st.lists(PARTS, max_size=25).map("".join), max_size=3)


@pytest.fixture(scope="module", params=[*MODELS, "tokenizers/fineweb_8192_bpe.model", CASEOPS_MODEL])
def both(request, tmp_path_factory):
    options, cached = MODELS.get(request.param, (None, True))
    if options is None:
        path = request.getfixturevalue("reference_data") / request.param
    else:
        path = write_model(tmp_path_factory.mktemp("model") / "a.model", **options)
    library = sentencepiece.SentencePieceProcessor(model_file=str(path))
    assert wordcache.words_are_independent(library) == cached
    return SentencePieceEncoder(path), library


@settings(max_examples=100, derandomize=True, deadline=None)
@given(texts=TEXTS)
def test_any_text_gets_the_librarys_ids(both, texts):
    encoder, library = both
    ours = encoder.encode([text.encode() for text in texts])
    assert [ids.tolist() for ids in ours] == [library.encode(text) for text in texts]


def test_a_full_cache_is_emptied_without_changing_the_ids(tmp_path):
    library = sentencepiece.SentencePieceProcessor(model_file=str(write_model(tmp_path / "a.model")))
    cache = wordcache.WordCache(library)
    with mock.patch.object(wordcache, "MAX_BYTES", 1000):
        for text in prose(30, words=10):
            assert cache.encode(text.encode()).tolist() == library.encode(text)
            assert len(cache.ids) < 20
