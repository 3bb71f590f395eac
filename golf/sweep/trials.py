"""The trials that a search has chosen, and the runs that each stands for."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path

from pydantic import BaseModel

from golf.errors import UserError, user_errors
from golf.files import write_whole
from golf.script.frozen import LIBRARY_VARIABLES, Script, as_variable
from golf.sweep.repeats import Repeat, starts_from_a_file
from golf.sweep.runs import Run, checked_config
from golf.sweep.screening import shortened
from golf.sweep.space import VARIANT, Axis, Choices, Point, corners
from golf.sweep.spec import Spec, Variant

LEDGER_VERSION = 1


@dataclass(frozen=True)
class Trial:
    name: str
    knobs: Point


class Ledger(BaseModel, extra="forbid"):
    """search.json. A trial enters it before it runs. All else that a search knows is read from the runs' own files."""

    format_version: int
    trials: list[Trial]


def _read_ledger(path: Path) -> list[Trial]:
    if not path.exists():
        return []
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] != LEDGER_VERSION:
            raise UserError(f"{path} has format {content['format_version']}. Update golf to read it.")
        return Ledger.model_validate(content).trials
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Restore it, or start afresh with --out-dir.") from None


def _typed(name: str, axis: Axis, config: object) -> Axis:
    """A range takes whole numbers if its knob does."""
    if isinstance(axis, Choices):
        return axis
    usual = 0 if LIBRARY_VARIABLES.fullmatch(name) else 0.0  # Those are counts. Any other is refused later, by name.
    kind = type(getattr(config, name.lower(), usual))
    if kind not in (int, float):
        raise UserError(f"{name} is not a number. Write its range as {{ choices = [...] }}.")
    if kind is int and any(number % 1 for number in (axis.low, axis.high, axis.step or 1)):
        raise UserError(f"{name} takes whole numbers, so the min, max and step of its range must be whole.")
    return replace(axis, whole=kind is int)


class Trials:
    """The baseline, which is the spec's first variant as it stands, and the trials chosen so far."""

    def __init__(self, spec: Spec, script: Script, repeats: Sequence[Repeat]) -> None:
        self.spec = spec
        self.script = script
        self.repeats = repeats
        self.path = spec.out_dir / "search.json"
        self.baseline = Trial(spec.variants[0].name, {})
        config = checked_config(self.full_runs(self.baseline)[0], script)
        self.space = {name: _typed(name, axis, config) for name, axis in spec.space.items()}
        self.first_runs: dict[str, Run] = {}
        self.chosen: list[Trial] = []
        self.identities: set[str] = set()
        self.first_run(self.baseline)  # A slip in the screening shows here.
        self._check_space()

    def __iter__(self) -> Iterator[Trial]:
        return iter([self.baseline, *self.chosen])

    def load(self) -> None:
        self.chosen = _read_ledger(self.path)
        names = [variant.name for variant in self.spec.variants]
        for trial in self.chosen:
            if trial.knobs.keys() != self.space.keys() or trial.knobs.get(VARIANT, names[0]) not in names:
                raise UserError(f"{self.path} is of a search over other knobs or variants. Give another --out-dir.")
        # Under START_FROM the saved model supplies the baseline's settings, so they cannot be told from here.
        known = self.chosen if starts_from_a_file(self.spec) else self
        self.identities = {self._identity(trial.knobs) for trial in known if not self.refusal(trial.knobs)}

    def add(self, point: Point) -> Trial:
        self.chosen.append(Trial(f"trial{len(self.chosen) + 1}", point))
        self.identities.add(self._identity(point))
        return self.chosen[-1]

    def save(self) -> None:
        content = {"format_version": LEDGER_VERSION, "trials": [asdict(trial) for trial in self.chosen]}
        write_whole(self.path, json.dumps(content, indent=1).encode() + b"\n")

    def _variant(self, trial: Trial, repeat: Repeat) -> Variant:
        knobs = dict(trial.knobs)
        name = knobs.pop(VARIANT, self.baseline.name)
        base = next(variant for variant in self.spec.variants if variant.name == name)
        return Variant(trial.name, repeat.settings | base.settings | knobs, base.gates)

    def full_runs(self, trial: Trial) -> list[Run]:
        return [Run(self._variant(trial, each), each.seed, self.spec.out_dir, each.suffix) for each in self.repeats]

    def first_run(self, trial: Trial) -> Run:
        """The one that decides whether it gets more. Screened ones lie apart, so that no tool mixes the lengths."""
        if trial.name not in self.first_runs:
            run = self.full_runs(trial)[0]
            if share := self.spec.search.screen:
                variant = shortened(run.variant, self.script, share, self.spec.search.also_scale)
                run = replace(run, variant=variant, out_dir=run.out_dir / "screen")
            self.first_runs[trial.name] = run
        return self.first_runs[trial.name]

    def later_runs(self, trial: Trial) -> list[Run]:
        """Those that a finalist gets besides its first."""
        return self.full_runs(trial)[0 if self.spec.search.screen else 1 :]

    def point(self, trial: Trial) -> Point:
        """Its value of each searched knob. The baseline's are those that its run turned out to use."""
        if trial.knobs:
            return trial.knobs
        run = self.full_runs(trial)[0]
        config = (run.result() or {}).get("config") or vars(self.script.config(run.settings))
        values = {**os.environ, **{name.upper(): as_variable(value) for name, value in config.items()}}
        values |= run.settings | {VARIANT: trial.name}
        return {name: values[name] for name in self.space if name in values}

    def _identity(self, point: Point) -> str:
        """Equal for two points that would make the same run."""
        settings = self._variant(Trial("", point), self.repeats[0]).settings
        config = self.script.config(settings)
        libraries = sorted(item for item in settings.items() if LIBRARY_VARIABLES.fullmatch(item[0]))
        return repr([*(getattr(config, knob.name) for knob in fields(config)), libraries])

    def refusal(self, point: Point) -> str:
        """What the script has against these settings, or ""."""
        try:
            self._identity(point)
        except user_errors() as error:
            return str(error)
        return ""

    def is_new(self, point: Point) -> bool:
        return not self.refusal(point) and self._identity(point) not in self.identities

    def _check_space(self) -> None:
        """Some mixes may be refused, as heads that do not divide a width are. A value that fits none is a slip."""
        for name, axis in self.space.items():
            for value in axis.corners:
                self._need_one_of(corners({**self.space, name: Choices((value,))}))

    def _need_one_of(self, points: Iterator[Point]) -> None:
        refusal = self.refusal(next(points))
        if refusal and all(map(self.refusal, points)):
            raise UserError(f"[{'ranges' if self.spec.drawn else 'grid'}]: {refusal}")
