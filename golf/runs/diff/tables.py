"""The figures of `golf diff`, as text."""

from collections.abc import Iterator
from typing import Any

from golf.console import format_table

Json = dict[str, Any]
LETTERS = "AB"
HEADINGS = {"position": "position in the {unit}", "length": "tokens in the {unit}", "kind": "kind of token"}


def _interval(bounds: list[float] | None) -> str | None:
    return f"{bounds[0]:+.5f} to {bounds[1]:+.5f}" if bounds else None


def _verdict(report: Json, unit: str) -> str:
    if not report["interval"]:
        return f"One {unit} is too few for an interval."
    low, high = report["interval"]
    winner = (
        "B is better on this text" if high < 0 else "A is better on this text" if low > 0 else "no clear difference"
    )
    return (
        f"The {report['confidence']:.0%} interval over {report['documents']:,} {unit}s is "
        f"{_interval(report['interval'])}: {winner}.\n"
        "It leaves out the noise between seeds, which `golf compare` tests."
    )


def _summary(report: Json, unit: str) -> Iterator[str]:
    for letter, run in zip(LETTERS, report["runs"]):
        yield f"{letter}      {run['val_bpb']: .5f}  {run['run']}"
    yield f"B - A  {report['difference_bpb']:+.5f}  bits per byte\n"
    yield _verdict(report, unit)
    if report["span_targets"]:
        yield f"The data marks no documents, so spans of {report['span_targets']:,} targets stand in for them."
    if not report["same_targets"]:
        yield "The runs read different tokens, so only whole documents are compared, and lengths are in A's tokens."


def _parts_table(heading: str, parts: list[Json], report: Json) -> str:
    total = sum(part["targets"][0] for part in parts)
    columns = {heading: [part["name"] for part in parts]}
    columns["targets"] = [f"{part['targets'][0] / total:6.1%}" for part in parts]
    if report["same_targets"]:  # Nats a token under two tokenizers cannot be subtracted.
        means = [part["nats_per_target"] for part in parts]
        columns["A, nats"] = [f"{first:7.4f}" for first, _ in means]
        columns["B - A, nats"] = [f"{second - first:+.4f}" for first, second in means]
    columns["B - A, of the score"] = [f"{part['difference_bpb']:+.5f}" for part in parts]
    columns[f"{report['confidence']:.0%} interval"] = [_interval(part["interval"]) for part in parts]
    return format_table(list(columns), zip(*columns.values()))


def _wins_table(letter: str, wins: Json, total: int, unit: str) -> str:
    count = f"{letter} wins {wins['count']:,} of {total:,} {unit}s"
    if not wins["most"]:
        return f"{count}."
    rows = [
        [
            document["document"],
            f"{document['bytes']:,}",
            *(None if bpb is None else f"{bpb:.4f}" for bpb in document["bpb"]),
            f"{document['difference_bpb']:+.2e}",
            document["text"],
        ]
        for document in wins["most"]
    ]
    table = format_table([unit, "bytes", "A, bpb", "B, bpb", "B - A, of the score", "begins"], rows)
    return f"{count}, and gains most on these:\n{table}"


def format_report(report: Json) -> str:
    unit = "span" if report["span_targets"] else "document"
    sections = ["\n".join(_summary(report, unit))]
    for name, parts in report["parts"].items():
        if parts:
            sections.append(_parts_table(HEADINGS[name].format(unit=unit), parts, report))
    sections += [_wins_table(letter, wins, report["documents"], unit) for letter, wins in zip(LETTERS, report["wins"])]
    return "\n\n".join(sections)
