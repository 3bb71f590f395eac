"""Anyone's data set as the audit reads it: which files are sound, and their tokens a piece at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from golf import inside as gpt
from golf.data.layout import DATASET_FORMAT, MANIFEST, Json, find_shards, read_json
from golf.data.tokenizers.decode import TokenMonsterDecoder, decoder_for
from golf.errors import UserError, user_errors


def _is_range(value: Any) -> bool:
    return value is None or (len(value) == 2 and all(isinstance(end, int) for end in value))


def _read_manifest(path: Path) -> Json:
    """The manifest, if there is one of ours, with every key that the audit relies on."""
    manifest = read_json(path, DATASET_FORMAT)
    try:
        if manifest:
            splits = [manifest["splits"][name] for name in ("val", "train")]
            hashes = [entry["sha256"] for entry in (manifest["tokenizer"], *manifest["shards"].values())]
            counts = [entry["tokens"] for entry in manifest["shards"].values()]
            if not (
                all(isinstance(text, str) for text in (manifest["tokenizer"]["file"], *hashes))
                and all(isinstance(n, int) for n in (*counts, *(split.get("source_bytes") or 0 for split in splits)))
                and all(_is_range(split.get("documents")) for split in splits)
            ):
                raise TypeError("a value of the wrong type")
    except (LookupError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is malformed ({error!r}). Restore it, or delete it to audit the shards.") from None
    return manifest


def _find_tokenizer(folder: Path, manifest: Json) -> Path:
    """The one that the trainer would use."""
    try:
        return gpt.find_tokenizer(gpt.Config(), folder, manifest)
    except user_errors():
        raise UserError(f"found no tokenizer for {folder}. Pass --tokenizer FILE.") from None


class Dataset:
    def __init__(self, folder: Path, tokenizer_path: Path | None) -> None:
        if not find_shards(folder) and not (folder / ".lock").exists():
            raise UserError(f"{folder} holds no fineweb_*.bin shards. Name the folder that you use as DATA_PATH.")
        self.folder = folder
        self.manifest = _read_manifest(folder / MANIFEST)
        self.lengths: dict[Path, int] = {}  # Of the shards whose header and size agree.
        self.damage: list[str] = []
        for path in find_shards(folder):
            try:
                self.lengths[path] = gpt.shard_length(path)
            except user_errors(OSError) as error:
                self.damage.append(str(error))
        self.val = self.read("val")
        self._load_tokenizer(tokenizer_path or _find_tokenizer(folder, self.manifest))

    def _load_tokenizer(self, path: Path) -> None:
        self.tokenizer_path, self.tokenizer, self.decode = path, gpt.load_tokenizer(path), decoder_for(path)
        if isinstance(self.decode, TokenMonsterDecoder) and self.val[:1].tolist() == [self.tokenizer.vocab_size]:
            self.tokenizer = self.tokenizer.with_marker()

    def sound(self, kind: str) -> list[Path]:
        return [path for path in find_shards(self.folder, kind) if path in self.lengths]

    def read(self, kind: str) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint16), *(gpt.read_shard(path) for path in self.sound(kind))])

    def fused(self, tokens: np.ndarray) -> np.ndarray:
        """CaseOps in one spelling, since the two splits may have been stored differently."""
        return gpt.fuse_case_tokens(tokens, self.tokenizer.space_id)[0] if self.tokenizer.caseops else tokens

    def train_pieces(self, size: int, overlap: int) -> Iterator[tuple[int, int, np.ndarray]]:
        """(shard, offset, tokens). Each piece opens with the end of the one before, across shards too."""
        tail = np.zeros(0, np.uint16)
        for shard, path in enumerate(self.sound("train")):
            tokens = gpt.read_shard(path)
            for start in range(0, len(tokens), size):
                piece = np.concatenate([tail, tokens[start : start + size]])
                yield shard, start - len(tail), piece
                tail = piece[-overlap:]
            del tokens  # Or two shards would be in memory while the next one loads.
