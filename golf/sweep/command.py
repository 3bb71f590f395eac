"""Run a spec's variants over its seeds, measure its [parts], or search its [grid] or [ranges], here or through Slurm.

Finished runs are skipped and stopped ones go on, so the same command is safe to repeat.
The exit status is 0 only if every run finished within its limits and its gates; for a search, if it has a winner.

  golf sweep examples/search.toml
  golf sweep examples/ablate.toml --dry-run
  golf sweep examples/proxy.toml DATA_PATH=data/datasets/mine --only baseline --seeds 42
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from golf.console import add_json_flag, print_json
from golf.errors import UserError
from golf.factorial.design import Design
from golf.launch.slurm import with_home
from golf.paths import user_path
from golf.script.frozen import Script, parse_settings
from golf.sweep.conclusion import report_search
from golf.sweep.factorial import Factorial
from golf.sweep.progress import Progress, say
from golf.sweep.repeats import finished_runs, own_script, repeats_of
from golf.sweep.report import report_runs
from golf.sweep.runners import Here, OnSlurm, Runner
from golf.sweep.runs import Json, Run, staleness
from golf.sweep.search import Search
from golf.sweep.spec import Spec, checked_seeds, out_folder, read_spec, refuse_owned
from golf.sweep.trials import Trials


def _refuse_for_a_search(spec: Spec, settings: dict[str, str], args: argparse.Namespace) -> None:
    if args.only:
        raise UserError("a search chooses its own runs, so --only does not apply. Edit the spec instead.")
    if args.seeds and spec.search.from_runs:
        raise UserError("the runs in search.from_runs take the place of seeds, so --seeds does not apply.")
    for name in spec.space.keys() & settings:
        raise UserError(f"{args.spec} searches {name}. To fix its value, take it out of the search.")


def _refuse_for_a_design(design: Design, settings: dict[str, str], args: argparse.Namespace) -> None:
    if args.only:
        raise UserError("each effect needs all rows of a design, so --only does not apply. Edit [parts] instead.")
    for part, own in design.parts.items():
        for name in own.keys() & settings:
            raise UserError(f"parts.{part} sets {name}. Its value while that part is off goes under [settings].")


def _overridden(spec: Spec, args: argparse.Namespace) -> Spec:
    settings = with_home(parse_settings(args.settings))
    refuse_owned(settings)
    if spec.space:
        _refuse_for_a_search(spec, settings, args)
    if spec.design:
        _refuse_for_a_design(spec.design, settings, args)
    names = [variant.name for variant in spec.variants]
    if unknown := [name for name in args.only or () if name not in names]:
        raise UserError(f"{args.spec} has no variant {unknown[0]}. --only takes: {', '.join(names)}")
    variants = [replace(v, settings=v.settings | settings) for v in spec.variants if v.name in (args.only or names)]
    seeds = checked_seeds(args.seeds) if args.seeds else spec.seeds
    return replace(spec, variants=variants, seeds=seeds, out_dir=args.out_dir or spec.out_dir)


def _script(spec: Spec, finished: Sequence[Path]) -> Script:
    if finished and not spec.script:
        return Script(own_script(finished), packed=False)  # It is as it ran, packed or not.
    return Script(spec.script, spec.pack)


def _check(runs: Sequence[Run], runner: Runner, allow_stale: bool) -> None:
    for message in filter(None, (staleness(run, runner.script) for run in runs)):
        if not allow_stale:
            raise UserError(f"{message}. Start afresh with --out-dir, or keep its result with --allow-stale.")
        say(message)
    if unpriced := {run.variant.name for run in runs if run.result() is None and runner.pricing.will_estimate(run)}:
        say(f"tests/h100/estimate will give EMULATE_STEP_MS to {len(unpriced)} variant(s), each when its turn comes")


def _print_plan(runs: Sequence[Run], runner: Runner, as_json: bool, about: Json | None = None) -> None:
    if as_json:
        planned = [{"settings": run.settings, "finished": run.result() is not None} for run in runs]
        print_json({**(about or {}), "runs": planned})
        return
    for run in runs:
        print(f"# {run.run_id} is finished" if run.result() else runner.command(run))


def _complete(runs: Sequence[Run], runner: Runner) -> None:
    pending = [run for run in runs if run.result() is None]
    if finished := len(runs) - len(pending):
        say(f"resuming the sweep in {runner.spec.out_dir} (runs finished: {finished} of {len(runs)})")
    notes = [
        ", ".join(filter(None, [f"{number} of {len(pending)}", run.note])) for number, run in enumerate(pending, 1)
    ]
    runner.complete(replace(run, note=note) for run, note in zip(pending, notes))


def _sweep(spec: Spec, runner: Runner, args: argparse.Namespace) -> bool:
    # Seed by seed, so that a sweep cut short has something to compare.
    runs = [Run(variant, seed, spec.out_dir) for seed in spec.seeds for variant in spec.variants]
    _check(runs, runner, args.allow_stale)
    if args.dry_run:
        _print_plan(runs, runner, args.json)
        return True
    _complete(runs, runner)
    return report_runs(runs, args.json)


def _factorial(factorial: Factorial, runner: Runner, args: argparse.Namespace) -> bool:
    runs = list(factorial.runs.values())
    _check(runs, runner, args.allow_stale)
    factorial.announce()
    if args.dry_run:
        _print_plan(runs, runner, args.json, factorial.as_json())
        return True
    factorial.design.save(factorial.spec.out_dir)
    _complete(runs, runner)
    return factorial.report(args.json)


def _search(search: Search, runner: Runner, args: argparse.Namespace) -> bool:
    _check(search.runs(), runner, args.allow_stale)
    if args.dry_run:
        _print_plan(search.preview(), runner, args.json)
        return True
    search.complete(runner)
    return report_search(search, args.json)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", type=user_path, metavar="SPEC", help="a TOML file, such as those in examples/")
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="NAME=VALUE", help="settings that outrank the spec's"
    )
    parser.add_argument("--only", action="append", metavar="VARIANT", help="run this variant; may be repeated")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="in place of the spec's")
    parser.add_argument("--out-dir", type=out_folder, metavar="FOLDER", help="in place of the spec's")
    parser.add_argument("--slurm", action="store_true", help="submit each run as the spec's [slurm] says, and wait")
    parser.add_argument("--allow-stale", action="store_true", help="keep runs finished with other code or settings")
    parser.add_argument("--retry-failed", action="store_true", help="start a search's crashed runs again")
    parser.add_argument("--verbose", action="store_true", help="show all that each run prints, unless on Slurm")
    parser.add_argument("--dry-run", action="store_true", help="check the spec and print what would run")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    spec = _overridden(read_spec(args.spec), args)
    finished = finished_runs(spec.search.from_runs, spec.out_dir)
    script = _script(spec, finished)
    runner = OnSlurm(spec, script, Progress(False)) if args.slurm else Here(spec, script, Progress(args.verbose))
    if spec.space:
        trials = Trials(spec, script, repeats_of(spec, script, finished))
        passed = _search(Search(trials, args.retry_failed), runner, args)
    elif spec.design:
        passed = _factorial(Factorial(spec, spec.design, script), runner, args)
    else:
        passed = _sweep(spec, runner, args)
    return 0 if passed else 1
