"""Train a SentencePiece model with the challenge's ids and options."""

import heapq
import io
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from sentencepiece import SentencePieceTrainer

from golf.data.filters import fingerprint
from golf.data.tokenizers import caseops
from golf.data.tokenizers.decode import SPACE
from golf.errors import UserError

SENTENCE_CHARACTERS = 1000  # The trainer silently skips a sentence of more than 4,192 bytes.
_WITH_SPACE = "a a"  # Older trainers abort the process if a required character never occurs.
_CHALLENGE = {
    "model_type": "bpe",
    "character_coverage": 0.999,
    "byte_fallback": True,
    "split_digits": True,
    "add_dummy_prefix": False,
    "hard_vocab_limit": False,
    "pad_id": 0,
    "bos_id": 1,
    "eos_id": 2,
    "unk_id": 3,
}
_NORMALIZING = {"normalization_rule_name": "nmt_nfkc"}
_LOSSLESS = {
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}


def sample(documents: Iterable[bytes], max_bytes: int) -> list[bytes]:
    """Chosen by hash: from all over the input, and the same on every run."""
    kept: list[tuple[bytes, bytes]] = []
    size = 0
    for document in documents:
        heapq.heappush(kept, (fingerprint(document), document))
        size += len(document)
        while size - len(kept[0][1]) >= max_bytes:
            size -= len(heapq.heappop(kept)[1])
    return [document for _, document in sorted(kept)]


def _sentences(text: str) -> Iterator[str]:
    """Cut before a space where there is one, so that words stay whole."""
    start = 0
    while start < len(text):
        end = start + SENTENCE_CHARACTERS
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield text[start:end]
        start = end


def train_model(documents: Iterable[bytes], vocab_size: int, case_ops: bool, normalize: bool) -> bytes:
    texts = (caseops.encode(document.decode()) if case_ops else document.decode() for document in documents)
    options: dict[str, Any] = _CHALLENGE | (_NORMALIZING if normalize else _LOSSLESS)
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=(sentence for text in chain(texts, [_WITH_SPACE]) for sentence in _sentences(text)),
            model_writer=model,
            vocab_size=vocab_size,
            user_defined_symbols=list(caseops.MARKERS) if case_ops else [],
            required_chars=SPACE,  # Without this piece a space would be spelt, and counted, as three bytes.
            minloglevel=2,
            **options,
        )
    except (RuntimeError, ValueError) as error:
        cause = str(error).rpartition("] ")[2].partition(". Increase")[0] or error
        raise UserError(f"cannot train a tokenizer ({cause}). Raise --vocab-size or give more text.") from None
    return model.getvalue()
