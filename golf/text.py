"""Text files as editors and shells save them: UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""

import codecs
from pathlib import Path

from golf.errors import UserError


def sniff_encoding(head: bytes) -> str:
    """The codec for a file that starts with these bytes. It drops any byte-order mark."""
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no mark, UTF-16 shows itself by the zero half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 4 and min(even, odd) <= len(head) // 32:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def read_text(path: Path, errors: str = "strict") -> str:
    """A small file's text, with every kind of line end as a line feed."""
    raw = path.read_bytes()
    encoding = sniff_encoding(raw[:4096])
    try:
        text = raw.decode(encoding, errors)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise UserError(f"{path}, line {line}: not valid {error.encoding}. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
