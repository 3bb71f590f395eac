"""Files of a Hugging Face data set, with the retries, the resuming and the hash check that the library leaves out.

An interrupted shard starts again. The raw text goes on from where it was cut, and so comes over one connection.
"""

import errno
import hashlib
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import build_hf_headers

from golf.data.fetch.stream import stream
from golf.data.layout import hash_file
from golf.data.progress import note, progress
from golf.errors import UserError

WAITS = (1, 2, 4, 8, 15, 30)  # Seconds before each new try.
QUICK_SECONDS = 5  # The wait for an answer that a run can do without.
T = TypeVar("T")


class Remote(NamedTuple):
    repo: str
    path: str
    commit: str
    size: int
    etag: str

    @property
    def has_hash(self) -> bool:
        """The hub tags a large file with its SHA-256, and a small one with its git hash. A mirror may not."""
        return bool(re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", self.etag))

    def read(self, start: int = 0) -> Iterator[bytes]:
        return stream(_url(self.repo, self.path, self.commit), start, self.size)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _final_advice(error: BaseException) -> str | None:
    """The fix for a fault that waiting will not cure."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        return f"the hub answers {status}. Check HF_ENDPOINT and HF_TOKEN; the file may also have been withdrawn"
    if isinstance(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set. Unset it"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS):
        return f"{error.strerror}. Choose another --data-dir, or make room there"
    return None


def _retry(what: str, action: Callable[[], T], patient: bool = True) -> T:
    for wait in (*(WAITS if patient else ()), None):
        try:
            return action()
        except Exception as error:  # Network faults share no base class across the library's versions.
            if advice := next(filter(None, map(_final_advice, _causes(error))), None):
                raise UserError(f"cannot fetch {what}: {advice}.") from None
            cause = (str(error.__cause__ or error).strip() or repr(error)).splitlines()[0]
        if wait is not None:
            note(f"{what}: {cause}; trying again in {wait} s")
            time.sleep(wait)
    raise UserError(f"cannot fetch {what}: {cause}. Check the network and run again; it goes on from there.")


def _url(repo: str, path: str, revision: str = "main") -> str:
    return huggingface_hub.hf_hub_url(repo, path, repo_type="dataset", revision=revision)


def check_reachable(repo: str, path: str) -> None:
    """One short try, so that a machine with no network loses seconds at most."""

    def ask() -> None:
        # Not get_hf_file_metadata, which in some releases retries by itself for 23 seconds.
        session = huggingface_hub.get_session()
        response = session.head(_url(repo, path), headers=build_hf_headers(), timeout=QUICK_SECONDS)
        if response.status_code >= 400:
            response.raise_for_status()

    _retry(repo, ask, patient=False)


def look_up(repo: str, path: str, revision: str = "main") -> Remote:
    url = _url(repo, path, revision)
    found = _retry(f"{repo}/{path}", lambda: huggingface_hub.get_hf_file_metadata(url))
    if found.commit_hash is None or found.size is None or found.etag is None:
        raise UserError(f"{url} does not answer as the hub does. Check HF_ENDPOINT and any proxy.")
    return Remote(repo, path, found.commit_hash, found.size, found.etag)


def _hash_by_reading(remote: Remote) -> str:
    digest = hashlib.sha256()
    for chunk in remote.read():
        digest.update(chunk)
    return digest.hexdigest()


def _matches(remote: Remote, file: Path, sha256: str) -> bool:
    if file.stat().st_size != remote.size:
        return False
    if not remote.has_hash:  # Damage seldom changes a size, so only the bytes can tell.
        return sha256 == _hash_by_reading(remote)
    if remote.etag == sha256:
        return True
    algorithm = "sha1" if len(remote.etag) == 40 else "sha256"
    prefixes = (b"blob %d\0" % remote.size, b"")  # Git's, and none.
    return any(remote.etag == hash_file(file, algorithm, prefix) for prefix in prefixes)


def is_copy(remote: Remote, file: Path, sha256: str) -> bool:
    """Whether a file that was already here is the hosted one."""
    return _retry(file.name, lambda: _matches(remote, file, sha256))


def _accept(remote: Remote, file: Path, destination: Path) -> str:
    sha256 = hash_file(file)
    if not _matches(remote, file, sha256):
        file.unlink()
        raise OSError("what arrived does not have the hub's hash")
    file.replace(destination)
    return sha256


def download(remote: Remote, destination: Path) -> str:
    """Put the file in place only once it is proved whole, and return its SHA-256."""
    # Beside the destination, so that the last step is a rename and no second copy stays in the library's cache.
    scratch = destination.with_name(f".{destination.name}.download")
    file = scratch / remote.path

    def attempt() -> str:
        shutil.rmtree(scratch, ignore_errors=True)
        huggingface_hub.hf_hub_download(
            remote.repo,
            remote.path,
            repo_type="dataset",
            revision=remote.commit,
            local_dir=scratch,
            force_download=True,
        )
        return _accept(remote, file, destination)

    try:
        return _retry(destination.name, attempt)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def part_of(remote: Remote, destination: Path) -> Path:
    """Where a resumable download grows. Named by the hub's tag, so that two versions are never joined."""
    version = hashlib.sha256(remote.etag.encode()).hexdigest()[:16]
    return destination.with_name(f".{destination.name}.{version}.part")


def download_resumably(remote: Remote, destination: Path) -> str:
    """Like `download`, but what has arrived outlives the process. hf_hub_download would throw it away."""
    part = part_of(remote, destination)

    def attempt() -> str:
        with part.open("ab") as file:
            arrived = file.tell()
            if arrived:
                note(f"{destination.name}: going on after {arrived / 1e9:.2f} GB")
            with progress(destination.name, "B", remote.size, arrived) as bar:
                for chunk in remote.read(arrived):
                    bar.update(file.write(chunk))
        return _accept(remote, part, destination)

    return _retry(destination.name, attempt)
