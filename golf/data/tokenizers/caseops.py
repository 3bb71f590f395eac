"""CaseOps: text in lower case, with markers that bring the capitals back."""

import re
from collections.abc import Sequence

import numpy as np

TITLE, ALLCAPS, CAPNEXT, ESCAPE = MARKERS = ("\ue001", "\ue002", "\ue003", "\ue004")
FUSED_IDS = {8: TITLE, 9: ALLCAPS, 10: CAPNEXT}  # A space and a marker in one token.

# Fused tokens take the ids of bytes 0 to 2, and SentencePiece reads U+2581 as a space. Where a model would let one of
# these characters through, it is written as ESCAPE and its position here.
SHADOWED = "\x00\x01\x02\u2581"

_CAPITALS = re.compile("[A-Z][A-Za-z]*")
_CAPITAL = re.compile("[A-Z]")
_MARKED = re.compile(f"{ESCAPE}(.)|{ALLCAPS}([a-z]+)|[{TITLE}{CAPNEXT}]([a-z])|[{TITLE}-{ESCAPE}]", re.DOTALL)


def _lower(match: re.Match[str]) -> str:
    """The rest of a word, from its first capital on."""
    rest, start = match[0], match.start()
    opens_word = start == 0 or not "a" <= match.string[start - 1] <= "z"
    if opens_word and len(rest) > 1 and rest.isupper():
        return ALLCAPS + rest.lower()
    tail = rest[1:] if rest[1:].islower() else _CAPITAL.sub(CAPNEXT + r"\g<0>", rest[1:])
    return (TITLE if opens_word else CAPNEXT) + (rest[0] + tail).lower()


def encode(text: str, shadowed: Sequence[str] = SHADOWED) -> str:
    for marker in reversed(MARKERS):  # ESCAPE first, or the escapes of the others would be escaped again.
        text = text.replace(marker, ESCAPE + marker)
    for character in shadowed:
        text = text.replace(character, ESCAPE + str(SHADOWED.index(character)))
    return _CAPITALS.sub(_lower, text)


def _unescape(character: str) -> str:
    return SHADOWED[int(character)] if character in "0123" else character


def _restore(match: re.Match[str]) -> str:
    escaped, word, letter = match.groups()
    return _unescape(escaped) if escaped else (word or letter or "").upper()


def decode(text: str) -> str:
    """The inverse of `encode`. A marker with nothing to act on, which a model may well sample, is dropped."""
    return _MARKED.sub(_restore, text)


def source_offsets(encoded: str) -> np.ndarray:
    """How many bytes of the original text lie before each character of `encoded`, and before its end."""
    points = np.frombuffer(encoded.encode("utf-32-le"), "<u4")
    sizes = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, side="right")
    sizes[(points >= ord(TITLE)) & (points <= ord(ESCAPE))] = 0
    for match in re.finditer(f"{ESCAPE}(.)", encoded):
        sizes[match.start(1)] = len(_unescape(match[1]).encode())
    return np.concatenate([[0], np.cumsum(sizes)])
