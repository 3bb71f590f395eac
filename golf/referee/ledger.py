"""The checks that need no model: the run's files, its count of targets and bytes, and its sum."""

import math

import numpy as np

from golf.console import FAULT, OK, Finding
from golf.data.layout import TOLERANCE
from golf.data.tokenizers.decode import SentencePieceDecoder
from golf.referee.case import CannotJudge, Case
from golf.referee.text import Text
from golf.runs.diff.losses import SCORE_TOLERANCE, scoring_command

EDGE_BYTES = 1  # A text may start or end between a marker and the space that it removes.
EXACT_SHARE = 1e-5  # SentencePiece's pieces spell their own bytes, so nearly nothing is left in doubt.
NORMALISED_SHARE = 0.005  # Of the bytes, which a sidecar may count though the tokenizer dropped them.
LEAST_LOSS = -1e-3  # Rounding can take a sure target's loss just under zero.


def _same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=SCORE_TOLERANCE)


def _file_fault(case: Case) -> str:
    claims = case.claims
    data = case.result.data
    size = case.model_path.stat().st_size
    if claims.overlaps:
        return f"the run found its validation text where it must not be: {' '.join(claims.overlaps).rstrip('.')}"
    if size != claims.bytes_model:
        return f"model.bin has {size:,} bytes, but the one that was scored had {claims.bytes_model:,}"
    if (claims.val_tokens, claims.val_bytes) != (data.val_tokens, data.val_bytes):
        return "result.json gives two different counts of the targets or of their bytes"
    bpb = claims.val_loss * claims.val_tokens / math.log(2) / claims.val_bytes
    if not _same(bpb, claims.val_bpb):
        return f"result.json claims {claims.val_bpb:.8f} bits per byte, but its own loss and counts give {bpb:.8f}"
    return ""


def check_files(case: Case) -> Finding:
    if fault := _file_fault(case):
        return Finding("files", FAULT, fault)
    return Finding("files", OK, "the script is the one that ran, and result.json agrees with itself")


def check_sum(case: Case) -> Finding:
    nats = case.losses
    claims = case.claims
    if nats is None:
        command = scoring_command(case.folder.resolve(), case.result)
        state = "damaged" if case.losses_path.exists() else "missing"
        raise CannotJudge(f"{case.losses_path} is {state}. Score the model again, and referee that run: {command}")
    if len(nats) != claims.val_tokens:
        return Finding("sum", FAULT, f"losses.npy holds {len(nats):,} losses for {claims.val_tokens:,} targets")
    if nats.min() < LEAST_LOSS:
        return Finding("sum", FAULT, f"target {nats.argmin():,} has the loss {nats.min():.3g}, a probability above 1")
    bpb = float(nats.sum(dtype=np.float64)) / math.log(2) / claims.val_bytes
    if not _same(bpb, claims.val_bpb):
        message = f"the stored losses give {bpb:.8f} bits per byte, but the run claims {claims.val_bpb:.8f}"
        return Finding("sum", FAULT, message, {"val_bpb": bpb})
    return Finding("sum", OK, f"the stored losses give {bpb:.8f} bits per byte", {"val_bpb": bpb})


def _byte_fault(claimed: int, text: Text, bos_id: int) -> str:
    true = text.decoded_bytes
    if len(text.sidecar):
        listed = int(text.sidecar[1:].sum(dtype=np.int64))
        if claimed != listed:
            return f"the run divides by {claimed:,} bytes, but the data's sidecar lists {listed:,}"
        low = 0.0
        high = max(true, text.source_bytes) * (1 + NORMALISED_SHARE)
    else:
        # The challenge's rule gives nothing for a space that opens a document.
        low = true * (1 - TOLERANCE) - np.count_nonzero(text.tokens == bos_id)
        high = true * (1 + (EXACT_SHARE if isinstance(text.decode, SentencePieceDecoder) else TOLERANCE))
    if low - EDGE_BYTES <= claimed <= high + EDGE_BYTES:
        return ""
    return f"the run divides by {claimed:,} bytes, but the targets decode to {true:,}"


def check_counts(case: Case, text: Text, bos_id: int) -> Finding:
    claims = case.claims
    figures = {"val_tokens": text.targets, "decoded_bytes": text.decoded_bytes}
    if text.targets != claims.val_tokens:
        message = f"the run scored {claims.val_tokens:,} targets, but the text has {text.targets:,}"
        return Finding("counts", FAULT, message, figures)
    if fault := _byte_fault(claims.val_bytes, text, bos_id):
        return Finding("counts", FAULT, fault, figures)
    message = (
        f"{text.targets:,} targets, which decode to {text.decoded_bytes:,} bytes; the run has {claims.val_bytes:,}"
    )
    message += f". VAL_MAX_TOKENS cut the text, of {len(text.stored) - 1:,} stored targets" if text.cut else ""
    return Finding("counts", OK, message, figures)
