"""What a run printed before and during training: where it starts, its settings, its data, its curve and its clock."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any

from golf.runs.lines import NUMBER, Figure, Line, words_of

OPENING = re.compile(r"[-= ]*Hyperparameters|logs/\S+\.txt$|Running Python|val_bpb:enabled|train_loader:|train_shards:")
WARMUP = re.compile(r" *\w*warmup(_step)?: *\d+/")
BLOCK = re.compile(r"^ *Hyperparameters:\n((?: +\w+:.*\n)+)", re.MULTILINE)
CALIBRATION = re.compile(r"(?:hessians|calibrated|calibration).* in (\d+\.?\d*) ?s\b", re.IGNORECASE)
SEED = re.compile(r"(?<![\w/-])seed[\"']?(?: ?[:=] *| )(-?\d{1,20})\b", re.IGNORECASE)
STARTS_WITH_SEED = re.compile(r"[\W_]*seed", re.IGNORECASE)
HEADING_WORDS = words_of("seed run trial result results final log output training of for with from")


def seed_in(line: Line) -> int | None:
    """A line that also gives a score is a summary, which may be of other runs."""
    found = SEED.search(line.text)
    return int(found[1]) if found and not re.search(r"bpb[:= ]+\d", line.text, re.IGNORECASE) else None


def _counts_validation(figure: Figure) -> bool:
    about_tokens = "tokens" in figure.name and not re.search("batch|chunk|train|per|max|limit", figure.name)
    return about_tokens and bool(figure.words & {"val", "validation"}) and bool(figure.whole) and not figure.unit


def val_tokens(lines: Sequence[Line]) -> int | None:
    """The first count, which is of the whole set. Later ones may be of one rank's part."""
    figures = (figure for line in lines if "tokens" in line.text.lower() for figure in line.figures)
    return next((figure.whole for figure in figures if _counts_validation(figure)), None)


def _opens_a_run(line: Line) -> bool:
    return line.step is None and bool(OPENING.match(line.text) or seed_in(line) is not None or val_tokens([line]))


def _launches(lines: Sequence[Line]) -> Iterator[list[Line]]:
    """Cut before each header that follows some work."""
    part: list[Line] = []
    worked = False
    for line in lines:
        if worked and _opens_a_run(line):
            yield part
            part, worked = [], False
        part.append(line)
        worked = worked or line.step is not None or bool(re.search(r"bpb[:= ]+\d", line.text))
    yield part


def first_seed(lines: Sequence[Line]) -> int | None:
    return next((seed for line in lines if line.step is None and (seed := seed_in(line)) is not None), None)


def _names_the_runs_seed(line: Line) -> bool:
    """A setting or a heading, as `--- Seed 22 ---` is. `gptq seed=9` is the seed of something else."""
    return bool(STARTS_WITH_SEED.match(line.text)) or words_of(line.text) <= HEADING_WORDS


def is_of_another_seed(line: Line, seed: int | None) -> bool:
    """A log may end with a summary of all the seeds."""
    found = SEED.search(line.text) if STARTS_WITH_SEED.match(line.text) else None
    return bool(found and seed is not None and int(found[1]) != seed)


def _goes_on(run: Sequence[Line], launch: Sequence[Line]) -> bool:
    """A launch that only evaluates, or that resumes, is part of the run before it. One that starts again is not."""
    own_seed = first_seed([line for line in launch if seed_in(line) is not None and _names_the_runs_seed(line)])
    if len({first_seed(run), own_seed} - {None}) > 1:
        return False
    if first_seed(launch) is None and not any(OPENING.match(line.text) for line in launch):
        return True
    before, after = ([line.step for line in part if line.step is not None] for part in (run, launch))
    return not (before and after) or (after[0] > before[0] and after[-1] >= before[-1])


def split_runs(lines: Sequence[Line]) -> list[list[Line]]:
    """Logs are appended to, restarted and pasted together."""
    runs: list[list[Line]] = []
    for launch in _launches(lines):
        if runs and _goes_on(runs[-1], launch):
            runs[-1] += launch
        else:
            runs.append(launch)
    return runs


def _typed(word: str) -> object:
    if word in ("True", "False"):
        return word == "True"
    if re.fullmatch(r"-?\d{1,20}", word):
        return int(word)
    return float(word) if re.fullmatch(NUMBER, word) and math.isfinite(float(word)) else word


def _is_header(line: Line) -> bool:
    return line.step is None and not WARMUP.match(line.text) and not re.search(r"(bpb|loss)[:= ]+\d", line.text)


def settings(lines: Sequence[Line]) -> dict[str, Any]:
    """Scripts print an indented block of settings, or lines of `name:value` pairs, before they train."""
    head = list(takewhile(_is_header, lines))
    text = "".join(line.text + "\n" for line in head)
    if block := BLOCK.search(text):
        pairs = re.findall(r"(\w+): *(.*)", block[1])
    else:
        paired = "\n".join(re.findall(r"^ *\w+[:=]\S.*", text, re.MULTILINE))
        pairs = re.findall(r"(?<!\S)([a-z]\w*)[:=](?!//)(\[.*?\]|\S+)", paired)
    found = {name: _typed(value) for name, value in pairs}
    seed = found["seed"] if isinstance(found.get("seed"), int) else first_seed(lines)
    if seed is None:
        return found
    return {name: value for name, value in found.items() if (name, value) != ("s", seed)} | {"seed": seed}


def _event(line: Line) -> dict[str, Any]:
    named = {figure.name: figure for figure in line.figures}
    figures = {name: figure.value for name, figure in named.items() if name.endswith("_loss") or name == "val_bpb"}
    if "loss" in named:
        figures.setdefault("train_loss", named["loss"].value)
    seconds = next((named[name].seconds for name in ("train_time", "t", "time", "elapsed") if name in named), None)
    timed = {} if seconds is None else {"train_seconds": seconds}
    return {"event": "step" if "train_loss" in figures else "val", "step": line.step, **timed, **figures}


def curve(lines: Sequence[Line]) -> list[dict[str, Any]]:
    """The step lines, in the form of metrics.jsonl's events."""
    return [_event(line) for line in lines if line.step is not None]


def training(lines: Sequence[Line]) -> list[Line]:
    """The lines up to the export. Test-time training counts steps too."""
    return list(takewhile(lambda line: not re.match(" *(Serialized model|Total submission)", line.text), lines))


def _training_clock(line: Line) -> float | None:
    for figure in line.figures if "train" in line.text.lower() else ():
        if figure.words & {"train", "training"} and "time" in figure.name and not figure.words & {"ttt", "max"}:
            return figure.seconds
    return None


def _ending_clock(line: Line) -> float | None:
    ends = re.match(r" *training (is )?(complete|done|finished|took)", line.text, re.IGNORECASE)
    return next((figure.seconds for figure in line.figures if figure.seconds), None) if ends else None


def train_seconds(lines: Sequence[Line], events: Sequence[dict[str, Any]]) -> float | None:
    # Step lines can be rounded to tenths of a minute, so the line that ends training comes first.
    stops = [_training_clock(line) for line in lines if "stopping_early" in line.text]
    last_step = [line for line in lines if line.step is not None and "train_time" in line.text][-1:]
    stated = [_training_clock(line) for line in lines if line.step is None] + [*map(_training_clock, last_step)]
    ended = [_ending_clock(line) for line in lines]
    stepped = [event.get("train_seconds") for event in events]
    known = ([seconds for seconds in clocks if seconds is not None] for clocks in (stops, stated, ended, stepped))
    return next((max(clocks) for clocks in known if clocks), None)


def calibration_seconds(lines: Sequence[Line]) -> float | None:
    """Text that the model wrote itself is no training data."""
    found = [CALIBRATION.search(line.text) for line in lines if "gen" not in line.text.lower()]
    return next((float(match[1]) for match in reversed(found) if match), None)


def last_count(lines: Sequence[Line], *names: str) -> int | None:
    figures = (line.named(*names) for line in reversed(lines) if any(name in line.text for name in names))
    return next((figure.whole for figure in figures if figure and figure.whole), None)


def device(lines: Sequence[Line]) -> str | None:
    """From the table of nvidia-smi."""
    found = (re.match(r"\| +\d+ +(NVIDIA \w+(?: \w+)*)", line.text) for line in lines)
    return next((match[1] for match in found if match), None)


def probes(lines: Sequence[Line]) -> dict[str, str]:
    found = [line.text.partition(":")[2] for line in lines if line.text.lstrip().startswith("probes: ")]
    return dict(re.findall(r"(\w+):(\w+)", found[-1])) if found else {}
