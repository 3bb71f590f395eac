"""A build's output folder. Work goes on in a hidden folder inside it and is moved into place only when whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from golf.data import layout
from golf.data.layout import DATASET_FORMAT, INCOMPLETE, MANIFEST, Json, read_json, read_state, write_json
from golf.data.progress import note
from golf.errors import UserError

PROGRESS_FORMAT = "golf-build-progress"
WORK_FOLDER = ".build"


class Staging:
    def __init__(self, out: Path, recipe: Json) -> None:
        self.out, self.recipe = out, recipe
        self.folder = out / WORK_FOLDER
        self.progress_file = self.folder / "progress.json"
        self.progress = read_state(self.progress_file, PROGRESS_FORMAT)

    def open(self) -> None:
        if self.progress and (self.progress.get("recipe") != self.recipe or not self._intact()):
            note("The unfinished build here had other inputs or options, or is damaged. Starting again.")
            self.progress = {}
        if not self.progress:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(exist_ok=True)
        if not layout.find_shards(self.out):  # A data set that is being replaced stays usable until the end.
            self._mark_incomplete()

    def _intact(self) -> bool:
        """Whether every token that the progress file counts is still on disk."""
        held = sum(path.stat().st_size - layout.HEADER_BYTES for path in layout.find_shards(self.folder, "train")) // 2
        return self.is_whole() or held >= self.progress.get("train", {}).get("tokens", 0)

    def _mark_incomplete(self) -> None:
        (self.out / INCOMPLETE).write_text("`golf data build` has not finished here. Run it again to go on.\n")

    def save(self, **progress: Json) -> None:
        self.progress = {"recipe": self.recipe, **progress}
        write_json(self.progress_file, PROGRESS_FORMAT, self.progress)

    def is_whole(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def commit(self) -> None:
        """Safe to repeat after a crash at any point, since the manifest moves last."""
        manifest = read_json(self.folder / MANIFEST, DATASET_FORMAT)
        self._mark_incomplete()
        for path in layout.find_shards(self.out):
            if path.name not in manifest["shards"]:
                path.unlink()
        for name in (*manifest["shards"], manifest["tokenizer"]["file"], MANIFEST):
            with suppress(FileNotFoundError):
                (self.folder / name).replace(self.out / name)
        self.clear()

    def clear(self) -> None:
        (self.out / INCOMPLETE).unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. --out names a folder.")
    out.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(out / ".lock", timeout=0):
            yield
    except Timeout:
        raise UserError(f"another golf command is writing to {out}. Wait for it, or choose another --out.") from None
