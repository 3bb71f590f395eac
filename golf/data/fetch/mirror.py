"""The local copy of a hosted data set: check it, repair it and add to it."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub.utils
from filelock import FileLock, Timeout

from golf import inside as gpt
from golf.data import layout
from golf.data.fetch import hub
from golf.data.fetch.listing import LISTING, read_listing
from golf.data.fetch.space import check_space
from golf.data.hosted import DEFAULT_TRAIN_SHARDS, RAW_TEXT, Variant
from golf.data.layout import DATASET_FORMAT, INCOMPLETE, MANIFEST, Json, hash_file, read_state, write_json
from golf.data.progress import note, progress
from golf.errors import UserError

LEDGER, LEDGER_FORMAT = ".fetch.json", "golf-fetch-ledger"
DEFAULT_WORKERS = 8
T = TypeVar("T")
R = TypeVar("R")


class Options(NamedTuple):
    data_dir: Path
    train_shards: int | None = None
    workers: int = DEFAULT_WORKERS
    rehash: bool = False


def _stamp(path: Path) -> list[int]:
    """Changes whenever a file is written, replaced or copied to another machine."""
    stat = path.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def _in_parallel(work: Callable[[T], R], items: Sequence[T], workers: int, ordered: bool = False) -> Iterator[R]:
    # Not an executor, whose threads would make Ctrl-C wait for the downloads under way.
    with ThreadPool(workers) as pool:
        try:
            yield from (pool.imap if ordered else pool.imap_unordered)(work, items)
        except Exception:
            pool.terminate()
            pool.join()
            raise


class Mirror:
    """One variant's folder, and its ledger of the files that were checked against the hub."""

    def __init__(self, variant: Variant, options: Options) -> None:
        self.variant, self.options = variant, options
        self.folder = options.data_dir / (f"datasets/{variant.dataset}" if variant.dataset else "raw")
        self._load()

    def _load(self) -> None:
        ledger = read_state(self.folder / LEDGER, LEDGER_FORMAT)
        self.listing: Json = ledger.get("listing", {})
        self.checked: Json = ledger.get("checked", {})

    @contextmanager
    def _alone(self) -> Iterator[None]:
        """The nodes of one job may all start the same fetch on a shared disk."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.folder / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            note(f"Waiting for another golf command that is writing to {self.folder}")
            lock.acquire()
        try:
            self._load()  # The other command has added to the ledger.
            yield
        finally:
            lock.release()

    def _shard_names(self) -> list[str]:
        """Those asked for and those already here, since the trainer reads every shard in the folder."""
        hosted, asked = self.listing["files_train"], self.options.train_shards
        if asked is not None and asked > hosted:
            raise UserError(f"{self.variant.dataset} has {hosted} training shards. Ask for at most that many.")
        kinds = ("val", "val_bytes") if self.variant.has_sidecar else ("val",)
        names = [layout.shard_name(kind, index) for kind in kinds for index in range(self.listing["files_val"])]
        train = [layout.shard_name("train", index) for index in range(hosted)]
        present = {path.name for path in layout.find_shards(self.folder)}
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
            self.options.data_dir / name: f"datasets/{name}"
            for name in (f"tokenizers/{self.listing['tokenizer']}", *names)
        }

    def _untouched(self, path: Path) -> bool:
        return (
            not self.options.rehash and path.exists() and self.checked.get(path.name, {}).get("stamp") == _stamp(path)
        )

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
            gpt.shard_length(path)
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
        return path, sha256, None if sha256 and hub.is_copy(remote, path, sha256) else remote

    def _find_missing(self) -> dict[Path, hub.Remote]:
        doubtful = [file for file in self.files().items() if not self._untouched(file[0])]
        missing = {}
        with progress("checking", " files", len(doubtful)) as bar:
            for path, sha256, remote in _in_parallel(self._inspect, doubtful, self.options.workers):
                if remote is None:
                    self._record(path, sha256)
                else:
                    missing[path] = remote
                bar.update()
        return dict(sorted(missing.items()))

    def _growth(self, missing: dict[Path, hub.Remote]) -> int:
        """The most disk space that downloading these files takes, beyond what is taken now."""
        parts = [hub.part_of(remote, path) for path, remote in missing.items()]
        arrived = sum(part.stat().st_size for part in parts if part.exists())
        damaged = sorted(path.stat().st_size for path in missing if path.exists())
        overlap = sum(damaged[-self.options.workers :])  # A damaged file stays until its replacement is whole.
        return sum(remote.size for remote in missing.values()) - arrived - sum(damaged) + overlap

    def _find_what_to_fetch(self) -> dict[Path, hub.Remote]:
        if "recipe" in read_state(self.folder / MANIFEST, DATASET_FORMAT):
            raise UserError(f"{self.folder} holds a data set that you built. Move it, or choose another --data-dir.")
        if self.variant.dataset and not self.listing:
            self.listing = read_listing(self.variant)
        missing = self._find_missing()
        for scratch in self.folder.glob(".*.download"):  # Left by a fetch that was killed.
            shutil.rmtree(scratch)
        useful = {hub.part_of(remote, path) for path, remote in missing.items()}
        for part in set(self.folder.glob(".*.part")) - useful:  # Of a file that the hub has since replaced.
            part.unlink()
        return missing

    def bytes_to_fetch(self) -> int:
        if self.is_ready():
            return 0
        with self._alone():
            return self._growth(self._find_what_to_fetch())

    def _download(self, missing: dict[Path, hub.Remote], ordered: bool = False) -> Iterator[tuple[Path, str]]:
        """Each file and its hash, as it arrives."""

        def download(path: Path) -> tuple[Path, str]:
            if path.exists():
                note(f"{path} differs from the hosted file; fetching it again")
            path.parent.mkdir(exist_ok=True)
            transfer = hub.download if self.variant.dataset else hub.download_resumably
            return path, transfer(missing[path], path)

        if self.variant.dataset:  # One bar for many files. The raw text is one file, with a bar of its own.
            huggingface_hub.utils.disable_progress_bars()
        total = sum(remote.size for remote in missing.values())
        note(f"Fetching {len(missing)} files, {total / 1e9:.2f} GB, from {self.variant.repo}")
        if not all(remote.has_hash for remote in missing.values()):
            note("This server gives no hashes, so each file is read twice. Damage to its own copy cannot be seen.")
        with progress("fetching", "B", total) as bar:
            for path, sha256 in _in_parallel(download, list(missing), self.options.workers, ordered):
                yield path, sha256
                bar.update(missing[path].size)

    def _manifest(self) -> Json:
        held_out, tokenizer = self.listing["docs_val"], self.listing["tokenizer"]
        entries = {name: self.checked[name] for name in self._shard_names() if (self.folder / name).exists()}
        return {
            "tokenizer": {"file": tokenizer, "sha256": self.checked[tokenizer]["sha256"]},
            "splits": {
                "val": {"documents": [0, held_out], "source_bytes": None},
                "train": {"documents": [held_out, held_out + self.listing["docs_train"]], "source_bytes": None},
            },
            "shards": {
                name: {"tokens": (entry["stamp"][0] - layout.HEADER_BYTES) // 2, "sha256": entry["sha256"]}
                for name, entry in entries.items()
            },
            "source": {"repo": self.variant.repo, "commit": self.listing["commit"]},
        }

    def _only_adds(self, missing: dict[Path, hub.Remote]) -> bool:
        """Whether the set is usable as it is, and these are further training shards."""
        if not self.variant.dataset or (self.folder / INCOMPLETE).exists():
            return False
        listed = read_state(self.folder / MANIFEST, DATASET_FORMAT).get("shards", {})
        further = {layout.shard_name("train", index) for index in range(self.listing["files_train"])} - set(listed)
        return all(path.name in further and not path.exists() for path in missing)

    def _fill(self, missing: dict[Path, hub.Remote]) -> None:
        """Until all are there, the trainer refuses the folder."""
        (self.folder / INCOMPLETE).write_text("`golf data fetch` has not finished here. Run it again to go on.\n")
        for path, sha256 in self._download(missing):
            self._record(path, sha256)

    def complete(self) -> None:
        """Fetch all that is missing or damaged. A set that was usable stays so, wherever this stops."""
        if self.is_ready():
            return
        with self._alone():
            if missing := self._find_what_to_fetch():
                check_space({self.folder: self._growth(missing)})
                fetch = self._add if self._only_adds(missing) else self._fill
                fetch(missing)
            if self.variant.dataset:
                write_json(self.folder / MANIFEST, DATASET_FORMAT, self._manifest())
            (self.folder / INCOMPLETE).unlink(missing_ok=True)

    def top_up(self, train_shards: int) -> None:
        """Add training shards to a usable set, up to this many or all. It stays usable wherever this stops."""
        if self.listing and len(layout.find_shards(self.folder, "train")) >= self.listing["files_train"]:
            return
        hub.check_reachable(self.variant.repo, LISTING)
        with self._alone():
            self.listing = self.listing or read_listing(self.variant)
            self.options = self.options._replace(train_shards=min(train_shards, self.listing["files_train"]))
            missing = self._find_what_to_fetch()
            if changed := [path for path in missing if path.exists()]:  # Nobody asked to have it replaced.
                raise UserError(f"{changed[0]} differs from the hosted file.")
            check_space({self.folder: self._growth(missing)})
            if missing:
                self._add(missing)

    def _add(self, missing: dict[Path, hub.Remote]) -> None:
        """Shards join in their order, so that an earlier run's shards are always the first ones."""
        staging = self.folder / ".more.download"
        places = {staging / path.name: path for path in self.files() if path in missing}
        try:
            for staged, sha256 in self._download({at: missing[path] for at, path in places.items()}, ordered=True):
                if staged.suffix == ".bin":
                    gpt.shard_length(staged)
                places[staged].parent.mkdir(exist_ok=True)
                shutil.move(staged, places[staged])
                self._record(places[staged], sha256)
                write_json(self.folder / MANIFEST, DATASET_FORMAT, self._manifest())
        finally:
            shutil.rmtree(staging, ignore_errors=True)
