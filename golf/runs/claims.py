"""What a submission.json claims, under whichever names its author chose."""

import json
import math
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from golf.errors import UserError
from golf.files import read_text
from golf.runs.lines import words_of

NOT_THE_SCORE = words_of(
    "std stdev stddev sd sem stderr delta diff gap gain improvement baseline comparison previous prev prior sota vs "
    "pre prequant target threshold ablation ablations base expected projected"
)
SIZE_KEY = re.compile(
    r"bytes_total|total_bytes|(max_)?(total_)?(artifact|submission)(_size)?(_bytes)?(_max)?|size_bytes"
)
SEED_LISTS = ("seeds", "seed_results", "results", "per_seed", "per_seed_results", "runs")


def submission_file(folder: Path) -> Path | None:
    named = [path for path in sorted(folder.glob("*")) if re.fullmatch(r".*submission.*\.json", path.name.lower())]
    return next((path for path in (folder / "submission.json", *named) if path.is_file()), None)


def read_claims(path: Path) -> dict[str, Any]:
    try:
        claims = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path.name} is not JSON: {error}") from None
    if not isinstance(claims, dict):
        raise UserError(f"{path.name} must hold one object, {{...}}")
    return claims


def number(value: object) -> float | None:
    """Authors also write numbers as text: "15,900,000", or "1.2030 (mean of 3)"."""
    found = re.match(r" *~?(\d{1,3}(,\d{3})+|\d+(\.\d+)?(e-?\d+)?)(?![,.]?\d)", str(value))
    return figure if found and math.isfinite(figure := float(found[1].replace(",", ""))) else None


def rounds_to(claimed: object, true: float) -> bool:
    """Allows for the claim's rounding, down to three decimals, and for a mean taken of rounded scores."""
    figure = number(claimed)
    decimals = max(3, len(f"{figure or 0:.8f}".rstrip("0").partition(".")[2]))
    return figure is not None and abs(figure - true) <= 0.5 * 10**-decimals + 5e-5


def _figures(claims: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Those at the top, and those one level down, as in `results.val_bpb`."""
    for key, value in claims.items():
        inner = {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
        yield from ((name, figure) for name, item in inner.items() if (figure := number(item)) is not None)


def scores(claims: dict[str, Any]) -> dict[str, float]:
    """The figures that may be the headline, likeliest first. The challenge's name for it, `val_bpb`, settles it."""
    if (headline := number(claims.get("val_bpb"))) is not None:
        return {"val_bpb": headline}
    named = {key: value for key, value in _figures(claims) if words_of(key) & {"bpb", "score"}}
    named = {key: value for key, value in named.items() if not words_of(key) & NOT_THE_SCORE}
    found = dict(sorted(named.items(), key=lambda item: ("mean" not in item[0], len(item[0]))))
    if listed := list(seed_scores(claims).values()):
        found["the mean of its seeds"] = statistics.mean(listed)
    loss = number(claims.get("val_loss"))  # Some put their bits per byte there.
    return found or ({} if loss is None else {"val_loss": loss})


def means(claims: dict[str, Any]) -> dict[str, float]:
    """Some give one seed's score as `val_bpb`, and the mean beside it."""
    keys = [key for key in claims if words_of(key) - {"val"} == {"bpb", "mean"}]
    return {key: figure for key in keys if (figure := number(claims[key])) is not None}


def size(claims: dict[str, Any]) -> tuple[str, float] | None:
    found = [(key, figure) for key, figure in _figures(claims) if SIZE_KEY.fullmatch(key) and figure > 10_000]
    return max(found, key=lambda pair: pair[1], default=None)


def seeds(claims: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Entries list their seeds as numbers, as objects, or as an object keyed by "42" or "seed_42"."""
    found: dict[int, dict[str, Any]] = {}
    for listed in (claims.get(key) for key in SEED_LISTS):
        if isinstance(listed, list):
            listed = {str(item.get("seed") if isinstance(item, dict) else item): item for item in listed}
        for name, figures in listed.items() if isinstance(listed, dict) else ():
            if seed := re.fullmatch(r"(?:seed[_ ]?)?(-?\d{1,20})", str(name)):
                alone = {"val_bpb": figures} if isinstance(figures, float) else {}
                found[int(seed[1])] = found.get(int(seed[1]), {}) | (figures if isinstance(figures, dict) else alone)
    return found


def seed_scores(claims: dict[str, Any]) -> dict[int, float]:
    listed = {seed: number(figures.get("val_bpb", figures.get("bpb"))) for seed, figures in seeds(claims).items()}
    return {seed: score for seed, score in listed.items() if score is not None}
