"""What the commands share on the terminal: checked numbers, findings, and figures as a table or as JSON."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

OK, WARNING, FAULT, UNCHECKED = "ok", "warning", "FAULT", "unchecked"


class Finding(NamedTuple):
    """One line in the report of `golf doctor`, `golf verify` or `golf data audit`."""

    check: str
    status: str
    message: str
    figures: Mapping[str, Any] = {}  # What the check measured, for --json.


def has_fault(findings: Iterable[Finding]) -> bool:
    return any(finding.status == FAULT for finding in findings)


def whole_number(low: int, high: int = sys.maxsize) -> Callable[[str], int]:
    """A parser for an option or a variable. Digits may be grouped, as in 100_000."""

    def parse(word: str) -> int:
        digits = word.replace("_", "")
        if not digits.isdecimal() or not low <= int(digits) <= high:
            limits = f"of {low} or more" if high == sys.maxsize else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{word!r} is not a whole number {limits}")
        return int(digits)

    return parse


positive = whole_number(1)


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def print_json(report: object) -> None:
    print(json.dumps(report, indent=2))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Columns two spaces apart; None shows as a dash."""
    cells = [list(header), *(["-" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)
