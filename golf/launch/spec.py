"""A sweep's TOML file, read and checked whole before anything runs."""

import difflib
import math
import re
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field, ValidationError, WrapValidator, create_model, field_validator, model_validator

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
Figure = Literal[
    "val_bpb",
    "val_loss",
    "float_plain_bpb",
    "artifact_plain_bpb",
    "tokens_per_second",
    "tokens_seen",
    "steps",
    "step_avg_ms",
    "train_seconds",
    "eval_seconds",
    "bytes_total",
    "bytes_model",
    "bytes_code",
    "model_params",
]
SET_BY_SWEEP = {
    "SEED": "seeds",
    "RUN_ID": "the variants' names",
    "OUT_DIR": "out_dir",
    "RESUME": "nothing: it is always 1",
}
# pydantic's kinds of error, in the words of someone who writes TOML.
KINDS = {
    "int_type": "a whole number",
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "list_type": "a list",
    "is_instance_of": "a list",
    "sequence_str": "a list",
    "dict_type": "a table",
    "model_type": "a table",
}
UNKNOWN_KEY = ("extra_forbidden", "literal_error")


def _one_complaint(complaint: str) -> WrapValidator:
    """For a union, where pydantic would make one for each member."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"{complaint}, not {value!r}.") from None

    return WrapValidator(validate)


Scalar = bool | int | float | Annotated[str, Field(pattern=r"^[^\x00]*$")]
Setting = Annotated[Scalar | list[Scalar], _one_complaint("must be a number, text, true, false or a list of them")]
Number = int | Annotated[float, Field(ge=-math.inf)]  # Any but nan.
Bound = Annotated[Number, _one_complaint("is a bound, and bounds must be numbers without quotes")]


class Table(BaseModel, strict=True, extra="forbid", frozen=True):
    """A table of the file, as it was written."""


class Gate(Table, frozen=True):
    min: Bound = -math.inf
    max: Bound = math.inf

    @model_validator(mode="before")
    @classmethod
    def _has_a_bound(cls, bounds: object) -> object:
        if not isinstance(bounds, dict) or not bounds:
            raise ValueError("needs a bound, as in { min = 1, max = 2 }.")
        return bounds

    @model_validator(mode="after")
    def _can_be_passed(self) -> "Gate":
        if self.min > self.max:
            raise ValueError("has min above max, so no run could pass it.")
        return self


class VariantTable(Table, frozen=True):
    settings: dict[str, Setting] = Field(default_factory=dict)
    gates: dict[Figure, Gate] = Field(default_factory=dict)


SLURM_KEYS: dict[str, Any] = {option.name: (option.type, option.default) for option in fields(Resources)}
SlurmTable = create_model("SlurmTable", __base__=Table, **SLURM_KEYS)


class SpecFile(VariantTable, frozen=True):
    """The top level. Its settings and gates are those that all variants share."""

    format_version: int = FORMAT_VERSION
    seeds: list[int] = Field(default_factory=list)
    out_dir: str | None = None
    script: str = ""
    pack: bool = False
    processes: int = 0
    variants: dict[str, VariantTable] = Field(default_factory=dict)
    slurm: Resources = Resources()

    @field_validator("format_version")
    @classmethod
    def _is_ours(cls, version: int) -> int:
        if version != FORMAT_VERSION:  # No ValueError, so that it outranks complaints about that format's keys.
            raise UserError(f"format_version is {version}; this golf reads {FORMAT_VERSION}.")
        return version

    @field_validator("slurm", mode="before")
    @classmethod
    def _as_resources(cls, table: object) -> Resources:
        if isinstance(table, dict) and type(table.get("time")) is int:  # Minutes, as for Slurm.
            table = table | {"time": str(table["time"])}
        return Resources(**dict(SlurmTable.model_validate(table)))


@dataclass(frozen=True)
class Variant:
    name: str
    settings: dict[str, str]
    gates: dict[Figure, Gate]


@dataclass(frozen=True)
class Spec:
    seeds: list[int]
    variants: list[Variant]
    out_dir: Path
    script: Path | None
    pack: bool
    processes: int  # 0 is one for each GPU.
    slurm: Resources


def _keys_of(table: Sequence[str]) -> Collection[str]:
    match table:
        case []:
            return SpecFile.model_fields
        case ["slurm"]:
            return SLURM_KEYS
        case ["variants", _]:
            return VariantTable.model_fields
        case ["gates"] | ["variants", _, "gates"]:
            return get_args(Figure)
    return Gate.model_fields


def _unknown_key(place: Sequence[str]) -> str:
    *table, key = place
    known = _keys_of(table)
    if key.isupper() and len(table) == 2 and table[0] == "variants":
        return f"{'.'.join(place)} is a setting. Put it under [{'.'.join(table)}.settings]."
    close = difflib.get_close_matches(key.lower(), known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The keys there are: {', '.join(known)}."
    return f"unknown key {'.'.join(place)}. {hint}"


def _first_slip(error: ValidationError) -> str:
    slip = error.errors()[0]
    place = [str(part) for part in slip["loc"] if part != "[key]"]
    if slip["type"] in UNKNOWN_KEY:
        return _unknown_key(place)
    if slip["type"] in KINDS:
        return f"{'.'.join(place)} must be {KINDS[slip['type']]}, not {slip['input']!r}."
    return f"{'.'.join(place)} {slip['msg'].removeprefix('Value error, ')}"


def refuse_owned(settings: Collection[str]) -> None:
    for name in SET_BY_SWEEP.keys() & settings:
        raise UserError(f"the sweep sets {name} for each run. Take it out, and use {SET_BY_SWEEP[name]}.")


def checked_seeds(seeds: list[int]) -> list[int]:
    if not seeds or min(seeds) < 0 or len(set(seeds)) < len(seeds):
        raise UserError(f"seeds must list different whole numbers, as in seeds = [42, 314, 999], not {seeds}.")
    return seeds


def _settings(table: VariantTable, place: str) -> dict[str, str]:
    settings = {name.upper(): as_variable(value) for name, value in table.settings.items()}
    if len(settings) < len(table.settings):
        raise UserError(f"{place}settings has one name twice, in different case. Keep one.")
    refuse_owned(settings)
    return settings


def _variant(name: str, own: VariantTable, shared: VariantTable) -> Variant:
    if not re.fullmatch(r"\w[\w.+-]*", name):
        raise UserError(f"the variant {name!r} names files. Use only letters, digits and _ . + -")
    return Variant(name, _settings(shared, "") | _settings(own, f"variants.{name}."), shared.gates | own.gates)


def _spec(file: SpecFile, name: str) -> Spec:
    if file.processes < 0:
        raise UserError("processes must be 1 or more, or 0 for one on each GPU.")
    variants = file.variants or {re.sub(r"\W", "_", name): VariantTable()}
    return Spec(
        seeds=checked_seeds(file.seeds),
        variants=[_variant(variant, own, file) for variant, own in variants.items()],
        out_dir=Path(f"logs/{name}" if file.out_dir is None else file.out_dir),
        script=Path(file.script) if file.script else None,
        pack=file.pack,
        processes=file.processes,
        slurm=file.slurm,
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
        raise UserError(f"{path}: {_first_slip(error)}") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
