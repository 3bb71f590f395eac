"""A sweep's TOML file, read and checked whole before anything runs."""

import difflib
import math
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from golf.errors import UserError
from golf.files import read_text
from golf.launch.slurm import Resources
from golf.script.frozen import as_variable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
# Figures of result.json that a gate can bound.
FIGURES = (
    *("val_bpb", "val_loss", "float_plain_bpb", "artifact_plain_bpb"),
    *("tokens_per_second", "tokens_seen", "steps", "step_avg_ms", "train_seconds", "eval_seconds"),
    *("bytes_total", "bytes_model", "bytes_code", "model_params"),
)
SET_BY_SWEEP = {
    "SEED": "seeds",
    "RUN_ID": "the variants' names",
    "OUT_DIR": "out_dir",
    "RESUME": "nothing: it is always 1",
}
KINDS = {int: "a whole number", bool: "true or false", str: "text in quotes", list: "a list", dict: "a table"}


@dataclass(frozen=True)
class Gate:
    min: float = -math.inf
    max: float = math.inf


@dataclass(frozen=True)
class Variant:
    name: str
    settings: dict[str, str]
    gates: dict[str, Gate]


@dataclass(frozen=True)
class Spec:
    seeds: list[int]
    variants: list[Variant]
    out_dir: Path
    script: Path | None
    pack: bool
    processes: int  # 0 is one for each GPU.
    slurm: Resources


def _check_keys(table: dict[str, Any], known: Collection[str], place: str) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"The keys there are: {', '.join(known)}."
            raise UserError(f"unknown key {place}{key}. {hint}")


def _get(table: dict[str, Any], key: str, default: Any, place: str = "") -> Any:
    """The value, which must be of the default's type."""
    value = table.get(key, default)
    if type(value) is not type(default):
        raise UserError(f"{place}{key} must be {KINDS[type(default)]}, not {value!r}.")
    return value


def _as_variable(value: object, name: str) -> str:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) and "\0" not in str(item) for item in items):
        raise UserError(f"{name} must be a number, text, true, false or a list of them, not {value!r}.")
    return as_variable(value)


def refuse_owned(settings: Collection[str]) -> None:
    for name in SET_BY_SWEEP.keys() & settings:
        raise UserError(f"the sweep sets {name} for each run. Take it out, and use {SET_BY_SWEEP[name]}.")


def _settings(table: dict[str, Any], place: str) -> dict[str, str]:
    given = _get(table, "settings", {}, place)
    settings = {name.upper(): _as_variable(value, f"{place}settings.{name}") for name, value in given.items()}
    if len(settings) < len(given):
        raise UserError(f"{place}settings has one name twice, in different case. Keep one.")
    refuse_owned(settings)
    return settings


def _gate(bounds: object, name: str) -> Gate:
    if not isinstance(bounds, dict) or not bounds:
        raise UserError(f"{name} needs a bound, as in {{ min = 1, max = 2 }}.")
    _check_keys(bounds, ("min", "max"), f"{name}.")
    if not all(type(bound) in (int, float) and not math.isnan(bound) for bound in bounds.values()):
        raise UserError(f"the bounds of {name} must be numbers, without quotes.")
    gate = Gate(**bounds)
    if gate.min > gate.max:
        raise UserError(f"{name} has min above max, so no run could pass it.")
    return gate


def _gates(table: dict[str, Any], place: str) -> dict[str, Gate]:
    given = _get(table, "gates", {}, place)
    _check_keys(given, FIGURES, f"{place}gates.")
    return {figure: _gate(bounds, f"{place}gates.{figure}") for figure, bounds in given.items()}


def _variant(name: str, variants: dict[str, Any], shared: dict[str, Any]) -> Variant:
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UserError(f"the variant {name!r} names files. Use only letters, digits and _ . + -")
    table, place = _get(variants, name, {}, "variants."), f"variants.{name}."
    if misplaced := [key for key in table if key.isupper()]:
        raise UserError(f"{place}{misplaced[0]} is a setting. Put it under [{place}settings].")
    _check_keys(table, ("settings", "gates"), place)
    return Variant(name, _settings(shared, "") | _settings(table, place), _gates(shared, "") | _gates(table, place))


def checked_seeds(seeds: list[Any]) -> list[int]:
    if not seeds or any(type(seed) is not int or seed < 0 for seed in seeds) or len(set(seeds)) < len(seeds):
        raise UserError(f"seeds must list different whole numbers, as in seeds = [42, 314, 999], not {seeds}.")
    return seeds


def _resources(table: dict[str, Any]) -> Resources:
    defaults: dict[str, Any] = vars(Resources()) | {"sbatch": []}
    _check_keys(table, defaults, "slurm.")
    if type(table.get("time")) is int:
        table = {**table, "time": str(table["time"])}
    given = {key: _get(table, key, defaults[key], "slurm.") for key in table}
    given["sbatch"] = [str(option) for option in given.get("sbatch", [])]
    return Resources(**given)


def _spec(table: dict[str, Any], name: str) -> Spec:
    if _get(table, "format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise UserError(f"format_version is {table['format_version']}; this golf reads {FORMAT_VERSION}.")
    keys = (
        "format_version",
        "seeds",
        "out_dir",
        "script",
        "pack",
        "processes",
        "settings",
        "gates",
        "variants",
        "slurm",
    )
    _check_keys(table, keys, "")
    if _get(table, "processes", 0) < 0:
        raise UserError("processes must be 1 or more, or 0 for one on each GPU.")
    variants = _get(table, "variants", {}) or {re.sub(r"\W", "_", name): {}}
    return Spec(
        seeds=checked_seeds(_get(table, "seeds", [])),
        variants=[_variant(variant, variants, table) for variant in variants],
        out_dir=Path(_get(table, "out_dir", f"logs/{name}")),
        script=Path(table["script"]) if _get(table, "script", "") else None,
        pack=_get(table, "pack", False),
        processes=_get(table, "processes", 0),
        slurm=_resources(_get(table, "slurm", {})),
    )


def read_spec(path: Path) -> Spec:
    text = read_text(path)
    try:
        return _spec(tomllib.loads(text), path.stem)
    except tomllib.TOMLDecodeError as error:
        hint = "Text goes in straight quotes, and a Windows path in single ones."
        hint += " The file also has no-break spaces: retype them." if "\xa0" in text else ""
        raise UserError(f"{path} is not valid TOML: {error}. {hint}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
