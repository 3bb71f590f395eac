"""What a search repeats a trial over: seeds to train, or finished runs whose models are scored again."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from golf.errors import UserError
from golf.script.frozen import Script
from golf.script.rescoring import knob_scopes, rescoring_settings
from golf.sweep.runs import read_result
from golf.sweep.space import VARIANT
from golf.sweep.spec import Spec


@dataclass(frozen=True)
class Repeat:
    seed: int
    suffix: str = ""
    settings: dict[str, str] = field(default_factory=dict)


def _folders_at(path: Path) -> list[Path]:
    """A run may be named by its log, by a file in its folder, by that folder, or by the one above."""
    if path.is_file():
        return [path.with_suffix("") if path.suffix == ".txt" else path.parent]
    return [path, *sorted(path.glob("*"))]


def _runs_at(pattern: str, out_dir: Path) -> list[Path]:
    expanded = os.path.expanduser(pattern)
    paths = [Path(path) for path in ([expanded] if os.path.exists(expanded) else sorted(glob.glob(expanded)))]
    folders = [folder.resolve() for path in paths for folder in _folders_at(path)]
    folders = [folder for folder in folders if folder.parent != out_dir.resolve()]  # Those are this search's own.
    folders = [folder for folder in folders if (folder / "model.bin").is_file() and read_result(folder)]
    if not folders:
        raise UserError(f"search.from_runs: {pattern} names no finished run with a model.bin outside {out_dir}.")
    return folders


def finished_runs(patterns: Sequence[str], out_dir: Path) -> list[Path]:
    folders = list(dict.fromkeys(folder for pattern in patterns for folder in _runs_at(pattern, out_dir)))
    names = [folder.name for folder in folders]
    if twice := [name for name in names if names.count(name) > 1]:
        raise UserError(f"search.from_runs has two runs called {twice[0]}. Search them in separate specs.")
    return folders


def own_script(folders: Sequence[Path]) -> Path:
    """The script that trained the runs has their forward pass, and the size that their models were fitted beside."""
    scripts = [folder / "train_gpt.py" for folder in folders]
    if not all(map(Path.is_file, scripts)) or len({script.read_bytes() for script in scripts}) > 1:
        raise UserError('the runs in search.from_runs do not hold one train_gpt.py. Name one, as in script = "...".')
    return scripts[0]


def _rescoring(folder: Path, spec: Spec, script: Script) -> Repeat:
    settings = rescoring_settings(folder, read_result(folder) or {}, script.config)
    if any("DATA_PATH" in names for names in (os.environ, *(variant.settings for variant in spec.variants))):
        settings.pop("DATA_PATH", None)
        settings.pop("TOKENIZER_PATH", None)
    if precision := os.environ.get("COMPUTE_DTYPE"):
        settings["COMPUTE_DTYPE"] = precision
    return Repeat(int(settings.pop("SEED", 0)), folder.name, settings)


def repeats_of(spec: Spec, script: Script, finished: Sequence[Path]) -> list[Repeat]:
    scopes = knob_scopes(script.module.Config)
    searched = {name: scopes.get(name, "local") for name in spec.space if name != VARIANT}
    if finished:
        if trained := [name for name, scope in searched.items() if scope not in ("evaluation", "local")]:
            raise UserError(f"{trained[0]} cannot change a finished model. Search it without search.from_runs.")
        return [_rescoring(folder, spec, script) for folder in finished]
    if set(searched.values()) == {"evaluation"} and VARIANT not in spec.space and not starts_from_a_file(spec):
        raise UserError(
            f"every trial would train the same model, since training does not read {', '.join(searched)}. "
            'Train it once, and in place of seeds name those runs under [search], as in from_runs = ["logs/record"].'
        )
    return [Repeat(seed) for seed in spec.seeds]


def starts_from_a_file(spec: Spec) -> bool:
    return any(variant.settings.get("START_FROM") for variant in spec.variants)
