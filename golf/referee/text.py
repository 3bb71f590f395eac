"""The validation text, found, read and counted with none of the run's code."""

import hashlib
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
from sentencepiece import SentencePieceProcessor

from golf.data.audit.bytecount import spelt_bytes
from golf.data.layout import DATASET_FORMAT, HEADER_BYTES, MANIFEST, find_shards, read_state
from golf.data.tokenizers.decode import SPACE, CaseOpsDecoder, decoder_for
from golf.referee.case import CannotJudge, Case
from golf.runs.diff.inputs import recorded_places, tokenizer_copy

CASE_MARKERS = (4, 5, 6)  # After a space, each joins it in the token whose id is FUSED_OFFSET higher.
FUSED_OFFSET = 4


def _shard_length(path: Path) -> int:
    return (path.stat().st_size - HEADER_BYTES) // 2


def _read_shard(path: Path, most: int = -1) -> np.ndarray:
    header = np.fromfile(path, "<i4", 3)
    if len(header) < 3 or header[2] != _shard_length(path):
        raise CannotJudge(f"{path} is cut or damaged. Get the data again, or name a good copy with --data.")
    return np.fromfile(path, "<u2", most, offset=HEADER_BYTES)


def _read_split(folder: Path, kind: str) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.uint16), *map(_read_shard, find_shards(folder, kind))])


def _digest(value: object) -> str:
    """As a run makes its data's fingerprint."""
    if isinstance(value, list | tuple):
        value = [_digest(item) for item in value]
    return hashlib.sha256(repr(value).encode()).hexdigest()


class Text:
    """Target i is tokens[i + 1]."""

    def __init__(self, case: Case, folder: Path, tokenizer_path: Path) -> None:
        self.case = case
        self.folder = folder
        self.tokenizer_path = tokenizer_path
        self.decode = decoder_for(tokenizer_path)
        self.space_id = -1  # Only where it fuses with a case marker.
        if isinstance(self.decode, CaseOpsDecoder) and case.settings.fuse_case_tokens:
            self.space_id = SentencePieceProcessor(model_file=str(tokenizer_path)).piece_to_id(SPACE)
        self.cut = case.claims.val_max_tokens
        self.stored = _read_split(folder, "val")
        scored = slice(self.cut + 1 if self.cut else None)
        self.unfused = self.stored[scored]
        self.sidecar = _read_split(folder, "val_bytes")[scored]
        self.tokens = self._fused(self.unfused)
        self.targets = len(self.tokens) - 1

    def _fusing_markers(self, tokens: np.ndarray) -> np.ndarray:
        after_space = np.flatnonzero(tokens[:-1] == self.space_id) + 1
        return after_space[np.isin(tokens[after_space], CASE_MARKERS)]

    def unfusable(self, tokens: np.ndarray) -> np.ndarray:
        """With each marker that follows a space respelt, so that a script which reads it keeps every token."""
        respelt = tokens.copy()
        respelt[self._fusing_markers(tokens)] += FUSED_OFFSET
        return respelt

    def _fused(self, tokens: np.ndarray) -> np.ndarray:
        return np.delete(self.unfusable(tokens), self._fusing_markers(tokens) - 1)

    def training_text(self, count: int) -> np.ndarray:
        """More real text, for a validation set that is too short. Empty if no training shard is here."""
        shards = [_read_shard(path, count) for path in find_shards(self.folder, "train")[:8]]
        return self._fused(np.concatenate([np.zeros(0, np.uint16), *shards])[:count])

    @cached_property
    def decoded_bytes(self) -> int:
        return spelt_bytes(self.decode, self.unfused)

    @property
    def source_bytes(self) -> int:
        """Before the tokenizer normalised them, if a manifest says. It tells only of the whole text."""
        if self.cut:
            return 0
        manifest = read_state(self.folder / MANIFEST, DATASET_FORMAT)
        return manifest.get("splits", {}).get("val", {}).get("source_bytes") or 0

    def is_surely_the_runs(self) -> bool:
        """By the run's fingerprint, of the whole text or of as much as it scored. It covers every shard's size."""
        data = self.case.result.data
        paths = [path for kind in ("train", "val", "val_bytes") for path in find_shards(self.folder, kind)]
        shards = [(path.name, _shard_length(path)) for path in paths]
        texts = self._fused(self.stored), self.tokens[: data.val_tokens + 1]
        digests = (_digest([data.tokenizer_sha256, shards, zlib.crc32(text.data)]) for text in texts)
        return any(digest.startswith(data.fingerprint) for digest in digests)


def _find_tokenizer(case: Case, folder: Path, given: Sequence[Path]) -> Path:
    if path := tokenizer_copy(case.folder, case.result, folder, given):
        return path
    raise CannotJudge(f"found no copy of the run's tokenizer, {case.result.data.tokenizer}. Name one with --tokenizer.")


def find_text(case: Case, given: Sequence[Path], tokenizers: Sequence[Path]) -> Text:
    """In a folder that the user named, in the run's own, or in its like under data/. One of the right length wins."""
    recorded = recorded_places(case.folder, case.result, "data_path")
    places = [*given, *recorded, Path("data/datasets", case.result.data.name)]
    folders = dict.fromkeys(place.resolve() for place in places if find_shards(place, "val"))
    if not folders:
        raise CannotJudge(f"the validation data is no longer at {case.settings.data_path}. Name it with --data.")
    others = []
    for folder in folders:
        text = Text(case, folder, _find_tokenizer(case, folder, tokenizers))
        if text.targets == case.result.data.val_tokens:
            return text
        others.append(text)
    return others[0]
