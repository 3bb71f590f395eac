"""The validation text that a run was scored on: finding it again, and cutting it into documents."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from golf import inside as gpt
from golf.data.layout import find_shards
from golf.data.tokenizers.decode import Decoder, decoder_for
from golf.errors import UserError, user_errors
from golf.runs import rules
from golf.runs.diff.inputs import recorded_places, tokenizer_copy
from golf.runs.diff.losses import ScoredRun

SPAN_TARGETS = 2048  # Stands in for a document where the data marks none.
OPENING_TOKENS, OPENING_CHARACTERS = 128, 60
# Of all bytes. Tokenizers normalise a few characters differently; other documents differ by most of their length.
LENGTH_TOLERANCE = 0.01


@dataclass(frozen=True)
class Text:
    """Target i is tokens[i + 1]. A document's last target is the marker that opens the next."""

    tokens: np.ndarray
    edges: np.ndarray  # The first target of each document, then the number of targets.
    document_bytes: np.ndarray
    has_documents: bool  # If not, the documents are spans of SPAN_TARGETS.
    tokenizer: gpt.Tokenizer
    decoder: Decoder

    def opening(self, document: int) -> str:
        """Its first words, on one line and safe for a terminal."""
        first, end = self.edges[document : document + 2]
        ids = self.tokens[first : min(end, first + OPENING_TOKENS) + 1]
        words = " ".join(self.decoder(ids).decode(errors="replace").split())
        return "".join(letter if letter.isprintable() else "\ufffd" for letter in words[:OPENING_CHARACTERS])


def _find_tokenizer(run: ScoredRun, folder: Path, given: Sequence[Path]) -> Path:
    if path := tokenizer_copy(run.folder, run.result, folder, given):
        return path
    name = run.result.data.tokenizer
    raise UserError(f"found no copy of its tokenizer, {name}, for {folder}. Name one with --tokenizer.")


def _target_bytes(data: gpt.Dataset, unfused: np.ndarray) -> np.ndarray:
    """As the score counts them, by token; the first token is no target."""
    if sidecars := find_shards(data.folder, "val_bytes"):
        return np.concatenate([gpt.read_shard(path) for path in sidecars])[: len(unfused)]
    return np.pad(data.tokenizer.target_bytes(unfused), (1, 0))


def _open_data(run: ScoredRun, folder: Path, tokenizer: Path) -> tuple[gpt.Dataset, np.ndarray]:
    """The data as the run read it, and each token's bytes. Those are counted before fusing, and then fused too."""
    cfg = gpt.Config(
        data_path=str(folder),
        tokenizer_path=str(tokenizer),
        trust_tokenizer=True,  # It is the one that the run was scored with, rightly or not.
        fuse_case_tokens=bool(run.result.config.get("fuse_case_tokens")),
        val_max_tokens=run.result.config.get("val_max_tokens", 0),
    )
    data = gpt.Dataset(cfg, gpt.Log(silent=True))
    unfused = data.stored_validation()[: cfg.val_max_tokens + 1 if data.is_cut else None]
    sizes = _target_bytes(data, unfused)
    if data.fuses:
        _, sizes = gpt.fuse_case_tokens(unfused, data.tokenizer.space_id, sizes)
    return data, sizes


def _check_data(run: ScoredRun, data: gpt.Dataset) -> None:
    wanted, found = run.result.data, data.describe()
    if (found["val_tokens"], found["val_bytes"]) != (wanted.val_tokens, wanted.val_bytes):
        raise UserError(
            f"{data.folder} has {found['val_tokens']:,} targets in {found['val_bytes']:,} bytes, where the run had "
            f"{wanted.val_tokens:,} in {wanted.val_bytes:,}. Name its own data with --data."
        )
    if found["fingerprint"] != wanted.fingerprint:  # That covers the training shards too, so it proves no mistake.
        print(
            f"warning: {data.folder} holds other shards than {run.folder} had. Its validation text has the same "
            "tokenizer and size, and is taken to be the same.",
            file=sys.stderr,
        )


def _document_edges(tokens: np.ndarray, bos_id: int) -> tuple[np.ndarray, bool]:
    targets = len(tokens) - 1
    edges = np.unique(np.r_[0, np.flatnonzero(tokens == bos_id), targets])
    if len(edges) > 2:
        return edges, True
    return np.r_[np.arange(0, targets, SPAN_TARGETS), targets], False


def _read_text(run: ScoredRun, folder: Path, tokenizers: Sequence[Path]) -> Text:
    data, sizes = _open_data(run, folder, _find_tokenizer(run, folder, tokenizers))
    _check_data(run, data)
    edges, has_documents = _document_edges(data.val, data.tokenizer.bos_id)
    document_bytes = np.array([part.sum(dtype=np.int64) for part in np.split(sizes[1:], edges[1:-1])])
    return Text(data.val, edges, document_bytes, has_documents, data.tokenizer, decoder_for(data.tokenizer_path))


def find_text(run: ScoredRun, given: Sequence[Path], tokenizers: Sequence[Path]) -> Text:
    """From the first folder that holds it: one that the user named, the run's own, or its like under data/."""
    usual = Path("data/datasets", run.result.data.name)
    recorded = recorded_places(run.folder, run.result, "data_path")
    folders = [folder for folder in [*given, *recorded, usual] if find_shards(folder, "val")]
    faults = []
    for folder in dict.fromkeys(folders):
        try:
            return _read_text(run, folder, tokenizers)
        except user_errors() as error:
            faults.append(str(error))
    missing = f"it is no longer at {run.result.config.get('data_path')}. Name its folder with --data."
    raise UserError(f"cannot read the validation data of {run.folder}: {faults[0] if faults else missing}")


def same_targets(first: Text, second: Text) -> bool:
    return first.tokenizer.sha256 == second.tokenizer.sha256 and np.array_equal(first.tokens, second.tokens)


def document_mismatch(first: Text, second: Text) -> str:
    """Why the documents of two texts in different tokens cannot be paired; "" if they can."""
    ours, theirs = first.document_bytes, second.document_bytes
    if not rules.same_text(ours.sum(), theirs.sum()):
        return f"they were scored on different texts, of {ours.sum():,} and {theirs.sum():,} bytes"
    if not (first.has_documents and second.has_documents):
        return "their tokens differ, and data without document markers offers no other place to line them up"
    if len(ours) != len(theirs):
        return f"their validation texts have {len(ours):,} and {len(theirs):,} documents"
    if np.abs(ours - theirs).sum() > LENGTH_TOLERANCE * ours.sum():
        return "their validation documents differ, or are in another order"
    return ""
