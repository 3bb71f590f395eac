"""Write the challenge's shard files, a document at a time."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from golf.data.layout import HEADER_BYTES, find_shards, shard_name

MAGIC, VERSION = 20240520, 1


class ShardWriter:
    """Appends to a series of shards. Its whole state is the number of tokens written, so it resumes from that."""

    def __init__(self, folder: Path, kind: str, shard_tokens: int, tokens: int = 0) -> None:
        self.folder, self.kind, self.shard_tokens, self.tokens = folder, kind, shard_tokens, tokens
        self.file: BinaryIO | None = None
        kept = self.lengths()
        for path in find_shards(folder, kind):
            if path.name not in kept:
                path.unlink()

    def lengths(self) -> dict[str, int]:
        starts = range(0, self.tokens, self.shard_tokens)
        return {shard_name(self.kind, i): min(self.shard_tokens, self.tokens - at) for i, at in enumerate(starts)}

    def write(self, data: bytes) -> None:
        while data:
            index, filled = divmod(self.tokens, self.shard_tokens)
            room = 2 * (self.shard_tokens - filled)
            self.file = self.file or self._open(index, filled)
            self.tokens += self.file.write(data[:room]) // 2
            data = data[room:]
            if self.tokens % self.shard_tokens == 0:
                self.close()

    def _open(self, index: int, filled: int) -> BinaryIO:
        path = self.folder / shard_name(self.kind, index)
        path.touch()
        file = path.open("r+b", buffering=1 << 20)
        file.seek(HEADER_BYTES + 2 * filled)
        return file

    def close(self) -> None:
        """Make all that was written durable. Writing may go on afterwards."""
        if self.file:
            with self.file as file:
                self.file = None
                file.flush()
                os.fsync(file.fileno())

    def finish(self) -> dict[str, int]:
        """Write the headers, without which no reader accepts the files, and return each shard's length."""
        self.close()
        for name, length in self.lengths().items():
            with (self.folder / name).open("r+b") as file:
                file.write(struct.pack("<3i", MAGIC, VERSION, length))
                file.truncate(HEADER_BYTES + 2 * length)
                os.fsync(file.fileno())
        return self.lengths()
