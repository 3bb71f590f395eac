"""The tables of a spec as they are written, and slips in them put into the words of someone who writes TOML."""

import difflib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field, ValidationError, WrapValidator, create_model, field_validator, model_validator

from golf.errors import UserError
from golf.launch.slurm import Resources

FORMAT_VERSION = 2  # It added [parts] and [design] to the first.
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
# What each of pydantic's kinds of error asks for.
KINDS = {
    "int_type": "a whole number",
    "float_type": "a number without quotes",
    "finite_number": "a finite number",
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "list_type": "a list",
    "is_instance_of": "a list",
    "sequence_str": "a list",
    "dict_type": "a table",
    "model_type": "a table",
}
UNKNOWN_KEY = ("extra_forbidden", "literal_error")
OPTUNAS_WORDS = {"low": "min", "high": "max"}


def _one_complaint(complaint: str) -> WrapValidator:
    """For a union, where pydantic would make one for each member."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"{complaint}, not {value!r}.") from None

    return WrapValidator(validate)


Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]
Scalar = bool | int | float | Text
Setting = Annotated[Scalar | list[Scalar], _one_complaint("must be a number, text, true, false or a list of them")]
Number = int | Annotated[float, Field(ge=-math.inf)]  # Any but nan.
Bound = Annotated[Number, _one_complaint("is a bound, and bounds must be numbers without quotes")]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Finite, Field(gt=0), _one_complaint("must be a number above 0")]
Count = Annotated[int, Field(ge=1), _one_complaint("must be a whole number of 1 or more")]
Part = Annotated[
    dict[str, Setting], Field(min_length=1), _one_complaint("must be settings, as in wide = { MLP_MULT = 5 }")
]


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


class RangeTable(Table, frozen=True):
    min: Finite | None = None
    max: Finite | None = None
    log: bool = False
    step: Positive | None = None
    choices: list[Setting] | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_one_form(cls, table: object) -> object:
        # A bare [0.01, 0.1] could be two choices or two bounds.
        if not isinstance(table, dict) or not table or ("choices" in table and len(table) > 1):
            raise ValueError("must be either as in { min = 1, max = 4 } or as in { choices = [1, 4] }.")
        return table

    @model_validator(mode="after")
    def _can_be_drawn_from(self) -> "RangeTable":
        if self.choices is not None:
            return self
        if self.min is None or self.max is None or self.min >= self.max:
            raise ValueError("needs a min and a larger max. One fixed value goes under [settings].")
        if self.log and (self.min <= 0 or self.step):
            raise ValueError("has log = true, which needs a min above 0 and no step.")
        return self


class SearchTable(Table, frozen=True):
    trials: Count | None = None
    runs: Count | None = None
    gpu_hours: Positive | None = None
    screen: float | None = None
    also_scale: list[str] = Field(default_factory=list)
    finalists: Count | None = None
    parallel: Count | None = None
    from_runs: list[Text] = Field(default_factory=list)

    @field_validator("screen")
    @classmethod
    def _is_a_share(cls, share: float) -> float:
        if not 0 < share < 1:
            raise ValueError(f"is a share of the full run, above 0 and below 1, not {share:g}. A quarter is 0.25.")
        return share

    @field_validator("from_runs", mode="before")
    @classmethod
    def _one_or_several(cls, paths: object) -> object:
        return [paths] if isinstance(paths, str) else paths


class DesignTable(Table, frozen=True):
    rows: Count | None = None
    mirror: bool = False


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
    grid: dict[str, list[Setting]] = Field(default_factory=dict)
    ranges: dict[str, RangeTable] = Field(default_factory=dict)
    search: SearchTable = SearchTable()
    parts: dict[str, Part] = Field(default_factory=dict)
    design: DesignTable = DesignTable()
    slurm: Resources = Resources()

    @field_validator("format_version")
    @classmethod
    def _is_ours(cls, version: int) -> int:
        if not 1 <= version <= FORMAT_VERSION:  # No ValueError, so that it outranks complaints about its keys.
            raise UserError(f"format_version is {version}; this golf reads 1 to {FORMAT_VERSION}.")
        return version

    @field_validator("slurm", mode="before")
    @classmethod
    def _as_resources(cls, table: object) -> Resources:
        if isinstance(table, dict) and type(table.get("time")) is int:  # Minutes, as for Slurm.
            table = table | {"time": str(table["time"])}
        return Resources(**dict(SlurmTable.model_validate(table)))


def _keys_of(table: Sequence[str]) -> Collection[str]:
    match table:
        case []:
            return SpecFile.model_fields
        case ["slurm"]:
            return SLURM_KEYS
        case ["search"]:
            return SearchTable.model_fields
        case ["design"]:
            return DesignTable.model_fields
        case ["ranges", _]:
            return RangeTable.model_fields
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
    if key.isupper() and table == ["search"]:
        return f"search.{key} is a setting. Put it under [grid] or [ranges]."
    if not table and key in SearchTable.model_fields:
        return f"{key} belongs under [search]."
    if not table and key in DesignTable.model_fields:
        return f"{key} belongs under [design]."
    close = difflib.get_close_matches(OPTUNAS_WORDS.get(key, key.lower()), known, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The keys there are: {', '.join(known)}."
    return f"unknown key {'.'.join(place)}. {hint}"


def first_slip(error: ValidationError) -> str:
    slip = error.errors()[0]
    place = [str(part) for part in slip["loc"] if part != "[key]"]
    if slip["type"] in UNKNOWN_KEY:
        return _unknown_key(place)
    if slip["type"] in KINDS:
        return f"{'.'.join(place)} must be {KINDS[slip['type']]}, not {slip['input']!r}."
    return f"{'.'.join(place)} {slip['msg'].removeprefix('Value error, ')}"
