"""A log as lines of figures. Every script words its lines differently, so a figure is a number and the words before it.

`Validation tokens: 50,000,000` and `val_loader:shards tokens=50000000` are then the same thing to ask for.
"""

import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

NUMBER = r"[-+]?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf)"
FIGURE = re.compile(
    rf"(?<![\w.+/-])(\d{{1,3}}(?:[,_]\d{{3}})+(?![\d.])|{NUMBER})(?: ?/ ?(\d[\d,]*\.?\d*))?"
    r"(?: ?(ms|s|secs?|seconds|m|mins?|minutes|h|hours|bytes|b|[km]i?b|%))?(?!\w|\.\d)",
    re.IGNORECASE,
)
SECONDS_PER = {"ms": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
BYTES_PER = {"": 1, "b": 1, "bytes": 1, "kb": 10**3, "kib": 2**10, "mb": 10**6, "mib": 2**20}

COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
CLOCK = r"(?:\d{4}[-/]\d\d[-/]\d\d[ T_])?\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[-+]\d\d:?\d\d)?|\d{10}\.\d+"
# What `ts`, the logging module, torchrun and Slurm put before each line.
BRACKETED = rf"\[(?:{CLOCK}| *\d+\.\d+s?|(?:rank|default) ?\d+|INFO)\]"
PREFIX = re.compile(rf"^(?:(?:{CLOCK}|{BRACKETED}|INFO(?::\w+:)?|\d+:(?= ))(?::| [-|])? ?)+", re.MULTILINE)
RULE = re.compile(r"^={100}$", re.MULTILINE)
STATEMENT = re.compile(r"^(?:import \w|from [\w.]+ import |def \w+\(|class \w+[(:]|if __name__).*", re.MULTILINE)
SOURCE_STARTS = re.compile(rf"^(?:\"\"\"|'''|{STATEMENT.pattern})", re.MULTILINE)
STEP = re.compile(r" *(?:(?:step|iter|iteration)[:= ] *\[?(\d{1,12})\b|\[?(\d{1,12})/\d+\]? ).*loss", re.IGNORECASE)


@lru_cache
def words_of(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z][a-z0-9]*", text.lower()))


@lru_cache  # Step lines repeat a few leads many thousand times.
def _last_word(text: str) -> str:
    return ["", *re.findall(r"\w+", text.lower())][-1]


class Figure(NamedTuple):
    lead: str  # The text since the figure before it.
    written: str
    out_of: str  # The 900 of 800/900.
    unit: str

    @property
    def value(self) -> float:
        return float(self.written.replace(",", ""))

    @property
    def decimals(self) -> int:
        return len(self.written.partition(".")[2])

    @property
    def words(self) -> frozenset[str]:
        return words_of(self.lead)

    @property
    def name(self) -> str:
        """The word just before it."""
        return _last_word(self.lead)

    @property
    def whole(self) -> int | None:
        digits = re.sub("[,_]", "", self.written)
        return int(digits) if digits.isdecimal() and len(digits) < 19 else None

    @property
    def seconds(self) -> float | None:
        """The unit follows the number or ends its name, as in `eval_time_ms:90`."""
        unit = self.unit or (self.name.rpartition("_")[2] if "_" in self.name else "")
        scale = SECONDS_PER.get(unit) or SECONDS_PER.get(unit.removesuffix("s"))
        return round(self.value * scale, 6) if scale and 0 <= self.value < 1e15 else None

    @property
    def bytes(self) -> int | None:
        scale = BYTES_PER.get(self.unit or ("mb" if "mb" in self.words else ""))
        if scale == 1:
            return self.whole
        return round(self.value * scale) if scale and 0 < self.value < 1e9 else None


@dataclass(frozen=True)
class Line:
    text: str

    @cached_property
    def figures(self) -> list[Figure]:
        found: list[Figure] = []
        end = 0
        for match in FIGURE.finditer(self.text):
            lead = self.text[end : match.start()]
            unit = "million" if match[3] == "M" else (match[3] or "").lower()
            if found and unit == "bytes" and not words_of(lead):  # Said again, as in `size: 15.9 MB (15900000 bytes)`.
                lead = found[-1].lead
            found.append(Figure(lead, match[1], match[2] or "", unit))
            end = match.end()
        return found

    @cached_property
    def step(self) -> int | None:
        """Of a line that reports a training step, or a validation between steps."""
        match = STEP.match(self.text)
        return int(match[1] or match[2]) if match else None

    def named(self, *names: str) -> Figure | None:
        return next((figure for name in names for figure in self.figures if figure.name == name), None)


def _tidied(text: str) -> str:
    """Undoes what terminals, editors and pasting do."""
    text = COLOUR.sub("", text).replace("\xa0", " ").replace("\t", " ")
    return "\n".join(line.rstrip() for line in PREFIX.sub("", text).split("\n"))


def _without_source(part: str, closed: bool) -> str:
    """Scripts log their own source, mostly closed by a rule. Its comments and strings can look like results."""
    statements = list(STATEMENT.finditer(part))
    start = SOURCE_STARTS.search(part)
    if not (statements and start):
        return part
    before = part[: start.start()].split("\n")
    while before and before[-1][:1] in ("", "#"):
        before.pop()
    return "\n".join([*before, "" if closed else part[statements[-1].end() :]])


def read_lines(text: str) -> list[Line]:
    *closed, last = RULE.split(_tidied(text))
    parts = [*(_without_source(part, closed=True) for part in closed), _without_source(last, closed=False)]
    return [Line(line) for part in parts for line in part.split("\n") if line]
