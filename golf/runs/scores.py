"""The scores and sizes that one run printed after training, each under its label."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from golf.runs import rules
from golf.runs.lines import Figure, Line, words_of

BPB = re.compile(r"(?:bpb|bits.per.byte)\w*[\"'*]*(?: ?\([^)]*\))?[ :=*]*$", re.IGNORECASE)
NOT_A_SCORE = words_of("delta diff gap gain cost penalty improvement mean std target sota running progress batch chunk")
UNQUANTISED = re.compile(r"(?<![a-z])(pre|before|un|no).?(quant|export)", re.IGNORECASE)
FLOAT_MODEL = words_of("ema swa float fp32 bf16")  # Unless the label also says that it is quantised.
QUANTISED = re.compile(r"int\d|quant|roundtrip", re.IGNORECASE)
SCORED_TOKENS = re.compile(
    r"(n_|num_|total_|val_|scored_)*(tokens|targets)(_processed|_scored|_evaluated)?|token_count"
)
NOT_A_SIZE = words_of("limit cap target headroom remaining margin estimate estimated memory params val validation")
FLOAT_BYTES = 2 * rules.ARTIFACT_BYTES  # A model that takes more has probably not been exported yet.
MODEL, ARTIFACT, TOTAL, SUBMISSION = range(4)  # How sure it is that a size counts all that is submitted.


@dataclass(frozen=True)
class Score:
    """One evaluation. Scripts print it rounded with its time, and again exact, so it may have several labels."""

    labels: tuple[str, ...]
    bpb: float
    decimals: int
    loss: float | None
    seconds: float | None
    exported: bool  # False for the float model, which is not what was submitted.
    bytes_total: int | None = None  # Of the export that came before it.
    tokens: int | None = None  # How many it covers, where its own line says.

    @property
    def valid(self) -> bool:
        return self.exported and all(0 < figure < math.inf for figure in (self.bpb, self.loss) if figure is not None)


class Size(NamedTuple):
    kind: int
    label: str
    bytes: int
    exact: bool  # Rather than in rounded megabytes.
    line: int


class Export(NamedTuple):
    totals: list[Size]  # Those of the surest kind that the log has.
    code: int | None  # What the totals count for the script.
    source: int | None  # The script's own size, where the log gives that as well.


def _label(text: str) -> str:
    return " ".join(re.findall(r"[a-z][\w+-]*", text.lower()))


def _is_progress(line: Line) -> bool:
    return line.step is not None or any(figure.out_of or figure.unit == "%" for figure in line.figures[:1])


def _bpb_figures(line: Line) -> list[Figure]:
    """A signed number is a difference."""
    if _is_progress(line):
        return []
    figures = [figure for figure in line.figures if BPB.search(figure.lead) and figure.written[0] not in "+-"]
    figures = [figure for figure in figures if figure.whole is None and not figure.unit]
    figures = [figure for figure in figures if not (figure.words & NOT_A_SCORE or figure.name == "train_bpb")]
    label = line.figures[0].words if figures else frozenset()
    return figures if "final" in label or not label & NOT_A_SCORE else []


def _loss_beside(line: Line, bpb: Figure) -> float | None:
    losses = [figure for figure in line.figures if "loss" in figure.name and "train" not in figure.name]
    twins = [figure for figure in losses if figure.name.replace("loss", "bpb") == bpb.name]
    return next((figure.value for figure in twins or (losses if len(losses) == 1 else [])), None)


def _duration(line: Line) -> float | None:
    timed = [figure for figure in line.figures if not figure.words & {"train", "avg", "step", "compile", "warmup"}]
    return max((figure.seconds for figure in timed if figure.seconds is not None), default=None)


def _tokens_scored(line: Line) -> int | None:
    """As in `tokens_processed=5000000`, `tokens scored: 5M` and `on 5,000,000 tokens`."""
    for figure in line.figures:
        name = "_".join(re.split(r"[,|(\[]", figure.lead.lower())[-1].strip(" :=\"'").split())
        before = SCORED_TOKENS.fullmatch(name)
        after = re.search(rf"\b(on|over|scored) {re.escape(figure.written)}M? tokens\b", line.text)
        if (before or after) and figure.unit in ("", "million") and 0 < figure.value < 1e15:
            return round(figure.value * 1e6) if figure.unit else figure.whole
    return None


def _is_float(label: str) -> bool:
    return bool(UNQUANTISED.search(label) or (FLOAT_MODEL & words_of(label) and not QUANTISED.search(label)))


def _scores_in(line: Line) -> Iterator[Score]:
    figures = _bpb_figures(line)
    for figure in figures:
        lead = line.figures[0].lead if len(figures) == 1 else figure.lead
        label = _label(re.sub(r"\b(val_)?(loss|bpb)\b", "", lead, flags=re.IGNORECASE))
        exported = not _is_float(f"{label} {figure.name}")
        score = Score((label,), figure.value, figure.decimals, _loss_beside(line, figure), _duration(line), exported)
        yield replace(score, tokens=_tokens_scored(line))


def is_repeat(first: Score, second: Score) -> bool:
    rounding = 0.51 * (10.0**-first.decimals + 10.0**-second.decimals)
    return first.exported == second.exported and abs(first.bpb - second.bpb) <= rounding


def _joined(first: Score, second: Score) -> Score:
    exact, rounded = (second, first) if second.decimals >= first.decimals else (first, second)
    seconds = max((score.seconds for score in (first, second) if score.seconds is not None), default=None)
    score = exact if exact.loss is not None or rounded.loss is None else replace(exact, loss=rounded.loss)
    score = replace(score, tokens=first.tokens or second.tokens)
    return replace(score, labels=first.labels + second.labels, seconds=seconds, bytes_total=second.bytes_total)


def _evaluation_seconds(line: Line) -> float | None:
    """From a line of its own, such as `total_eval_time:567.1s`. Compiling is on no clock."""
    if "eval" not in line.text.lower() or not line.figures or _is_progress(line):
        return None
    words = line.figures[0].words
    return line.figures[0].seconds if words & {"time", "took"} and not words & {"compile", "warmup"} else None


def _with_earlier_floats(scores: list[Score]) -> list[Score]:
    """Where some scores follow the export, those before it are of the float model unless they say otherwise."""
    if not any(score.bytes_total for score in scores):
        return scores
    says_so = [bool(score.bytes_total or QUANTISED.search(" ".join(score.labels))) for score in scores]
    return [replace(score, exported=score.exported and after) for score, after in zip(scores, says_so)]


def read_scores(lines: Sequence[Line], totals: Sequence[Size]) -> list[Score]:
    scores: list[Score] = []
    for number, line in enumerate(lines):
        size = next((total.bytes for total in reversed(totals) if total.line <= number), None)
        found = [replace(score, bytes_total=size) for score in _scores_in(line)]
        for score in found:
            if scores and is_repeat(scores[-1], score):
                score = _joined(scores.pop(), score)
            scores.append(score)
        if scores and not found and (seconds := _evaluation_seconds(line)) is not None:
            scores[-1] = replace(scores[-1], seconds=max(seconds, scores[-1].seconds or 0))
    return _with_earlier_floats(scores)


def _size_kind(figure: Figure, line: Line) -> int | None:
    words = figure.words
    is_size = figure.unit or words & {"size", "bytes", "mb"} or "artifact" in line.text.lower()
    if figure.unit == "mb" and figure.written == "16":  # The limit, as in `the artifact exceeds 16MB`.
        return None
    if figure.out_of.replace(",", "") == str(rules.ARTIFACT_BYTES):
        return SUBMISSION
    if not is_size or words & NOT_A_SIZE or (figure.bytes or 0) < (1 if "submission" in words else 10_000):
        return None
    if "submission" in words:
        return SUBMISSION
    if words & {"over", "under", "exceeds", "budget", "scored", "bpb"}:
        return None
    if "total" in words and (words & {"size", "bytes", "artifact"} or figure.name == "total"):
        return TOTAL
    if "artifact" in words:
        return ARTIFACT
    is_model = "model" in words and words & {"serialized", "compressed", "quantized", "size"}
    return MODEL if is_model and (figure.bytes or 0) < FLOAT_BYTES else None


def _sizes_in(line: Line, number: int) -> list[Size]:
    """The surest size in the line, in bytes rather than megabytes if it has both."""
    kinds = [(_size_kind(figure, line), figure) for figure in line.figures]
    sizes = [
        Size(kind, _label(f"{line.figures[0].lead} {figure.name}"), figure.bytes, figure.bytes == figure.whole, number)
        for kind, figure in kinds
        if kind is not None and figure.bytes
    ]
    return sorted(sizes, key=lambda size: (size.kind, size.exact), reverse=True)[:1]


def _code_sizes(lines: Sequence[Line]) -> tuple[int | None, int | None]:
    code = source = None
    figures = [(line, figure) for line in lines if "code" in line.text.lower() for figure in line.figures]
    for line, figure in figures:
        is_size = (
            figure.unit in ("bytes", "b")
            or figure.words & {"size", "bytes"}
            or figure.lead.endswith((" code:", " code="))
        )
        if "code" in figure.words and is_size and figure.whole and _size_kind(figure, line) is None:
            if figure.words & {"uncompressed", "raw", "source"}:
                source = figure.whole
            else:
                code = figure.whole
    return (code, source) if code else (source, None)


def _is_superseded(size: Size, later: Sequence[Size]) -> bool:
    """The starter first gives the float model's total, which is several times the exported one's."""
    return size.bytes > FLOAT_BYTES and any(2 * other.bytes < size.bytes for other in later)


def read_export(lines: Sequence[Line]) -> Export:
    code, source = _code_sizes(lines)
    sizes = [size for number, line in enumerate(lines) for size in _sizes_in(line, number)]
    sizes = [size for at, size in enumerate(sizes) if not _is_superseded(size, sizes[at + 1 :])]
    surest = max(((size.kind, size.exact) for size in sizes), default=None)
    totals = [size for size in sizes if (size.kind, size.exact) == surest]
    if surest and surest[0] == MODEL:
        totals = [size._replace(bytes=size.bytes + (code or 0)) for size in totals]
    return Export(totals, code, source)


def is_unread(line: Line) -> bool:
    """Whether the line could hold a score in a form that this reader does not know."""
    if not line.figures or _is_progress(line) or _bpb_figures(line):
        return False
    return not (NOT_A_SCORE & words_of(line.text) or _is_float(line.text))
