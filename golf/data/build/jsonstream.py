"""The records of a JSON Lines file or of a JSON array, read a block at a time."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

BLOCK_CHARACTERS = 1 << 20
_BLANK = re.compile("[ \t\n\ufeff]*")  # Joining files with `cat` leaves byte-order marks between records.


class BadInput(Exception):
    """A fault in an input file. The caller adds the file and the place."""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        names = [name for name, _ in pairs]
        raise BadInput(f'the field "{max(names, key=names.count)}" appears twice. Keep one.')
    return record


class JsonRecords:
    """Iterate for the records; `line` is where the latest one, or the fault, lies."""

    def __init__(self, stream: TextIO, max_characters: int) -> None:
        self.stream, self.max_characters = stream, max_characters
        self.decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
        self.buffer = ""
        self.position = self.start = self.lines_dropped = 0

    @property
    def line(self) -> int:
        return self.lines_dropped + self.buffer.count("\n", 0, self.start) + 1

    def __iter__(self) -> Iterator[Any]:
        while character := self._peek():
            if character == "[":
                yield from self._array()
            else:
                yield self._value()

    def _refill(self) -> bool:
        block = self.stream.read(max(BLOCK_CHARACTERS, len(self.buffer) - self.position))
        if block:
            self.lines_dropped += self.buffer.count("\n", 0, self.position)
            self.buffer = self.buffer[self.position :] + block
            self.position = self.start = 0
        return bool(block)

    def _peek(self) -> str:
        """Move to the next character that is not blank, and return it. Empty at the end of the file."""
        while True:
            blank = _BLANK.match(self.buffer, self.position)
            self.position = self.start = blank.end() if blank else self.position
            if self.position < len(self.buffer) or not self._refill():
                return self.buffer[self.position : self.position + 1]

    def _array(self) -> Iterator[Any]:
        self.position += 1
        while self._peek() != "]":
            yield self._value()
            if (character := self._peek()) not in (",", "]"):
                found = f"found {character!r}" if character else "the file ends"
                raise BadInput(f"not valid JSON (an array needs , or ] here, but {found}). Mend the file.")
            self.position += character == ","
        self.position += 1

    def _value(self) -> Any:
        while True:
            try:
                value, self.position = self.decoder.raw_decode(self.buffer, self.position)
                return value
            except json.JSONDecodeError as error:
                self._read_on(error)
            except (RecursionError, ValueError):
                raise BadInput("this record nests too deeply or holds an enormous number. Remove it.") from None

    def _read_on(self, error: json.JSONDecodeError) -> None:
        """Read more if the record may only be cut by the end of the block; otherwise report it."""
        cut = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
        if cut and len(self.buffer) - self.position > self.max_characters:
            raise BadInput(f"this record is longer than {self.max_characters:,} characters. Split it.")
        if not (cut and self._refill()):
            line = self.lines_dropped + error.lineno
            where = f"column {error.colno}" if line == self.line else f"line {line}"
            raise BadInput(f"not valid JSON ({error.msg.removesuffix(' at')} at {where}). Mend or remove this record.")
