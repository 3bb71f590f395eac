"""Run a spec's variants over its seeds, here or through Slurm, and check each run against the spec's gates.

Finished runs are skipped and stopped ones go on, so the same command is safe to repeat.
The exit status is 0 only if every run finished within its limits and its gates.

  golf sweep examples/record.toml
  golf sweep examples/proxy.toml DATA_PATH=data/datasets/mine --only baseline --seeds 42
"""

import argparse
import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from golf.console import add_json_flag, format_table, print_json
from golf.errors import UserError, user_errors
from golf.launch.slurm import Job, queued_jobs
from golf.launch.spec import Spec, Variant, checked_seeds, read_spec, refuse_owned
from golf.runs.logs import BOOKKEEPING
from golf.script.frozen import Script, as_variable, parse_settings

POLL_SECONDS = 10
AUTOMATIC = {("vocab_size", 0), ("micro_batch_tokens", 0), ("attention", "auto")}


@dataclass(frozen=True)
class Run:
    variant: Variant
    seed: int
    out_dir: Path

    @property
    def run_id(self) -> str:
        return f"{self.variant.name}_seed{self.seed}"

    @property
    def settings(self) -> dict[str, str]:
        own = {"SEED": str(self.seed), "OUT_DIR": str(self.out_dir), "RUN_ID": self.run_id, "RESUME": "1"}
        return self.variant.settings | own

    def result(self) -> dict[str, Any] | None:
        path = self.out_dir / self.run_id / "result.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else None
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}). Delete it, and the run is scored again.") from None


def _say(message: str) -> None:
    print(f"sweep: {message}", file=sys.stderr, flush=True)


def _changes(run: Run, result: dict[str, Any], config: Any) -> Iterator[str]:
    """The settings in which a finished run differs from the one that would start now."""
    for knob in fields(config):
        name, asked, used = knob.name, getattr(config, knob.name), result.get("config", {}).get(knob.name)
        if name in ("data_path", "tokenizer_path"):
            differs = asked and Path(asked).resolve() != Path(str(used)).resolve()
        elif knob.metadata.get("scope") == "local" or config.start_from or name == "vocab_size":
            # The run settles these from its machine, saved model and tokenizer. Only a stated one can be compared.
            stated = name.upper() in run.settings and (name, asked) not in AUTOMATIC
            differs = stated and not BOOKKEEPING.fullmatch(name) and as_variable(asked) != as_variable(used)
        else:
            differs = as_variable(asked) != as_variable(used)
        if differs:
            yield name.upper()


def _check(run: Run, script: Script, allow_stale: bool) -> None:
    """Skipping a run made with other code or settings would report its score for these."""
    try:
        config = script.config(run.settings)
    except user_errors() as error:
        raise UserError(f"variant {run.variant.name}: {error}") from None
    if (result := run.result()) is None:
        return
    sha256 = hashlib.sha256(script.code(run.out_dir)).hexdigest()
    edited = result.get("environment", {}).get("code_sha256") != sha256
    if changed := [*_changes(run, result, config), *(["the script"] if edited else [])]:
        message = f"{', '.join(changed)} changed since {run.out_dir / run.run_id} finished"
        if not allow_stale:
            raise UserError(f"{message}. Start afresh with --out-dir, or keep its result with --allow-stale.")
        _say(message)


def _launcher(processes: int) -> list[str]:
    from golf.launch import start  # It loads torch, which --help and a slip in the spec should not wait for.

    return start.launcher({"NPROC_PER_NODE": str(processes or "")}, start.count_gpus(os.environ))


def _launch(command: Sequence[str], settings: dict[str, str]) -> None:
    """Passes a stop on to the run and waits while it saves; subprocess.run would kill it."""
    stopped = []

    def stop(number: int, frame: object) -> None:
        stopped.append(number)
        child.terminate()

    # In a session of its own, so that Ctrl-C reaches it once, through here. Its output must not mix with --json's.
    child = subprocess.Popen(command, env=os.environ | settings, stdout=2, start_new_session=True)
    watched = [
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) != signal.SIG_IGN
    ]
    previous = {number: signal.signal(number, stop) for number in watched}
    try:
        child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if stopped:
        _say("stopped; the same command goes on from here")
        raise KeyboardInterrupt


def _run_here(runs: Sequence[Run], spec: Spec, script: Script) -> None:
    command = [*_launcher(spec.processes), str(script.frozen_path(spec.out_dir))]
    script.freeze(spec.out_dir)
    for index, run in enumerate(runs, 1):
        _say(f"{run.run_id} ({index} of {len(runs)})")
        _launch(command, run.settings)


def _jobs(runs: Sequence[Run], spec: Spec, script: Script) -> list[Job]:
    return [Job(script, spec.slurm, spec.out_dir, run.run_id, run.settings) for run in runs]


def _run_on_slurm(jobs: Sequence[Job]) -> None:
    queued = queued_jobs()
    for job in jobs:
        _say(f"{job.run_id} is job {queued.get(job.name) or job.submit()}, writing to {job.output}")
    _say("waiting; Ctrl-C leaves the jobs running, and the same command waits again")
    while {job.name for job in jobs} & queued_jobs().keys():
        time.sleep(POLL_SECONDS)


def breaches(result: dict[str, Any], variant: Variant) -> Iterator[str]:
    yield from (f"over the {limit} limit" for limit, held in result.get("verdict", {}).items() if not held)
    for figure, gate in variant.gates.items():
        value = result.get(figure)
        if not isinstance(value, int | float):
            yield f"{figure} was not measured"
        elif not gate.min <= value <= gate.max:
            yield f"{figure} {value:.10g} is " + (f"below {gate.min}" if value < gate.min else f"above {gate.max}")


def _outcome(run: Run) -> dict[str, Any]:
    result = run.result()
    broken = list(breaches(result, run.variant)) if result else []
    figures = dict.fromkeys(("val_bpb", "steps", "tokens_per_second", "bytes_total", *run.variant.gates))
    return {
        "run": str(run.out_dir / run.run_id),
        "variant": run.variant.name,
        "seed": run.seed,
        "status": "unfinished" if result is None else "failed" if broken else "passed",
        "breaches": broken,
        **{figure: (result or {}).get(figure) for figure in figures},
    }


def _row(outcome: dict[str, Any]) -> list[object]:
    forms = {"val_bpb": ".5f", "steps": "d", "tokens_per_second": ",.0f", "bytes_total": ","}
    cells = [None if outcome[figure] is None else format(outcome[figure], form) for figure, form in forms.items()]
    return [outcome["run"], *cells, ": ".join(filter(None, [outcome["status"], "; ".join(outcome["breaches"])]))]


def _report(runs: Sequence[Run], as_json: bool) -> int:
    outcomes = [_outcome(run) for run in runs]
    passed = all(outcome["status"] == "passed" for outcome in outcomes)
    if as_json:
        print_json({"passed": passed, "runs": outcomes})
    else:
        print(format_table(["run", "val_bpb", "steps", "tokens/s", "bytes", "status"], map(_row, outcomes)))
    return 0 if passed else 1


def _print_plan(runs: Sequence[Run], spec: Spec, script: Script, args: argparse.Namespace) -> None:
    if args.json:
        print_json({"runs": [{"settings": run.settings, "finished": run.result() is not None} for run in runs]})
        return
    for run, job in zip(runs, _jobs(runs, spec, script)):
        variables = [f"{name}={shlex.quote(value)}" for name, value in run.settings.items()]
        command = (
            job.text()
            if args.slurm
            else " ".join([*variables, shlex.join([*_launcher(spec.processes), str(script.path)])])
        )
        print(f"# {run.run_id} is finished" if run.result() else command)


def _overridden(spec: Spec, args: argparse.Namespace) -> Spec:
    names = [variant.name for variant in spec.variants]
    if unknown := [name for name in args.only or () if name not in names]:
        raise UserError(f"{args.spec} has no variant {unknown[0]}. --only takes: {', '.join(names)}")
    settings = parse_settings(args.settings)
    refuse_owned(settings)
    variants = [replace(v, settings=v.settings | settings) for v in spec.variants if v.name in (args.only or names)]
    seeds = checked_seeds(args.seeds or spec.seeds)
    return replace(spec, variants=variants, seeds=seeds, out_dir=args.out_dir or spec.out_dir)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", type=Path, metavar="SPEC", help="a TOML file, such as those in examples/")
    parser.add_argument(
        "settings", nargs="*", default=[], metavar="NAME=VALUE", help="settings that outrank the spec's"
    )
    parser.add_argument("--only", action="append", metavar="VARIANT", help="run this variant; may be repeated")
    parser.add_argument("--seeds", nargs="+", type=int, metavar="N", help="in place of the spec's")
    parser.add_argument("--out-dir", type=Path, metavar="FOLDER", help="in place of the spec's")
    parser.add_argument("--slurm", action="store_true", help="submit each run as the spec's [slurm] says, and wait")
    parser.add_argument("--allow-stale", action="store_true", help="keep runs finished with other code or settings")
    parser.add_argument("--dry-run", action="store_true", help="check the spec and print what would run")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    spec = _overridden(read_spec(args.spec), args)
    script = Script(spec.script, spec.pack)
    # Seed by seed, so that a sweep cut short has something to compare.
    runs = [Run(variant, seed, spec.out_dir) for seed in spec.seeds for variant in spec.variants]
    for each in runs:
        _check(each, script, args.allow_stale)
    if args.dry_run:
        _print_plan(runs, spec, script, args)
        return 0
    pending = [each for each in runs if each.result() is None]
    if pending and args.slurm:
        _run_on_slurm(_jobs(pending, spec, script))
    elif pending:
        _run_here(pending, spec, script)
    return _report(runs, args.json)
