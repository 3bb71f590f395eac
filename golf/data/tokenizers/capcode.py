"""Undo capcode, the markers for capitals and deleted spaces inside TokenMonster's pieces.

`C` capitalises the next character, `W` the next word, and `D` deletes the next character.
"""

import re
import unicodedata

_MARKER = re.compile("[CWD]")
# Most markers are this pair, which changes no other state: removing it in bulk spares the slow walk.
_DELETED_SPACE = re.compile("D(?<![CWD]D) ")


def _upper(character: str) -> str:
    """Unicode's one-to-one mapping, as in Go. Python's own would turn a sharp s into two letters."""
    return next((form for form in (character.upper(), character.title()) if len(form) == 1), character)


def _in_word(character: str) -> tuple[str, bool]:
    """How a character shows inside a capitalised word, and whether the word goes on."""
    category = unicodedata.category(character)
    if category in ("Ll", "Lu"):
        return _upper(character), True
    return character, character in "'\u2019" or category[0] in "NM"


def _walk(text: str, start: int, out: list[str]) -> int:
    """Decode from a marker until no marker is pending, and return the position reached."""
    drop = one = word = fresh = False
    for position in range(start, len(text)):
        character = text[position]
        if character == "D":
            drop = True
        elif character in "CW":
            one, word = character == "C", character == "W"
            fresh = fresh or word
        else:
            if drop:
                character, drop = "", False
            elif character == " ":
                word = word and fresh  # The space straight after W belongs to the word.
            elif one:
                character, one = _upper(character), False
            else:
                character, word = _in_word(character)
            out.append(character)
            fresh = False
            if not (one or word):
                return position + 1
    return len(text)


def decode(joined: bytes, level: int) -> bytes:
    """The text that these joined pieces stand for. It need not be valid UTF-8."""
    if level == 0:
        return joined
    if level == 1:
        return re.sub(b"\x7f.?", b"", joined, flags=re.DOTALL)
    text = _DELETED_SPACE.sub("", joined.decode(errors="surrogateescape"))
    out: list[str] = []
    position = 0
    while marker := _MARKER.search(text, position):
        out.append(text[position : marker.start()])
        position = _walk(text, marker.start(), out)
    return ("".join(out) + text[position:]).encode(errors="surrogateescape")
