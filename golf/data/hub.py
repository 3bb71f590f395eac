"""Files of a Hugging Face data set, with the retries and the hash check that the library leaves out."""

import errno
import re
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub
from huggingface_hub.errors import OfflineModeIsEnabled

from golf.data.console import note
from golf.data.manifest import hash_file
from golf.errors import UserError

WAITS = (1, 2, 4, 8, 15, 30)  # Seconds before each new try.
T = TypeVar("T")


class Remote(NamedTuple):
    repo: str
    path: str
    commit: str
    size: int
    etag: str

    def matches(self, file: Path, sha256: str) -> bool:
        """The hub tags a large file with its SHA-256, and a small one with its git hash."""
        if file.stat().st_size != self.size:
            return False
        if self.etag == sha256 or not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", self.etag):
            return True
        return self.etag == hash_file(file, "sha1" if len(self.etag) == 40 else "sha256", b"blob %d\0" % self.size)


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


def _retry(what: str, action: Callable[[], T]) -> T:
    for wait in (*WAITS, None):
        try:
            return action()
        except Exception as error:  # Network faults share no base class across the library's versions.
            if advice := next(filter(None, map(_final_advice, _causes(error))), None):
                raise UserError(f"cannot fetch {what}: {advice}.") from None
            cause = (str(error.__cause__ or error).strip() or repr(error)).splitlines()[0]
        if wait is not None:
            note(f"{what}: {cause}; trying again in {wait} s")
            time.sleep(wait)
    raise UserError(f"cannot fetch {what}: {cause}. Check the network and run again; finished files are kept.")


def look_up(repo: str, path: str, revision: str = "main") -> Remote:
    url = huggingface_hub.hf_hub_url(repo, path, repo_type="dataset", revision=revision)
    found = _retry(f"{repo}/{path}", lambda: huggingface_hub.get_hf_file_metadata(url))
    if found.commit_hash is None or found.size is None or found.etag is None:
        raise UserError(f"{url} does not answer as the hub does. Check HF_ENDPOINT and any proxy.")
    return Remote(repo, path, found.commit_hash, found.size, found.etag)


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
        if not remote.matches(file, sha256 := hash_file(file)):
            raise OSError("what arrived does not have the hub's hash")
        file.replace(destination)
        return sha256

    try:
        return _retry(destination.name, attempt)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
