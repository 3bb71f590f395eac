"""Token ids back to the exact bytes of their text, for every kind of tokenizer."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sentencepiece import SentencePieceProcessor

from golf import inside as gpt
from golf.data.tokenizers import capcode, caseops

SPACE = "\u2581"
Ids = Sequence[int] | np.ndarray


class Decoder:
    """Joins pieces. An id that has none, such as a document marker, adds nothing."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        self.pieces = np.array([*pieces, b""], dtype=object)

    def join(self, ids: Ids) -> bytes:
        return b"".join(self.pieces.take(np.asarray(ids, np.intp), mode="clip").tolist())

    def __call__(self, ids: Ids) -> bytes:
        return self.join(ids)


class TokenMonsterDecoder(Decoder):
    def __init__(self, capcode_level: int, pieces: Sequence[bytes]) -> None:
        super().__init__(pieces)
        self.capcode_level = capcode_level

    def __call__(self, ids: Ids) -> bytes:
        return capcode.decode(self.join(ids), self.capcode_level)


def piece_bytes(model: SentencePieceProcessor, index: int, space: str = " ") -> bytes:
    if model.is_control(index) or model.is_unknown(index):
        return b""
    piece = model.id_to_piece(index)
    return bytes.fromhex(piece[3:5]) if model.is_byte(index) else piece.replace(SPACE, space).encode()


class SentencePieceDecoder(Decoder):
    """The library's own decoder would not do: it turns stray bytes and unknown ids into visible characters."""

    def __init__(self, model: SentencePieceProcessor) -> None:
        super().__init__([piece_bytes(model, index) for index in range(len(model))])
        self.controls = [index for index in range(len(model)) if model.is_control(index)]
        self.adds_space = model.normalize("a").startswith(SPACE)

    def __call__(self, ids: Ids) -> bytes:
        if not self.adds_space:
            return self.join(ids)
        documents = np.split(np.asarray(ids), np.flatnonzero(np.isin(ids, self.controls)))
        return b"".join(self.join(document).removeprefix(b" ") for document in documents)


class CaseOpsDecoder(SentencePieceDecoder):
    def __init__(self, model: SentencePieceProcessor) -> None:
        super().__init__(model)
        for index, marker in caseops.FUSED_IDS.items():
            self.pieces[index] = f" {marker}".encode()

    def __call__(self, ids: Ids) -> bytes:
        return caseops.decode(super().__call__(ids).decode(errors="surrogateescape")).encode(errors="surrogateescape")


def decoder_for(tokenizer_path: str | Path) -> Decoder:
    """A function from ids to bytes, for a SentencePiece .model (CaseOps too, fused or not) or a TokenMonster .vocab."""
    path = Path(tokenizer_path)
    tokenizer = gpt.load_tokenizer(path)
    if path.suffix == ".vocab":
        return TokenMonsterDecoder(*gpt.read_tokenmonster(path))
    model = SentencePieceProcessor(model_proto=path.read_bytes())
    return CaseOpsDecoder(model) if tokenizer.caseops else SentencePieceDecoder(model)
