"""Encode with a SentencePiece BPE model, asking it only about words that it has not yet seen.

If no piece reaches from one word into the next, no merge does either, so a document's ids are exactly its words' ids
in a row. Most words repeat, and looking one up is faster than merging it.
"""

import re
from itertools import filterfalse, pairwise

import numpy as np
from sentencepiece import SentencePieceProcessor

from golf.data.tokenizers.decode import SPACE

MAX_BYTES = 1 << 25  # Of memory in each worker, roughly. A full cache is emptied.
_ENTRY_BYTES = 140  # A dictionary slot and two objects.
_SPACE = SPACE.encode()
_WORD_START = re.compile(_SPACE + b"(?<!" + 2 * _SPACE + b")")  # The first space of a run.
# Appended to a model, this protobuf overrides its normalizer_spec: no character map, no added or merged spaces.
_NO_NORMALIZING = b"\x1a\x06\x12\x00\x18\x00\x20\x00"


def words_are_independent(model: SentencePieceProcessor) -> bool:
    # Whole-number scores are BPE's ranks. Unigram sums fractions, whose rounding depends on the words before.
    return all(
        model.get_score(index).is_integer()
        and not model.is_unused(index)
        and SPACE not in model.id_to_piece(index).lstrip(SPACE)
        for index in range(len(model))
    )


class WordCache:
    def __init__(self, model: SentencePieceProcessor) -> None:
        self.model = model
        self.bare = SentencePieceProcessor(model_proto=model.serialized_model_proto() + _NO_NORMALIZING)
        pieces = [model.id_to_piece(index) for index in range(len(model))]
        self.opens_with_space = np.array([piece.startswith(SPACE) for piece in pieces])
        self.ends_with_space = np.array([piece.endswith(SPACE) for piece in pieces])
        self.ids: dict[bytes, bytes] = {}  # A word without its first space, to the uint16 ids of the word with it.
        self.size = 0

    def _merge(self, normalized: bytes) -> np.ndarray:
        return np.array(self.bare.encode(normalized), np.uint16)

    def _learn(self, words: list[bytes]) -> None:
        """One call for all the words, since a call costs more than a word."""
        text = _SPACE + _SPACE.join(words)
        ids = self._merge(text)
        starts = 1 + np.flatnonzero(self.opens_with_space[ids[1:]] & ~self.ends_with_space[ids[:-1]])
        packed, bounds = ids.tobytes(), [0, *(2 * starts).tolist(), 2 * len(ids)]
        self.ids.update(zip(words, (packed[start:end] for start, end in pairwise(bounds)), strict=True))
        self.size += len(text) + len(packed) + _ENTRY_BYTES * len(words)

    def encode(self, document: bytes) -> np.ndarray:
        normalized = self.model.normalize(document)
        # The first word has no space before it and the last may be nothing but spaces, so neither is kept.
        first, *words = _WORD_START.split(normalized) if 2 * _SPACE in normalized else normalized.split(_SPACE)
        last = _SPACE + words.pop() if words else b""
        if self.size > MAX_BYTES:
            self.ids, self.size = {}, 0
        if new := list(set(filterfalse(self.ids.__contains__, words))):
            self._learn(new)
        middle = np.frombuffer(b"".join(map(self.ids.__getitem__, words)), np.uint16)
        return np.concatenate([self._merge(first), middle, self._merge(last)])
