"""Submit a run as a Slurm job that saves before its time limit and requeues itself until the run is finished.

  golf slurm --nodes 2 --partition gpu --time 4:00:00 RUN_ID=long MAX_WALLCLOCK_SECONDS=36000

The job runs a copy of the script as it is now, in this folder, with this Python and this shell's variables.
Submit the same command again to go on with a run that has stopped.
"""

import argparse
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from golf.console import add_json_flag, print_json
from golf.errors import UserError
from golf.files import write_whole
from golf.launch.prices import prices_for
from golf.paths import user_path
from golf.script.frozen import Script, parse_settings

SAVE_SECONDS = 30  # What torchrun gives its workers after SIGTERM.
EARLY_SECONDS = 60  # Slurm may send its warning this much sooner than asked.
CPUS_PER_GPU = 4
PATH_SETTING = re.compile(r"\w+_(PATH|DIR)|START_FROM")

# The warning goes to this shell alone (B:), since SIGUSR1 would kill torchrun and leave its workers running.
# torchrun reports a saved run as a failure, so result.json and the traps tell the cases apart, not its status.
# golf/sweep/output.py reads the lines on the start, the time used and a failure.
BODY = """
trap 'warned=1; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'ended=1' TERM  # Cancelled, or pre-empted and requeued by Slurm: stay until the run has saved.
warned= ended= restarts=${SLURM_RESTART_COUNT:-0}
echo "golf: job $SLURM_JOB_ID starts on $SLURM_JOB_NODELIST, after $restarts requeues"
trap 'echo "golf: used $SECONDS seconds in $((SLURM_JOB_NUM_NODES * processes)) processes"' EXIT

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(scontrol show node "$head" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
launch='exec "$0" -m torch.distributed.run --node-rank="$SLURM_NODEID" "$@"'
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait=120 bash -c "$launch" "$python" \\
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$processes" \\
    --master-addr="${address:-$head}" --master-port=$((20000 + SLURM_JOB_ID % 10000)) "$script" &
step=$!
wait "$step"; status=$?
while kill -0 "$step" 2>/dev/null; do wait "$step"; status=$?; done  # A trap cuts `wait` short.

if [ -f "$OUT_DIR/$RUN_ID/result.json" ]; then
    echo "golf: the run is finished"
    [ -n "$warned" ] && exit 0
    exit "$status"
elif [ -n "$ended" ]; then
    echo "golf: Slurm ended the job"
elif [ -z "$warned" ] && [ "$status" != 0 ]; then
    echo "golf: the run failed with status $status and is not requeued"
elif [ "$restarts" -ge "$max_requeues" ]; then
    echo "golf: not finished after $restarts requeues; submit it again to go on"
else
    echo "golf: the run is paused; requeueing"
    scontrol requeue "$SLURM_JOB_ID" && exit 0
fi
exit 1
"""


def _option(default: Any, metavar: str, text: str) -> Any:
    return field(default=default, metadata={"metavar": metavar, "help": text})


@dataclass(frozen=True)
class Resources:
    """The flags of `golf slurm`, and the keys of a sweep's [slurm] table."""

    nodes: int = _option(1, "N", "machines")
    gpus_per_node: int = _option(8, "N", "0 runs on the CPU")
    processes_per_node: int = _option(0, "N", "0 is one for each GPU, or one on the CPU")
    cpus_per_node: int = _option(0, "N", f"0 is {CPUS_PER_GPU} for each GPU, or one for each process on the CPU")
    partition: str = _option("", "NAME", "Slurm's partition")
    account: str = _option("", "NAME", "the account to charge")
    time: str = _option("1:00:00", "LIMIT", "of each stint, in Slurm's forms: 90, 1:30:00, 2-12")
    warn_seconds: int = _option(120, "N", "save this long before the limit")
    max_requeues: int = _option(20, "N", "give up after this many")
    sbatch: Sequence[str] = ()

    def __post_init__(self) -> None:
        least = {"nodes": 1, "warn_seconds": SAVE_SECONDS}
        for name, value in vars(self).items():
            if isinstance(value, int) and value < least.get(name, 0):
                raise UserError(f"{name.replace('_', '-')} is {value}; it must be at least {least.get(name, 0)}.")
        if self.warn_seconds > 65535 or limit_seconds(self.time) <= self.warn_seconds + EARLY_SECONDS:
            raise UserError(
                f"a time limit of {self.time} leaves no time to train: Slurm warns up to {EARLY_SECONDS} s before "
                f"warn-seconds ({self.warn_seconds}, at most 65535). Raise the limit or lower warn-seconds."
            )
        for option in self.sbatch:
            if not re.fullmatch(r"--[a-z][a-z-]*(=.*)?", option):
                raise UserError(f"{option!r} is not a long option of sbatch. Write it as in --sbatch=--mem=0.")

    @property
    def processes(self) -> int:
        return self.processes_per_node or self.gpus_per_node or 1


def limit_seconds(limit: str) -> int:
    """Slurm reads M, M:S and H:M:S, and after `D-` it reads H, H:M and H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit, re.ASCII)
    if not match:
        raise UserError(f"{limit!r} is not a time limit. Write minutes (90), H:MM:SS (1:30:00) or days-hours (2-12).")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units))


def with_home(settings: Mapping[str, str]) -> dict[str, str]:
    """With `~` expanded in those that are paths, which no shell does in a file or in quotes."""
    paths = filter(PATH_SETTING.fullmatch, settings)
    return {**settings, **{name: os.path.expanduser(settings[name]) for name in paths}}


def refuse_stopping(config: Any) -> None:
    """A job would be requeued, and a sweep's run counted as failed, for want of a result."""
    if getattr(config, "stop_after", "") == "train":
        raise UserError(
            "STOP_AFTER=train leaves no score, which is what ends a job or a sweep's run. Unset it, or use ./run.sh."
        )


def output_path(out_dir: Path, run_id: str) -> Path:
    return out_dir.resolve() / ".slurm" / f"{run_id}.out"


def _directive(name: str, value: object) -> str:
    """sbatch reads these lines itself, and knows quotes but no way to escape one."""
    text = str(value)
    if re.search(r'["\\\x00-\x1f]', text):
        raise UserError(f"sbatch cannot take {text!r} for --{name}. Use no double quote, backslash or line break.")
    return f"#SBATCH --{name}={text}" if re.fullmatch(r"[\w@:./,%=+-]+", text) else f'#SBATCH --{name}="{text}"'


def call_slurm(program: str, *words: str, without: Collection[str] = ()) -> str:
    """Runs it with this shell's variables, less those in `without`."""
    if not shutil.which(program):
        raise UserError(f"{program} is not on PATH. Run this on a Slurm login node, or use --dry-run.")
    env = {name: value for name, value in os.environ.items() if name not in without}
    done = subprocess.run([program, *words], capture_output=True, text=True, env=env)
    if done.returncode:
        raise UserError(f"{program} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def queued_jobs() -> dict[str, str]:
    """This user's waiting and running jobs: name to id."""
    filters = [name for name in os.environ if name.startswith("SQUEUE_")]
    words = ["--noheader", "--all", f"--user={os.getuid()}", "--format=%i %j"]
    lines = call_slurm("squeue", *words, without=filters).splitlines()
    return {name: job_id for job_id, _, name in (line.strip().partition(" ") for line in lines)}


@dataclass(frozen=True)
class Job:
    script: Script
    resources: Resources
    out_dir: Path
    run_id: str
    settings: Mapping[str, str]

    @property
    def folder(self) -> Path:
        return self.out_dir.resolve() / self.run_id

    @property
    def name(self) -> str:
        """One name to a run's folder: two experiments may share a RUN_ID."""
        return (
            f"{re.sub(r'[^A-Za-z0-9_.-]', '_', self.run_id)[:64]}-{hashlib.sha256(bytes(self.folder)).hexdigest()[:6]}"
        )

    @property
    def output(self) -> Path:
        return output_path(self.out_dir, self.run_id)

    def _directives(self) -> list[str]:
        asked = self.resources
        options = {
            "job-name": self.name,
            "nodes": asked.nodes,
            "ntasks-per-node": 1,
            "gpus-per-node": asked.gpus_per_node,
            "cpus-per-task": asked.cpus_per_node or CPUS_PER_GPU * asked.gpus_per_node or asked.processes,
            "partition": asked.partition,
            "account": asked.account,
            "time": asked.time,
            "signal": f"B:USR1@{asked.warn_seconds}",
            "dependency": "singleton",  # Two submissions in the same instant both pass the look at the queue.
            "chdir": Path.cwd(),
            "output": str(self.output).replace("%", "%%"),
            "open-mode": "append",
            "export": "ALL",
        }
        extras = [option[2:].partition("=") for option in asked.sbatch]
        lines = [_directive(name, value) for name, value in options.items() if value] + ["#SBATCH --requeue"]
        return lines + [_directive(name, value) if value else f"#SBATCH --{name}" for name, _, value in extras]

    def text(self) -> str:
        exported = {**self.settings, "OUT_DIR": str(self.out_dir), "RUN_ID": self.run_id, "RESUME": "1"}
        local = {
            "python": sys.executable,
            "script": self.script.frozen_path(self.out_dir),
            "processes": self.resources.processes,
            "max_requeues": self.resources.max_requeues,
        }
        exports = [f"export {name}={shlex.quote(value)}" for name, value in exported.items()]
        variables = [f"{name}={shlex.quote(str(value))}" for name, value in local.items()]
        return "\n".join(["#!/bin/bash", *self._directives(), "", *exports, *variables, BODY])

    def submit(self) -> str:
        """The job's id."""
        text, path = self.text(), self.output.with_suffix(".sh")
        if job_id := queued_jobs().get(self.name):
            raise UserError(f"run {self.run_id} already has job {job_id}. Wait for it, or end it: scancel {job_id}")
        self.script.freeze(self.out_dir)
        write_whole(path, os.fsencode(text))
        # A site's SBATCH_PARTITION and the like would outrank the script's own directives.
        stated = re.findall(r"^#SBATCH --([a-z-]+)", text, re.MULTILINE)
        rivals = [f"SBATCH_{name.upper().replace('-', '_')}" for name in (*stated, "timelimit", "no-requeue")]
        return call_slurm("sbatch", "--parsable", str(path), without=rivals).split()[-1].split(";")[0]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE", help="the script's settings; RUN_ID is required")
    for option in fields(Resources):
        if option.metadata:
            text = option.metadata["help"] + (" (default: %(default)s)" if option.default != "" else "")
            flag, metavar = "--" + option.name.replace("_", "-"), option.metadata["metavar"]
            parser.add_argument(flag, type=type(option.default), default=option.default, metavar=metavar, help=text)
    parser.add_argument(
        "--sbatch", action="append", default=[], metavar="OPTION", help="one more for sbatch, as in --sbatch=--mem=0"
    )
    parser.add_argument("--script", type=user_path, metavar="FILE", help="default: train_gpt.py")
    parser.add_argument("--pack", action="store_true", help="run the script packed, as a record does")
    parser.add_argument("--dry-run", action="store_true", help="print the job script and submit nothing")
    add_json_flag(parser)


def _job(args: argparse.Namespace) -> Job:
    resources = Resources(**{option.name: getattr(args, option.name) for option in fields(Resources)})
    settings = with_home(parse_settings(args.settings))
    if not settings.get("RUN_ID", os.environ.get("RUN_ID")):
        raise UserError("a requeued job finds its run by name. Give one, as in RUN_ID=long.")
    script = Script(args.script, args.pack)
    config = script.config(settings)
    refuse_stopping(config)
    settings |= prices_for(script.module, config, script.source, os.environ | settings, gpus=0)
    return Job(script, resources, user_path(config.out_dir), config.run_id, settings)


def run(args: argparse.Namespace) -> int:
    job = _job(args)
    if args.dry_run:
        print(job.text(), end="")
        return 0
    if (job.folder / "result.json").exists():
        raise UserError(f"run {job.run_id} is finished: see {job.folder / 'result.json'}. Give a new RUN_ID.")
    job_id = job.submit()
    if args.json:
        print_json({"job_id": job_id, "run": str(job.folder), "output": str(job.output)})
    else:
        print(f"Submitted job {job_id} for {job.folder}. Its output goes to {job.output}")
    return 0
