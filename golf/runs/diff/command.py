"""Tell where two finished runs differ: by position in the document, by document length and by kind of token.

A difference is B's bits per byte less A's, so a negative one means that B is better. The parts in each table sum
to the difference of the two scores. Runs with different tokenizers are compared by whole documents only.

  golf diff logs/cpu/plain_seed42 logs/cpu/wide_seed42
"""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from golf import inside as gpt
from golf.console import add_json_flag, print_json, whole_number
from golf.data.layout import find_shards
from golf.errors import UserError
from golf.runs.diff import parts
from golf.runs.diff.losses import open_run
from golf.runs.diff.parts import Side, Tally
from golf.runs.diff.tables import format_report
from golf.runs.diff.text import SPAN_TARGETS, document_mismatch, find_text, same_targets

Json = dict[str, Any]


def _document(index: int, sides: Sequence[Side], nats: Sequence[np.ndarray], difference: float) -> Json:
    text = sides[0].text
    sizes = [int(side.text.document_bytes[index]) for side in sides]
    return {
        "document": index,
        "first_target": int(text.edges[index]),
        "bytes": sizes[0],
        "bpb": [gpt.bits_per_byte(float(sums[index]), size) if size else None for sums, size in zip(nats, sizes)],
        "difference_bpb": difference,
        "text": text.opening(index),
    }


def _wins(sides: Sequence[Side], nats: Sequence[np.ndarray], top: int) -> list[Json]:
    """For each run, how many documents it wins, and those that move the score most in its favour."""
    differences = sides[1].run.bpb_per_nat * nats[1] - sides[0].run.bpb_per_nat * nats[0]
    wins = []
    for gains in (differences, -differences):
        count = int((gains > 0).sum())
        best = np.argsort(-gains, kind="stable")[: min(top, count)]
        wins.append({"count": count, "most": [_document(int(i), sides, nats, float(differences[i])) for i in best]})
    return wins


def _tables(sides: Sequence[Side], documents: Sequence[Tally], by_target: bool) -> Json:
    """None for a split that these runs do not allow."""
    marked = sides[0].text.has_documents
    tables = {
        "position": parts.by_position(sides) if by_target else None,
        "length": parts.by_length(sides, documents) if marked else None,
        "kind": parts.by_kind(sides) if by_target else None,
    }
    return {name: table and [asdict(part) for part in table] for name, table in tables.items()}


def compare(sides: Sequence[Side], top: int) -> Json:
    first, second = sides
    by_target = same_targets(first.text, second.text)
    if not by_target and (mismatch := document_mismatch(first.text, second.text)):
        raise UserError(f"{first.run.folder} and {second.run.folder} cannot be compared part by part: {mismatch}.")
    documents = [parts.by_document(side) for side in sides]
    total = parts.whole(sides, documents)
    return {
        "runs": [{"run": str(side.run.folder), "val_bpb": side.run.result.val_bpb} for side in sides],
        "difference_bpb": total.difference_bpb,
        "interval": total.interval,
        "confidence": parts.CONFIDENCE,
        "same_targets": by_target,
        "documents": len(first.text.document_bytes),
        "span_targets": None if first.text.has_documents else SPAN_TARGETS,
        "parts": _tables(sides, documents, by_target),
        "wins": _wins(sides, [sums.nats[:, 0] for sums in documents], top),
    }


def _check_places(args: argparse.Namespace) -> None:
    for folder in args.data:
        if not find_shards(folder, "val"):
            raise UserError(f"--data {folder} holds no fineweb_val_*.bin. Name the folder that you use as DATA_PATH.")
    for path in args.tokenizer:
        if not path.is_file():
            raise UserError(f"--tokenizer {path} is not a file. Name a .model or a .vocab.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", type=Path, metavar="A", help="the baseline: OUT_DIR/RUN_ID, or its log")
    parser.add_argument("second", type=Path, metavar="B", help="the run to compare with it")
    moved: Json = {"type": Path, "action": "append", "default": []}
    parser.add_argument("--data", metavar="FOLDER", help="the data, if it has moved; may be repeated", **moved)
    parser.add_argument("--tokenizer", metavar="FILE", help="the same for a tokenizer kept apart from it", **moved)
    parser.add_argument(
        "--top", type=whole_number(0), default=5, metavar="N", help="documents to show for each (default: %(default)s)"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    _check_places(args)
    runs = [open_run(path) for path in (args.first, args.second)]
    report = compare([Side(run, find_text(run, args.data, args.tokenizer)) for run in runs], args.top)
    if args.json:
        print_json(report)
    else:
        print(format_report(report))
    return 0
