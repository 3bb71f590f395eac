"""Keep what the packer and the estimator gave, in the user's cache folder. Without it they only take longer."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from golf.files import write_whole

KEPT = 100  # The entries that were used last. One of train_gpt.py takes up to 150 kB.


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _read(entry: Path) -> str | None:
    """None unless it is whole: a damaged entry would become a damaged script."""
    with suppress(OSError):
        digest, _, content = entry.read_bytes().partition(b"\n")
        if digest == _digest(content):
            return content.decode()
    return None


def _write(entry: Path, text: str) -> None:
    content = text.encode()
    write_whole(entry, _digest(content) + b"\n" + content)
    newest_first = sorted(entry.parent.iterdir(), key=lambda path: -path.stat().st_mtime)
    for old in newest_first[KEPT:]:
        old.unlink()


def cached(inputs: Sequence[str], work: Callable[[], str], kind: str = "pack") -> str:
    """What `work` gives. `inputs` must hold all that decides it, the code included."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if not home.is_absolute():  # It would leave a cache wherever the user stands.
        return work()
    entry = home / "golf-trainer" / kind / _digest(ascii(inputs).encode()).decode()
    text = _read(entry)
    if text is not None:
        with suppress(OSError):
            os.utime(entry)
        return text
    text = work()
    with suppress(OSError):
        _write(entry, text)
    return text
