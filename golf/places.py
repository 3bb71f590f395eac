"""Where run.sh keeps things, and commands that work from where the user stands. It imports no library."""

import os
import shlex
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from golf.errors import UserError

ROOT = Path(__file__).resolve().parent.parent


def writable(folder: Path) -> bool:
    """Whether files can go into this folder, which need not exist yet. Asking writes nothing."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    return os.access(nearest, os.W_OK | os.X_OK)


def spare_folder(env: Mapping[str, str]) -> Path:
    """For data and logs whose usual place is read-only. It is the same on every run, so that they are found again."""
    shared = env.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    lasting = Path(shared, "golf-trainer")
    if lasting.is_absolute() and writable(lasting):
        return lasting
    temporary = Path(tempfile.gettempdir(), f"golf-trainer-{os.getuid()}")
    temporary.mkdir(mode=0o700, exist_ok=True)
    if temporary.lstat().st_uid != os.getuid():  # Its owner could swap the packed script that is run from it.
        raise UserError(f"{temporary} belongs to another user. Set XDG_DATA_HOME to a folder that you can write to.")
    return temporary


def data_folder(env: Mapping[str, str]) -> Path:
    """Where new data goes: the checkout, or else the current folder, or else the spare one."""
    usual = (ROOT / "data", Path.cwd() / "data")
    return next(filter(writable, usual), None) or spare_folder(env) / "data"


def golf_command(*words: object) -> str:
    """A `golf` command line that works whether or not anything was installed."""
    prefix = "" if Path.cwd() == ROOT else f"PYTHONPATH={shlex.quote(str(ROOT))} "
    return prefix + shlex.join([sys.executable, "-m", "golf", *map(str, words)])


def pip_command(*words: str, python: str | Path = sys.executable) -> str:
    return shlex.join([str(python), "-m", "pip", "install", *words])
