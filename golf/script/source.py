"""A packed script, and the readable source that is kept beside it. It needs no library."""

import re
from pathlib import Path

HEADER = re.compile(r"# Packed by `golf pack`, format (\d+)\.")


def is_packed(code: bytes) -> bool:
    return bool(HEADER.match(code[:100].decode(errors="replace")))


def source_beside(script: Path) -> Path:
    """A run copies this file into its folder, and the record ships it."""
    return script.with_name(f"{script.stem}.source.py")


def readable_form(script: Path, code: bytes) -> bytes | None:
    """The script's own code, or what lies beside it if it is packed."""
    if not is_packed(code):
        return code
    return source_beside(script).read_bytes() if source_beside(script).is_file() else None
