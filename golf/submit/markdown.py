"""What users typed, put into Markdown so that it shows as they typed it."""

import re
from collections.abc import Iterable, Sequence


def text(words: object) -> str:
    """On one line, with all that could start a link, a tag, a list, a formula or an emphasis escaped."""
    escaped = re.sub(r"([\\`*_\[\]<>#|~&$])", r"\\\1", " ".join(str(words).split()))
    return re.sub(r"^(\d*)([-+=]|(?<=\d)[.)](?= |$))", r"\1\\\2", escaped)


def _ticks(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def code(words: object) -> str:
    content = " ".join(str(words).split())
    ticks, pad = _ticks(content, 1), " " * ("`" in content)
    return f"{ticks}{pad}{content}{pad}{ticks}"


def block(commands: str) -> str:
    fence = _ticks(commands, 3)
    return f"{fence}\n{commands}\n{fence}"


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
