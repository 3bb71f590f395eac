"""Paths as users type them."""

import os
from pathlib import Path


def user_path(text: str | Path) -> Path:
    """The shell leaves `~` alone in quotes and in `--out=~/x`."""
    return Path(os.path.expanduser(text))
