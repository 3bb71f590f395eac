"""Whether a readable source is the program inside a packed file. Neither is run."""

import ast
import functools
from pathlib import Path

from golf.errors import UserError
from golf.files import read_text
from golf.script.minify import minify
from golf.script.pack import packer_stamp, unpack


@functools.lru_cache(maxsize=1)  # `golf record` asks, and then verifies its draft.
def _packs_to(source: str, packed: str, name: str) -> bool | None:
    inside = unpack(packed, Path(name))
    try:
        small = minify(source)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"this Python cannot read the source: {error}") from None
    # As trees, since other versions of Python and of the minifier may quote and space the same program differently.
    if ast.dump(ast.parse(small)) == ast.dump(ast.parse(inside)):
        return True
    return False if packer_stamp() in packed.partition("\n")[0] else None


def packs_to(source: Path, packed: Path) -> bool | None:
    """None if they differ but another packer wrote the file, since the difference may then be the packer's."""
    return _packs_to(read_text(source), read_text(packed), packed.name)
