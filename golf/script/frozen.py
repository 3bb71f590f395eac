"""A training script as golf sees it: where it is, its module, which settings it takes, and a frozen copy."""

import difflib
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from golf.errors import OTHER_SCRIPT, UserError
from golf.files import decode_text, write_whole
from golf.paths import user_path
from golf.script.source import is_packed, readable_form, source_beside

# Libraries read these. Any other name that the script does not know is a slip, and would silently do nothing.
LIBRARY_VARIABLES = re.compile(r"(CUDA|CUBLAS|NCCL|GLOO|OMP|MKL|NUMBA|TRITON|TORCH[A-Z]*|PYTORCH|FI|UCX)_\w+|PYTHON\w+")


def _default_path() -> Path:
    """The one being worked on, if there is one here; otherwise the installed one."""
    installed = importlib.util.find_spec("train_gpt")
    if Path("train_gpt.py").is_file() or not installed or not installed.origin:
        return Path("train_gpt.py")
    return Path(installed.origin)


def load_script(path: Path, names: Sequence[str]) -> ModuleType:
    """Run a script, readable or packed, as a module. `names` are the public ones that the caller goes on to use."""
    loaded = sys.modules.get("train_gpt")
    if loaded and loaded.__file__ and path.samefile(loaded.__file__):
        return loaded
    source = path.read_bytes()
    module = sys.modules[OTHER_SCRIPT] = ModuleType(OTHER_SCRIPT)  # Dataclasses look their module up.
    module.__file__ = str(path)
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UserError(f"{path} does not import: {type(error).__name__}: {error}") from None
    if not all(hasattr(module, name) for name in names):
        raise UserError(f"{path} has no {' and '.join(names)}. Name this project's train_gpt.py, or an edited copy.")
    return module


def frozen_path(source: bytes, out_dir: Path, packed: bool) -> Path:
    """Named by its source, so that an edit cannot replace a copy in use, and a packed one is found without packing."""
    name = hashlib.sha256(source).hexdigest()[:12] + "-packed" * packed
    return user_path(out_dir).resolve() / ".scripts" / name / "train_gpt.py"


class Script:
    def __init__(self, path: Path | None, packed: bool) -> None:
        self.path = user_path(path) if path else _default_path()
        self.packed = packed
        self.source = self.path.read_bytes()
        self.readable = readable_form(self.path, self.source)
        self.module = load_script(self.path, ["Config", "UserError"])

    def config(self, settings: Mapping[str, str]) -> Any:
        """The script's own reading of these settings on top of this shell's, so that a slip costs no queueing."""
        known = [field.name.upper() for field in fields(self.module.Config)]
        for name in settings:
            if name not in known and not LIBRARY_VARIABLES.fullmatch(name):
                close = difflib.get_close_matches(name.upper(), known, n=1)
                hint = (
                    f"Did you mean {close[0]}?" if close else "Export other variables in your shell: runs inherit it."
                )
                raise UserError(f"{name} is not a setting of {self.path}. {hint}")
        return self.module.Config.from_env({**os.environ, **settings})

    def frozen_path(self, out_dir: Path) -> Path:
        return frozen_path(self.source, out_dir, self.packed)

    @cached_property
    def _newly_packed(self) -> bytes:
        from golf.script.pack import pack  # It needs python-minifier, which other jobs do without.

        return pack(decode_text(self.source, self.path), self.path).encode()

    def code(self, out_dir: Path) -> bytes:
        """What runs in this folder. It is packed once, since a later minifier may give other bytes."""
        if not self.packed:
            return self.source
        stored = self.frozen_path(out_dir)
        return stored.read_bytes() if stored.exists() else self._newly_packed

    def freeze(self, out_dir: Path) -> None:
        """Runs start, and start again, hours later. Edits made meanwhile must not reach them."""
        path, code = self.frozen_path(out_dir), self.code(out_dir)
        if is_packed(code) and self.readable:
            write_whole(source_beside(path), self.readable)
        write_whole(path, code)


def as_variable(value: object) -> str:
    """A value as the script reads it from its environment."""
    if isinstance(value, list | tuple):
        return ",".join(map(as_variable, value))
    return str(int(value) if isinstance(value, bool) else value)


def parse_settings(words: list[str]) -> dict[str, str]:
    """NAME=VALUE words from the command line."""
    for word in words:
        if not re.match(r"[A-Za-z_]\w*=", word, re.ASCII):
            raise UserError(f"{word!r} is not a setting. Write NAME=VALUE, as in SEED=42.")
    return dict(word.split("=", 1) for word in words)
