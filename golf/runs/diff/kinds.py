"""What kind of text each target is, told from its spelling and from the token before it.

A marker stands for a capital or a deleted space, and a part of a character is one byte of a character that has no
token. The token that opens a document counts as the end of the one before.
"""

import enum

import numpy as np

from golf.data.tokenizers import caseops
from golf.data.tokenizers.decode import TokenMonsterDecoder
from golf.runs.diff.text import Text


class Kind(enum.IntEnum):
    START_OF_A_WORD = 0
    REST_OF_A_WORD = 1
    NUMBER = 2
    PUNCTUATION = 3
    WHITE_SPACE = 4
    PART_OF_A_CHARACTER = 5
    MARKER = 6
    END_OF_A_DOCUMENT = 7


NAMES = [kind.name.lower().replace("_", " ") for kind in Kind]


def _spelling(text: Text, token: int) -> str:
    """SentencePiece's decoders would drop a leading space and the case markers, which both tell the kind."""
    decode = text.decoder if isinstance(text.decoder, TokenMonsterDecoder) else text.decoder.join
    return decode([token]).decode(errors="replace")


def _kind(spelling: str) -> Kind:
    """By the first character that is not white space, with no regard to what came before."""
    first = spelling.lstrip()[:1]
    if not spelling or first in caseops.MARKERS:
        return Kind.MARKER
    if not first:
        return Kind.WHITE_SPACE
    if first == "\ufffd":
        return Kind.PART_OF_A_CHARACTER
    if first.isalpha():
        return Kind.START_OF_A_WORD
    return Kind.NUMBER if first.isnumeric() else Kind.PUNCTUATION


class TokenKinds:
    def __init__(self, text: Text) -> None:
        spellings = [_spelling(text, token) for token in range(text.tokenizer.vocab_size)]
        self.by_id = np.array([_kind(spelling) for spelling in spellings], np.uint8)
        if text.tokenizer.bos_id >= 0:
            self.by_id[text.tokenizer.bos_id] = Kind.END_OF_A_DOCUMENT
        self.opens_with_space = np.array([spelling[:1].isspace() for spelling in spellings])
        self.ends_in_letter = np.array([spelling[-1:].isalpha() for spelling in spellings])
        self.is_silent = np.array([spelling in ("", *caseops.MARKERS) for spelling in spellings])
        self.is_silent &= self.by_id == Kind.MARKER
        self.deletes_space = text.tokenizer.is_boundary
        self.tokens = text.tokens

    def __call__(self, first: int, end: int) -> np.ndarray:
        """The kinds of these targets."""
        before, targets = self.tokens[first:end], self.tokens[first + 1 : end + 1]
        spelt_before = (np.arange(first, end) - self.is_silent[before]).clip(min=0)  # A marker can lie inside a word.
        after_letter = self.ends_in_letter[self.tokens[spelt_before]]
        spaced = self.opens_with_space[targets] & ~self.deletes_space[before]
        kinds = self.by_id[targets]
        kinds[(kinds == Kind.START_OF_A_WORD) & after_letter & ~spaced] = Kind.REST_OF_A_WORD
        return kinds
