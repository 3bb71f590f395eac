"""Documents to token ids, each checked by decoding it again. This is the work that runs on every core."""

import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sentencepiece import SentencePieceProcessor

from golf.data.filters import fingerprint, is_repetitive
from golf.data.tokenizers import caseops
from golf.data.tokenizers.decode import SPACE, CaseOpsDecoder, Decoder, TokenMonsterDecoder, piece_bytes
from golf.data.tokenizers.wordcache import WordCache, words_are_independent
from golf.errors import UserError


class Encoded(NamedTuple):
    """One document. Arrays travel as the bytes of little-endian uint16, which pickle many times faster."""

    tokens: bytes
    sizes: bytes  # Source bytes per token; only CaseOps validation has them.
    source_bytes: int
    decoded_bytes: int
    altered: bool  # The tokens do not give the text back.
    repetitive: bool
    fingerprint: bytes  # Of the decoded text: documents that the tokenizer cannot tell apart are repeats.


class SentencePieceEncoder:
    def __init__(self, path: Path) -> None:
        self.model = SentencePieceProcessor(model_proto=path.read_bytes())
        self._encode = WordCache(self.model).encode if words_are_independent(self.model) else self.model.encode

    def encode(self, documents: list[bytes]) -> list[np.ndarray]:
        return [np.asarray(self._encode(document), np.uint16) for document in documents]


class CaseOpsEncoder(SentencePieceEncoder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.shadowed = [character for character in caseops.SHADOWED if self.model.encode(character)]
        self.piece_sizes = np.array([len(piece_bytes(self.model, index, SPACE)) for index in range(len(self.model))])

    def encode(self, documents: list[bytes]) -> list[np.ndarray]:
        return super().encode([caseops.encode(document.decode(), self.shadowed).encode() for document in documents])

    def sizes(self, document: bytes, ids: np.ndarray) -> np.ndarray:
        """The source bytes that each token covers. What normalising removed goes to a neighbour."""
        text = caseops.encode(document.decode(), self.shadowed)
        normalized, offsets = self.model.normalize(text, with_offsets=True)
        starts = np.flatnonzero(np.frombuffer(normalized.encode(), np.uint8) & 0xC0 != 0x80)
        characters_done = np.searchsorted(starts, np.cumsum(self.piece_sizes[ids[:-1]]), side="right") - 1
        ends = caseops.source_offsets(text)[np.asarray(offsets)[characters_done]]
        sizes = np.diff(ends, prepend=0, append=len(document))
        if sizes.max() > 0xFFFF:
            raise UserError(
                f"the validation document that starts {document[:40]!r} has {sizes.max():,} bytes of white space "
                "or control characters in a row, more than a sidecar can record. Remove them."
            )
        return sizes


class TokenMonsterEncoder:
    """The package talks to a helper program, which it downloads on first use."""

    def __init__(self, path: Path) -> None:
        import tokenmonster  # Other builds do without it.

        try:
            self.vocab = tokenmonster.load(str(path.resolve()))
        except (OSError, RuntimeError, struct.error) as error:  # struct.error: the helper ended without a word.
            raise UserError(
                f"tokenmonster could not start ({str(error).strip()}). It needs its helper program: "
                "let it reach huggingface.co once, or copy ~/_tokenmonster/tokenmonsterserver from another machine."
            ) from None

    def encode(self, documents: list[bytes]) -> list[np.ndarray]:
        # The helper reads one byte past each text. An empty text after each keeps the ids independent of batching.
        padded = [text for document in documents for text in (document, b"")]
        try:
            return self.vocab.tokenize(padded)[::2]
        except (OSError, RuntimeError, TypeError) as error:  # TypeError: the helper died and the reply is None.
            raise UserError(f"tokenmonster's helper failed ({error}). Run the same command to go on.") from None


@dataclass
class Job:
    """What a worker needs. The encoder is opened in the worker, since TokenMonster's pipe cannot be shared."""

    tokenizer: Path
    decoder: Decoder
    bos_id: int
    find_repetitive: bool

    @cached_property
    def encoder(self) -> SentencePieceEncoder | TokenMonsterEncoder:
        if isinstance(self.decoder, TokenMonsterDecoder):
            return TokenMonsterEncoder(self.tokenizer)
        return (CaseOpsEncoder if isinstance(self.decoder, CaseOpsDecoder) else SentencePieceEncoder)(self.tokenizer)

    def __call__(self, documents: list[bytes], split: str) -> list[Encoded]:
        return [self._describe(*pair, split) for pair in zip(documents, self.encoder.encode(documents))]

    def _describe(self, document: bytes, ids: np.ndarray, split: str) -> Encoded:
        decoded = self.decoder(ids)
        tokens = sizes = b""
        if len(ids):
            marker = self.bos_id.to_bytes(2, "little") if self.bos_id >= 0 else b""
            tokens = marker + ids.astype("<u2").tobytes()
            if split == "val" and isinstance(self.encoder, CaseOpsEncoder):
                sizes = bytes(len(marker)) + self.encoder.sizes(document, ids).astype("<u2").tobytes()
        repetitive = self.find_repetitive and split == "train" and is_repetitive(document)
        altered = decoded != document
        return Encoded(tokens, sizes, len(document), len(decoded), altered, repetitive, fingerprint(decoded))
