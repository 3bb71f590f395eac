"""A sweep's TOML file, read and checked whole before anything runs."""

import itertools
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from golf.errors import UserError
from golf.factorial.design import BASELINE, Design, Parts, make_design
from golf.files import read_text
from golf.launch.slurm import Resources, with_home
from golf.paths import user_path
from golf.script.frozen import as_variable
from golf.sweep.space import VARIANT, Axis, Choices, Range, canonical, count_corners
from golf.sweep.tables import Figure, Gate, RangeTable, SearchTable, SpecFile, VariantTable, first_slip

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SET_BY_SWEEP = {
    "SEED": "seeds",
    "RUN_ID": "the variants' names",
    "OUT_DIR": "out_dir",
    "RESUME": "nothing: it is always 1",
}
NAME = re.compile(r"\w[\w.+-]*")
LARGEST_WHOLE_GRID = 10_000  # Points. A larger grid with no budget is a slip.

Value = TypeVar("Value")


@dataclass(frozen=True)
class Variant:
    name: str
    settings: dict[str, str]
    gates: dict[Figure, Gate]


@dataclass(frozen=True)
class Spec:
    seeds: list[int]  # Empty where finished runs take their place.
    variants: list[Variant]
    out_dir: Path
    script: Path | None
    pack: bool
    processes: int  # 0 is one for each GPU.
    slurm: Resources
    space: dict[str, Axis]  # Empty unless the spec is a search.
    drawn: bool  # Whether Optuna draws the trials. If not, every point of the space is one.
    search: SearchTable
    design: Design | None  # If it has parts. Its one variant is then what all rows share.


def refuse_owned(settings: Collection[str]) -> None:
    for name in SET_BY_SWEEP.keys() & settings:
        raise UserError(f"the sweep sets {name} for each run. Take it out, and use {SET_BY_SWEEP[name]}.")


def checked_seeds(seeds: list[int]) -> list[int]:
    if not seeds or min(seeds) < 0 or len(set(seeds)) < len(seeds):
        raise UserError(f"seeds must list different whole numbers, as in seeds = [42, 314, 999], not {seeds}.")
    return seeds


def _by_variable(table: Mapping[str, Value], place: str) -> dict[str, Value]:
    upper = {name.upper(): value for name, value in table.items()}
    if len(upper) < len(table):
        raise UserError(f"{place} has one name twice, in different case. Keep one.")
    refuse_owned(upper)
    return upper


def _settings(table: Mapping[str, object], place: str) -> dict[str, str]:
    named = _by_variable(table, place)
    return with_home({name: as_variable(value) for name, value in named.items()})


def _variant(name: str, own: VariantTable, shared: VariantTable) -> Variant:
    if not NAME.fullmatch(name):
        raise UserError(f"the variant {name!r} names files. Use only letters, digits and _ . + -")
    settings = _settings(shared.settings, "settings") | _settings(own.settings, f"variants.{name}.settings")
    return Variant(name, settings, shared.gates | own.gates)


def _choices(name: str, values: Sequence[object], place: str) -> Choices:
    texts = tuple(with_home({name: as_variable(value)})[name] for value in values)
    if not texts or len(set(map(canonical, texts))) < len(texts):
        raise UserError(f"{place}.{name} must list one value or more, each once.")
    return Choices(texts)


def _range(name: str, table: RangeTable) -> Axis:
    if table.min is None or table.max is None:
        return _choices(name, table.choices or [], "ranges")
    axis = Range(table.min, table.max, table.log, table.step)
    if not axis.on_step(axis.high):
        raise UserError(f"ranges.{name} has steps of {axis.step:g}, which do not lead from its min to its max.")
    return axis


def _space(file: SpecFile) -> dict[str, Axis]:
    if file.grid and file.ranges:
        raise UserError("give [grid] or [ranges], not both. A list goes under [ranges] as { choices = [...] }.")
    space = {name: _range(name, table) for name, table in _by_variable(file.ranges, "ranges").items()}
    space |= {name: _choices(name, values, "grid") for name, values in _by_variable(file.grid, "grid").items()}
    searches = bool(file.model_fields_set & {"grid", "ranges", "search"})
    if searches and len(file.variants) > 1:
        return {VARIANT: Choices(tuple(file.variants)), **space}
    if searches and not space:
        raise UserError("there is nothing to search. Name a knob under [grid] or [ranges].")
    return space


def _check_budget(file: SpecFile, space: dict[str, Axis]) -> None:
    if file.search.trials or file.search.runs or file.search.gpu_hours:
        return
    fix = "Under [search], give runs, gpu_hours or trials, as in runs = 30."
    if file.ranges:
        raise UserError(f"[ranges] needs a budget. {fix}")
    if count_corners(space) > LARGEST_WHOLE_GRID:
        raise UserError(f"[grid] has {count_corners(space):,} points, so it needs a budget. {fix}")


def _check_search(file: SpecFile) -> None:
    search = file.search
    if search.also_scale and not search.screen:
        raise UserError("search.also_scale is for screening. Add screen = 0.25, or take it out.")
    if search.from_runs and search.screen:
        raise UserError("search.screen shortens training, and search.from_runs trains nothing. Take one out.")
    if search.from_runs and file.seeds:
        raise UserError("the runs in search.from_runs take the place of seeds. Take seeds out.")
    if taken := [name for name in file.variants if re.fullmatch(r"trial\d+", name)]:
        raise UserError(f"a search names its own trials {taken[0]} and so on. Give variants.{taken[0]} another name.")


def _parts(file: SpecFile) -> Parts:
    parts = {name: _settings(table, f"parts.{name}") for name, table in file.parts.items()}
    if odd := [name for name in parts if not NAME.fullmatch(name)]:
        raise UserError(f"parts has one called {odd[0]!r}. Use only letters, digits and _ . + -")
    for one, other in itertools.combinations(parts, 2):
        if both := sorted(parts[one].keys() & parts[other]):
            raise UserError(
                f"parts.{one} and parts.{other} both set {both[0]}, so they cannot be on together. "
                "Keep it in one, or try its values in a [grid]."
            )
    return parts


def _design(file: SpecFile) -> Design | None:
    if not file.model_fields_set & {"parts", "design"}:
        return None
    if others := sorted(file.model_fields_set & {"variants", "grid", "ranges", "search"}):
        raise UserError(f"a design of [parts] chooses its own runs. Put [{others[0]}] in another spec.")
    if not file.parts:
        raise UserError("a design needs parts. Name them under [parts], as in wide = { MLP_MULT = 5 }.")
    return make_design(_parts(file), file.design.rows, file.design.mirror)


def out_folder(text: str) -> Path:
    """Earlier versions made a folder that is called `~`. A sweep that lies there goes on there."""
    if Path(text).is_dir() and not user_path(text).exists():
        return Path(text).absolute()  # Or the script would expand it.
    return user_path(text)


def _spec(file: SpecFile, name: str) -> Spec:
    if file.processes < 0:
        raise UserError("processes must be 1 or more, or 0 for one on each GPU.")
    design = _design(file)
    if space := _space(file):
        _check_budget(file, space)
        _check_search(file)
    variants = file.variants or {BASELINE if space or design else re.sub(r"\W", "_", name): VariantTable()}
    return Spec(
        seeds=[] if file.search.from_runs else checked_seeds(file.seeds),
        variants=[_variant(variant, own, file) for variant, own in variants.items()],
        out_dir=out_folder(f"logs/{name}" if file.out_dir is None else file.out_dir),
        script=user_path(file.script) if file.script else None,
        pack=file.pack,
        processes=file.processes,
        slurm=file.slurm,
        space=space,
        drawn=bool(file.ranges),
        search=file.search,
        design=design,
    )


def read_spec(path: Path) -> Spec:
    text = read_text(path)
    try:
        return _spec(SpecFile.model_validate(tomllib.loads(text)), path.stem)
    except tomllib.TOMLDecodeError as error:
        hint = "Text goes in straight quotes, and a Windows path in single ones."
        hint += " The file also has no-break spaces: retype them." if "\xa0" in text else ""
        raise UserError(f"{path} is not valid TOML: {error}. {hint}") from None
    except ValidationError as error:
        raise UserError(f"{path}: {first_slip(error)}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
