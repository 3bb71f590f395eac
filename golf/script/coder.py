"""A range coder that predicts each byte from those before it, and writes printable ASCII.

On the minified script it beats LZMA with base85 by an eighth, and a packed script can count on no library but
Python's own. `decode` and what it calls are copied into every packed file, so they use no import and no global.
All arithmetic is on integers: a float sum differs between versions of Python.
"""

from collections.abc import Iterator
from typing import Any

Table = dict[int, int]  # How much each byte counts after one context.
Doubt = list[int]  # One number: the count that a table sets aside for each byte it knows.
Level = tuple[Table, Doubt, int, int, int]  # Then the span it was given, the width of a count, the span it passed down.


def predict(model: dict[Any, Any], text: bytearray, span: int) -> list[Level]:
    """From the longest context to the empty one, each takes a part of the span and passes the rest down."""
    recent = bytes(text[-12:])
    shape = recent.translate(bytes(range(65)) + b"A" * 26 + bytes(range(91, 256)))  # Minified names all look alike.
    levels = []
    for rank, context in enumerate((recent[4:], shape, shape[6:], *(recent[start:] for start in range(8, 13)))):
        table, doubt = model.setdefault(context, {}), model.setdefault((rank, recent[-1]), [16000])
        aside = doubt[0] * len(table) + 1
        unit = span // (sum(table.values()) + aside)
        levels.append((table, doubt, span, unit, span := unit * aside))
    return levels


def shares(levels: list[Level]) -> Iterator[tuple[int, int]]:
    """Each byte with its width, likely ones first so that few are worked out."""
    done = set()
    for candidates in (*(level[0] for level in levels), range(256)):
        for byte in candidates:
            if byte not in done:
                done.add(byte)
                yield byte, levels[-1][4] // 256 + sum([level[3] * level[0].get(byte, 0) for level in levels])


def learn(levels: list[Level], byte: int, width: int) -> None:
    """Doubts take a gradient step. A short context counts only what the longer ones did not know."""
    rest, known = width, False
    for table, doubt, given, unit, passed in levels:
        own = unit * table.get(byte, 0)
        doubt[0] += doubt[0] * (rest - own - rest * passed // given) // width // 12 + 1  # Never reaches 0.
        rest -= own
        if not known:
            known = byte in table
            table[byte] = table.get(byte, -16000) + 20000  # A first sighting counts a fifth of a later one.


def decode(text: str, size: int) -> bytes:
    model: dict[Any, Any] = {}
    out, digits, value, span = bytearray(12), iter(text), 0, 1
    for _ in range(size):
        while span < 1 << 300:
            value, span = value * 94 + (ord(next(digits)) - 35) % 95, span * 94
        levels = predict(model, out, span)
        for byte, span in shares(levels):
            if value < span:
                out.append(byte)
                break
            value -= span
        learn(levels, out[-1], span)
    return bytes(out[12:])


def encode(content: bytes) -> str:
    """Digits of base 94: the printable characters from `#` on, then space and `!`, and so no double quote."""
    model: dict[Any, Any] = {}
    seen, digits, span = bytearray(12), [0], 1
    for wanted in content:
        while span < 1 << 300:
            digits.append(0)
            span *= 94
        levels = predict(model, seen, span)
        for byte, span in shares(levels):
            if byte == wanted:
                break
            digits[-1] += span
        learn(levels, wanted, span)
        seen.append(wanted)
    for place in range(len(digits) - 1, 0, -1):
        carry, digits[place] = divmod(digits[place], 94)
        digits[place - 1] += carry
    return "".join(chr(32 + (digit + 3) % 95) for digit in digits[1:])
