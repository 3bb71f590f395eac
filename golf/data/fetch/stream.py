"""A hosted file's bytes from any place on, over the hub library's own connection, with its proxies and its token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import huggingface_hub
from huggingface_hub.utils import build_hf_headers

CHUNK_BYTES = 1 << 20
SILENT_SECONDS = 30  # After which a connection is taken for dead.
PARTIAL_CONTENT = 206


@contextmanager
def _get(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """The response and its body. The session is httpx's since the library's release 1.0, and requests' before."""
    session: Any = huggingface_hub.get_session()
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=SILENT_SECONDS, follow_redirects=True) as response:
            yield response, response.iter_bytes()
    else:
        with session.get(url, headers=headers, timeout=SILENT_SECONDS, stream=True) as response:
            yield response, response.iter_content(CHUNK_BYTES)


def _one_connection(url: str, start: int) -> Iterator[bytes]:
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}  # A range must count the file's own bytes.
    if start:
        headers["Range"] = f"bytes={start}-"
    with _get(url, headers) as (response, body):
        response.raise_for_status()
        known = 0 if response.status_code == PARTIAL_CONTENT else start  # Some servers ignore ranges.
        for chunk in body:
            yield chunk[known:]
            known = max(0, known - len(chunk))


def stream(url: str, start: int, size: int) -> Iterator[bytes]:
    """A connection that is cut is opened again, for as long as each brings something new."""
    position = start
    while position < size:
        opened_at = position
        try:
            for chunk in _one_connection(url, position):
                position += len(chunk)
                yield chunk
        except Exception:  # Network faults share no base class across the library's versions.
            if position == opened_at:
                raise
        if position == opened_at:
            raise OSError(f"the server stops after {position:,} of {size:,} bytes")
