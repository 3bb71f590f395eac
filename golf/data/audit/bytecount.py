"""The bytes that each source claims for the validation targets, beside the bytes that they really decode to."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from golf import inside as gpt
from golf.data.audit.dataset import Dataset
from golf.data.layout import TOLERANCE
from golf.data.tokenizers.decode import Decoder, SentencePieceDecoder
from golf.data.tokenizers.encode import SentencePieceEncoder

PIECE_TOKENS = 1 << 20
SAMPLE_WINDOWS, WINDOW_TOKENS = 64, 512


class Claim(NamedTuple):
    source: str
    claimed: int
    true: int
    ok: bool

    @property
    def factor(self) -> float:
        """A score that divides by the claimed bytes must be multiplied by this."""
        return self.claimed / max(self.true, 1)


def _over_targets(count: Callable[[np.ndarray], int], tokens: np.ndarray) -> int:
    """Sum a count of tokens[1:] in pieces, each led by the token before its first target."""
    return sum(int(count(tokens[at : at + PIECE_TOKENS + 1])) for at in range(0, len(tokens) - 1, PIECE_TOKENS))


def spelt_bytes(decode: Decoder, tokens: np.ndarray) -> int:
    """Those that tokens[1:] decode to."""
    return _over_targets(lambda piece: len(decode(piece)) - len(decode(piece[:1])), tokens)


def decoded_bytes(data: Dataset) -> int:
    return spelt_bytes(data.decode, data.val)


def meta_bytes(path: Path, tokens: np.ndarray) -> int:
    """The bytes that a .meta.npz table claims for these targets."""
    with gpt.reading(path, "a .meta.npz byte table"), np.load(path) as meta:
        tables = [meta[key] for key in ("base_bytes", "has_leading_space", "is_boundary_token")]
        base, space, boundary = (np.pad(table, (0, 2**16 - len(table))) for table in tables)
        return int(gpt.Tokenizer("", "", base, space > 0, boundary > 0).target_bytes(tokens).sum())


def claims(data: Dataset, decoded: int, meta: Path | None) -> list[Claim]:
    # The challenge's rule gives nothing for a space that opens a document, and a cut can fall inside a marker.
    slack_below = 1 + int(np.count_nonzero(data.val == data.tokenizer.bos_id))

    def claim(source: str, claimed: int, true: int = decoded) -> Claim:
        return Claim(
            source, claimed, true, true * (1 - TOLERANCE) - slack_below <= claimed <= true * (1 + TOLERANCE) + 1
        )

    found = []
    if data.sound("val_bytes"):
        # A sidecar counts the text as it was before normalising, which only a manifest can vouch for.
        recorded = data.manifest.get("splits", {}).get("val", {}).get("source_bytes")
        found.append(claim("the sidecar", int(data.read("val_bytes")[1:].sum(dtype=np.int64)), recorded or decoded))
    else:
        counted = _over_targets(lambda piece: data.tokenizer.target_bytes(piece).sum(), data.val)
        found.append(claim(data.tokenizer_path.name, counted))
    if meta:
        found.append(claim(meta.name, _over_targets(lambda piece: meta_bytes(meta, piece), data.val)))
    return found


def _samples(data: Dataset) -> Iterator[np.ndarray]:
    """Stretches from all over the validation set, each inside one document."""
    for at in range(0, len(data.val), max(WINDOW_TOKENS, len(data.val) // SAMPLE_WINDOWS)):
        window = data.val[at : at + WINDOW_TOKENS]
        for part in np.split(window, np.flatnonzero(window == data.tokenizer.bos_id)):
            yield data.fused(part[data.decode.pieces[part].astype(bool)])


def share_encoded_alike(data: Dataset) -> float | None:
    """How many sampled tokens come back when their text is encoded again: fewer, if another tokenizer wrote them."""
    if not isinstance(data.decode, SentencePieceDecoder):
        return None
    encoder = SentencePieceEncoder(data.tokenizer_path)
    same = total = 0
    for ids in _samples(data):
        text = data.decode.join(ids).removeprefix(b" " * data.decode.adds_space).decode(errors="ignore")
        again = data.fused(encoder.encode([text.encode()])[0])
        same += (Counter(ids.tolist()) & Counter(again.tolist())).total()
        total += max(len(ids), len(again))
    return same / max(total, 1)
