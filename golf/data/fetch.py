"""Download a hosted data set, check every file, and repair what is missing or damaged.

Variants: sp1024, sp4096, sp8192, caseops (shards and their tokenizer), and raw (the text, about 45 GB).
Run it again at any time: when all is there it needs no network.
"""

import argparse
import shutil
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

import huggingface_hub.utils
from filelock import FileLock, Timeout

from golf.data import hub
from golf.data.console import note, progress, whole_number
from golf.data.hosted import RAW_TEXT, Variant, find_variant, read_listing
from golf.data.manifest import DATASET_FORMAT, INCOMPLETE, MANIFEST, Json, hash_file, read_state, write_json
from golf.data.script import script
from golf.data.shards import HEADER_BYTES, find_shards, shard_name
from golf.errors import UserError

DEFAULT_TRAIN_SHARDS = 80  # 8 billion tokens, the challenge's default.
LEDGER, LEDGER_FORMAT = ".fetch.json", "golf-fetch-ledger"
T = TypeVar("T")
R = TypeVar("R")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("variant", metavar="VARIANT")
    add("--data-dir", type=Path, default=Path("data"), metavar="DIR", help="default: ./data")
    add("--train-shards", type=whole_number(0), metavar="N", help="each holds 100 million tokens; default: 80")
    add("--workers", type=whole_number(1), default=8, metavar="N", help="downloads at a time; default: 8")
    add("--rehash", action="store_true", help="also hash files that have not been touched since their last check")


def _stamp(path: Path) -> list[int]:
    """Changes whenever a file is written, replaced or copied to another machine."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _in_parallel(work: Callable[[T], R], items: Sequence[T], workers: int) -> Iterator[R]:
    # Not an executor, whose threads would make Ctrl-C wait for the downloads under way.
    with ThreadPool(workers) as pool:
        try:
            yield from pool.imap_unordered(work, items)
        except Exception:
            pool.terminate()
            pool.join()
            raise


class Fetch:
    """One variant's folder, and its ledger of the files that were checked against the hub."""

    def __init__(self, variant: Variant, args: argparse.Namespace) -> None:
        self.variant, self.args = variant, args
        self.folder = args.data_dir / "datasets" / variant.dataset if variant.dataset else args.data_dir / "raw"
        ledger = read_state(self.folder / LEDGER, LEDGER_FORMAT)
        self.listing: Json = ledger.get("listing", {})
        self.checked: Json = ledger.get("checked", {})

    def _shard_names(self) -> list[str]:
        """Those asked for and those already here, since the trainer reads every shard in the folder."""
        hosted, asked = self.listing["files_train"], self.args.train_shards
        if asked is not None and asked > hosted:
            raise UserError(f"{self.variant.dataset} has {hosted} training shards. Ask for at most that many.")
        kinds = ("val", "val_bytes") if self.variant.has_sidecar else ("val",)
        names = [shard_name(kind, index) for kind in kinds for index in range(self.listing["files_val"])]
        train = [shard_name("train", index) for index in range(hosted)]
        present = {path.name for path in find_shards(self.folder)}
        if strangers := present.difference(names, train):
            raise UserError(f"{self.folder / min(strangers)} is not part of the hosted data set. Move it away.")
        wanted = DEFAULT_TRAIN_SHARDS if asked is None else asked
        return names + [name for index, name in enumerate(train) if index < wanted or name in present]

    def files(self) -> dict[Path, str]:
        """Each local file, and its path in the repository."""
        if not self.variant.dataset:
            return {self.folder / RAW_TEXT: f"datasets/{RAW_TEXT}"}
        names = [f"datasets/{self.variant.dataset}/{name}" for name in self._shard_names()]
        return {
            self.args.data_dir / name: f"datasets/{name}"
            for name in (f"tokenizers/{self.listing['tokenizer']}", *names)
        }

    def _untouched(self, path: Path) -> bool:
        return not self.args.rehash and path.exists() and self.checked.get(path.name, {}).get("stamp") == _stamp(path)

    def is_ready(self) -> bool:
        """Writes nothing, so that a finished data set may lie on a read-only disk."""
        if (self.folder / INCOMPLETE).exists():
            return False
        if not self.variant.dataset:
            return all(map(self._untouched, self.files()))
        if not self.listing or not all(map(self._untouched, self.files())):
            return False
        return self._manifest().items() <= read_state(self.folder / MANIFEST, DATASET_FORMAT).items()

    def _record(self, path: Path, sha256: str) -> None:
        if path.suffix == ".bin":
            script().shard_length(path)
        self.checked[path.name] = {"sha256": sha256, "stamp": _stamp(path)}
        self._save()

    def _save(self) -> None:
        write_json(self.folder / LEDGER, LEDGER_FORMAT, {"listing": self.listing, "checked": self.checked})

    def _inspect(self, file: tuple[Path, str]) -> tuple[Path, str, hub.Remote | None]:
        """A file's hash if it is sound, or else where to download it."""
        path, remote_path = file
        sha256 = hash_file(path) if path.exists() else ""
        if sha256 and sha256 == self.checked.get(path.name, {}).get("sha256"):
            return path, sha256, None
        remote = hub.look_up(self.variant.repo, remote_path, self.listing.get("commit", "main"))
        return path, sha256, None if sha256 and remote.matches(path, sha256) else remote

    def _find_missing(self) -> dict[Path, hub.Remote]:
        doubtful = [file for file in self.files().items() if not self._untouched(file[0])]
        missing = {}
        with progress("checking", " files", len(doubtful)) as bar:
            for path, sha256, remote in _in_parallel(self._inspect, doubtful, self.args.workers):
                if remote is None:
                    self._record(path, sha256)
                else:
                    missing[path] = remote
                bar.update()
        return dict(sorted(missing.items()))

    def _check_space(self, missing: dict[Path, hub.Remote]) -> None:
        for scratch in self.folder.glob(".*.download"):  # Left by a fetch that was killed.
            shutil.rmtree(scratch)
        growth = sum(remote.size - (path.stat().st_size if path.exists() else 0) for path, remote in missing.items())
        # A damaged file stays until its replacement is whole.
        overlap = sum(sorted(path.stat().st_size for path in missing if path.exists())[-self.args.workers :])
        if growth + overlap > (free := shutil.disk_usage(self.folder).free):
            raise UserError(
                f"this needs {(growth + overlap) / 1e9:.2f} GB in {self.folder}, where {free / 1e9:.2f} GB are free. "
                "Make room, or choose another --data-dir or fewer --train-shards."
            )

    def _download(self, missing: dict[Path, hub.Remote]) -> None:
        def download(path: Path) -> tuple[Path, str]:
            if path.exists():
                note(f"{path} differs from the hosted file; fetching it again")
            path.parent.mkdir(exist_ok=True)
            return path, hub.download(missing[path], path)

        if self.variant.dataset:  # One bar for many files. The raw text is one file, and keeps the library's bar.
            huggingface_hub.utils.disable_progress_bars()
        total = sum(remote.size for remote in missing.values())
        note(f"Fetching {len(missing)} files, {total / 1e9:.2f} GB, from {self.variant.repo}")
        with progress("fetching", "B", total) as bar:
            for path, sha256 in _in_parallel(download, list(missing), self.args.workers):
                self._record(path, sha256)
                bar.update(missing[path].size)

    def _manifest(self) -> Json:
        held_out, tokenizer = self.listing["docs_val"], self.listing["tokenizer"]
        entries = {name: self.checked[name] for name in self._shard_names()}
        return {
            "tokenizer": {"file": tokenizer, "sha256": self.checked[tokenizer]["sha256"]},
            "splits": {
                "val": {"documents": [0, held_out], "source_bytes": None},
                "train": {"documents": [held_out, held_out + self.listing["docs_train"]], "source_bytes": None},
            },
            "shards": {
                name: {"tokens": (entry["stamp"][0] - HEADER_BYTES) // 2, "sha256": entry["sha256"]}
                for name, entry in entries.items()
            },
            "source": {"repo": self.variant.repo, "commit": self.listing["commit"]},
        }

    def complete(self) -> None:
        if "recipe" in read_state(self.folder / MANIFEST, DATASET_FORMAT):
            raise UserError(f"{self.folder} holds a data set that you built. Move it, or choose another --data-dir.")
        if self.variant.dataset and not self.listing:
            self.listing = read_listing(self.variant)
        if missing := self._find_missing():
            self._check_space(missing)
            (self.folder / INCOMPLETE).write_text("`golf data fetch` has not finished here. Run it again to go on.\n")
            self._download(missing)
        if self.variant.dataset:
            write_json(self.folder / MANIFEST, DATASET_FORMAT, self._manifest())
        (self.folder / INCOMPLETE).unlink(missing_ok=True)


def _complete_alone(variant: Variant, args: argparse.Namespace, folder: Path) -> Fetch:
    """The nodes of one job may all start the same fetch on a shared disk."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        note(f"Waiting for another golf command that is writing to {folder}")
        lock.acquire()
    try:
        fetch = Fetch(variant, args)  # Read the ledger again: the other command has added to it.
        fetch.complete()
        return fetch
    finally:
        lock.release()


def run(args: argparse.Namespace) -> int:
    variant = find_variant(args.variant)
    if not variant.dataset and args.train_shards is not None:
        raise UserError("the raw text is one file. Give --train-shards to `golf data build` instead.")
    fetch = Fetch(variant, args)
    if not fetch.is_ready():
        fetch = _complete_alone(variant, args, fetch.folder)
    if variant.dataset:
        print(f"DATA_PATH={fetch.folder} is ready, with {len(find_shards(fetch.folder, 'train'))} training shards")
    else:
        print(f"{fetch.folder / RAW_TEXT} is ready")
    return 0
