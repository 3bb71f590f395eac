"""Minify and compress the script into one ASCII file that unpacks itself in memory, in a few seconds.

The challenge counts the script's bytes, so what is saved here goes to the model. Run the packed file itself:
it is the one that the log counts and that the record ships. The readable source is left beside it, as
NAME.source.py, and follows it into the run's folder and the record.
"""

import argparse
import ast
import hashlib
import importlib.metadata
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path

import python_minifier

from golf.console import add_json_flag, print_json
from golf.errors import UserError
from golf.files import read_text, write_whole
from golf.paths import user_path
from golf.script import coder
from golf.script import minify as minifier
from golf.script.cache import cached
from golf.script.source import HEADER, readable_form, source_beside

FORMAT_VERSION = 1
PAYLOAD = re.compile(r'decode\(r"([^"]*)",(\d+)\)')
# The source runs in the stub's own globals, so `__file__` and `__name__` stay the stub's. Triton reads a kernel's
# source through linecache, which never looks for the file of an entry that has no modification time.
# A raw string cannot end in a backslash, hence the spare digit.
STUB = """\
# Packed by `golf pack`, format {version}. {stamp} To read the source, print _s.
{decoder}
_s=decode(r"{payload}#",{size}).decode()
import linecache
_n=__file__+".src"
linecache.cache[_n]=len(_s),None,_s.splitlines(True),_n
del decode,predict,shares,learn
exec(compile(_s,_n,"exec"))
"""


def _decoder() -> str:
    names = ["predict", "shares", "learn", "decode"]
    source = "".join(inspect.getsource(getattr(coder, name)) for name in names).replace(") ->", ", /) ->")
    return python_minifier.minify(source, remove_literal_statements=True, preserve_globals=names)


def packer_stamp() -> str:
    """Names all that decides the minified text, so that `golf verify` knows when it must get the same one."""
    packer = importlib.metadata.version("python-minifier") + inspect.getsource(minifier)
    return f"({hashlib.sha256(packer.encode()).hexdigest()[:8]})"


def _cached(step: Callable[[str, Path], str], text: str, name: Path) -> str:
    """Each step takes seconds. A change of Python, of the minifier or of our own code makes it run again."""
    packer = [sys.version, packer_stamp(), inspect.getsource(coder), inspect.getsource(sys.modules[__name__])]
    return cached([*packer, step.__name__, text], lambda: step(text, name))


def pack(source: str, name: Path) -> str:
    """The same source always gives the same text, and a packed one is returned as it is."""
    return source if HEADER.match(source) else _cached(_pack, source, name)


def unpack(packed: str, name: Path) -> str:
    """The minified source, read without running anything."""
    return _cached(_unpack, packed, name)


def _pack(source: str, name: Path) -> str:
    try:
        ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{name} is not valid Python: {error}") from None
    small = (minifier.minify(source) + "\n").encode()
    parts = {"decoder": _decoder(), "payload": coder.encode(small), "size": len(small)}
    return STUB.format(version=FORMAT_VERSION, stamp=packer_stamp(), **parts)


def _unpack(packed: str, name: Path) -> str:
    header, payload = HEADER.match(packed), PAYLOAD.search(packed)
    if not header:
        raise UserError(f"{name} was not written by `golf pack`, so there is nothing to unpack.")
    if int(header[1]) != FORMAT_VERSION:
        raise UserError(f"{name} has pack format {header[1]}. Update golf to read it.")
    try:
        if payload:
            source = coder.decode(payload[1], int(payload[2])).decode()
            ast.parse(source)
            return source
    except (StopIteration, SyntaxError, ValueError):
        pass
    raise UserError(f"{name} is damaged. Pack the readable script again.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("script", nargs="?", type=user_path, default="train_gpt.py", help="default: train_gpt.py")
    parser.add_argument("--out", type=user_path, metavar="FILE", help="default: build/packed/ or build/unpacked/SCRIPT")
    parser.add_argument("--unpack", action="store_true", help="write the minified source of a packed script")
    add_json_flag(parser)


def _keep_source(script: Path, out: Path) -> Path | None:
    """Before the packed file, so that whoever finds that one finds its source too."""
    kept, source = source_beside(out), readable_form(script, read_text(script).encode())
    if source is None:
        return None
    if not (kept.exists() and kept.samefile(script)):
        write_whole(kept, source)
    return kept


def run(args: argparse.Namespace) -> int:
    out = args.out or Path("build", "unpacked" if args.unpack else "packed", args.script.name)
    text = (unpack if args.unpack else pack)(read_text(args.script), args.script)
    if out.exists() and out.samefile(args.script):
        raise UserError(f"--out {out} would overwrite the script itself. Name another file.")
    if out.exists() and not out.is_file():
        raise UserError(f"{out} is not a plain file. Name a file to write.")
    source = None if args.unpack else _keep_source(args.script, out)
    write_whole(out, text.encode())
    before, after = args.script.stat().st_size, out.stat().st_size
    if args.json:
        print_json({"out": str(out), "bytes_in": before, "bytes_out": after, "source": source and str(source)})
    else:
        print(f"{out}: {after:,} bytes, from {before:,}" + (f"; its readable source is {source}" if source else ""))
    return 0
