"""Write the two splits from encoded documents, and count what was kept, dropped and altered."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field

from golf.data.build.shards import ShardWriter
from golf.data.build.staging import Staging
from golf.data.layout import Json
from golf.data.progress import progress
from golf.data.tokenizers.encode import Encoded

BATCH_BYTES = 1 << 19
SAVE_SECONDS = 1.0
DROP_REASONS = ("empty", "repeats_validation", "repetitive")


def batches(documents: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch: list[bytes] = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document) + 64  # Tiny documents cost time and memory too.
        if size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@dataclass
class Tally:
    read: int = 0
    kept: int = 0
    tokens: int = 0
    source_bytes: int = 0
    decoded_bytes: int = 0
    altered: int = 0
    dropped: dict[str, int] = field(default_factory=lambda: dict.fromkeys(DROP_REASONS, 0))

    def keep(self, document: Encoded) -> None:
        self.read += 1
        self.kept += 1
        self.tokens += len(document.tokens) // 2
        self.source_bytes += document.source_bytes
        self.decoded_bytes += document.decoded_bytes
        self.altered += document.altered

    def drop(self, reason: str) -> None:
        self.read += 1
        self.dropped[reason] += 1

    def describe(self, first_document: int) -> Json:
        counts = asdict(self)
        return {"documents": [first_document, first_document + counts.pop("read")], **counts}


class Splits:
    """Validation is small and is written afresh on every start. Training goes on from the saved tally."""

    def __init__(self, staging: Staging, shard_tokens: int) -> None:
        self.staging = staging
        self.val, self.train = Tally(), Tally(**staging.progress.get("train", {}))
        self.held_out: set[bytes] = set()
        starts = {"val": 0, "val_bytes": 0, "train": self.train.tokens}
        self.writers = {kind: ShardWriter(staging.folder, kind, shard_tokens, at) for kind, at in starts.items()}

    def write_val(self, documents: Iterable[Encoded]) -> None:
        with closing(self.writers["val"]) as tokens, closing(self.writers["val_bytes"]) as sizes:
            for document in documents:
                if not document.tokens:
                    self.val.drop("empty")
                    continue
                tokens.write(document.tokens)
                sizes.write(document.sizes)
                self.val.keep(document)
                self.held_out.add(document.fingerprint)

    def write_train(self, documents: Iterable[Encoded], max_tokens: float) -> None:
        next_save = 0.0
        with closing(self.writers["train"]) as writer, progress("text", "B", initial=self.train.source_bytes) as bar:
            for document in documents:
                if reason := self._reason_to_drop(document):
                    self.train.drop(reason)
                    continue
                if writer.tokens + len(document.tokens) // 2 > max_tokens:
                    break
                writer.write(document.tokens)
                self.train.keep(document)
                bar.update(document.source_bytes)
                if time.monotonic() >= next_save:
                    writer.close()
                    self.staging.save(train=asdict(self.train))
                    next_save = time.monotonic() + SAVE_SECONDS

    def _reason_to_drop(self, document: Encoded) -> str | None:
        if not document.tokens:
            return "empty"
        if document.fingerprint in self.held_out:
            return "repeats_validation"
        return "repetitive" if document.repetitive else None

    def finish(self) -> dict[str, int]:
        return {name: length for writer in self.writers.values() for name, length in writer.finish().items()}
