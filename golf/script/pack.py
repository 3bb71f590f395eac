"""Minify and compress the script into one ASCII file that unpacks itself in memory, in a few seconds.

The challenge counts the script's bytes, so what is saved here goes to the model. Run the packed file itself:
it is the one that the log counts and that the record ships.
"""

import argparse
import ast
import inspect
import re
from pathlib import Path

import python_minifier

from golf.console import add_json_flag, print_json
from golf.errors import UserError
from golf.files import read_text, write_whole
from golf.script import coder
from golf.script.minify import minify

FORMAT_VERSION = 1
HEADER = re.compile(r"# Packed by `golf pack`, format (\d+)\.")
PAYLOAD = re.compile(r'decode\(r"([^"]*)",(\d+)\)')
# The source runs in the stub's own globals, so `__file__` and `__name__` stay the stub's. Triton reads a kernel's
# source through linecache, which never looks for the file of an entry that has no modification time.
# A raw string cannot end in a backslash, hence the spare digit.
STUB = """\
# Packed by `golf pack`, format {version}. To read the source, print _s.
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


def pack(source: str, name: Path) -> str:
    """The same source always gives the same text, and a packed one is returned as it is."""
    if HEADER.match(source):
        return source
    try:
        ast.parse(source)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{name} is not valid Python: {error}") from None
    small = (minify(source) + "\n").encode()
    return STUB.format(version=FORMAT_VERSION, decoder=_decoder(), payload=coder.encode(small), size=len(small))


def unpack(packed: str, name: Path) -> str:
    """The minified source, read without running anything."""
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
    parser.add_argument("script", nargs="?", type=Path, default=Path("train_gpt.py"), help="default: train_gpt.py")
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: build/packed/ or build/unpacked/SCRIPT")
    parser.add_argument("--unpack", action="store_true", help="write the minified source of a packed script")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    out = args.out or Path("build", "unpacked" if args.unpack else "packed", args.script.name)
    text = (unpack if args.unpack else pack)(read_text(args.script), args.script)
    if out.exists() and out.samefile(args.script):
        raise UserError(f"--out {out} would overwrite the script itself. Name another file.")
    write_whole(out, text.encode())
    before, after = args.script.stat().st_size, out.stat().st_size
    if args.json:
        print_json({"out": str(out), "bytes_in": before, "bytes_out": after})
    else:
        print(f"{out}: {after:,} bytes, from {before:,}")
    return 0
