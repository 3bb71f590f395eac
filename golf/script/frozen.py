"""The training script as `golf sweep` and `golf slurm` see it: where it is, which settings it takes, a frozen copy."""

import difflib
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from types import ModuleType
from typing import Any

from golf.errors import UserError
from golf.files import write_whole
from golf.script.pack import pack
from golf.text import read_text

# Libraries read these. Any other name that the script does not know is a slip, and would silently do nothing.
LIBRARY_VARIABLES = re.compile(r"(CUDA|CUBLAS|NCCL|GLOO|OMP|MKL|NUMBA|TRITON|TORCH[A-Z]*|PYTORCH|FI|UCX)_\w+|PYTHON\w+")


def _default_path() -> Path:
    """The one being worked on, if there is one here; otherwise the installed one."""
    installed = importlib.util.find_spec("train_gpt")
    if Path("train_gpt.py").is_file() or not installed or not installed.origin:
        return Path("train_gpt.py")
    return Path(installed.origin)


def _import(path: Path) -> ModuleType:
    loaded = sys.modules.get("train_gpt")
    if loaded and loaded.__file__ and path.samefile(loaded.__file__):
        return loaded
    module = sys.modules["golf_script"] = ModuleType("golf_script")  # Dataclasses look their module up.
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise UserError(f"{path} does not import: {type(error).__name__}: {error}") from None
    if not all(hasattr(module, name) for name in ("Config", "UserError")):
        raise UserError(f"{path} has no Config and UserError. Name this project's train_gpt.py, or an edited copy.")
    return module


class Script:
    def __init__(self, path: Path | None, packed: bool) -> None:
        self.path = path or _default_path()
        self.code = pack(read_text(self.path), self.path).encode() if packed else self.path.read_bytes()
        self.sha256 = hashlib.sha256(self.code).hexdigest()
        self.module = _import(self.path)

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
        try:
            return self.module.Config.from_env({**os.environ, **settings})
        except self.module.UserError as error:
            raise UserError(str(error)) from None

    def frozen_path(self, out_dir: Path) -> Path:
        return out_dir.resolve() / ".scripts" / self.sha256[:12] / "train_gpt.py"

    def freeze(self, out_dir: Path) -> None:
        """Runs start, and start again, hours later. Edits made meanwhile must not reach them."""
        write_whole(self.frozen_path(out_dir), self.code)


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
