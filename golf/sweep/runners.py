"""Seeing runs to their end, on this machine or through Slurm.

Both take their runs one at a time, when there is room, so that a search can choose each from the results so far.
"""

import fcntl
import functools
import math
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO

from golf.launch.slurm import Job, queued_jobs
from golf.script.frozen import Script
from golf.sweep import output
from golf.sweep.pricing import Pricing
from golf.sweep.progress import Progress, say, title
from golf.sweep.runs import Run, assignments
from golf.sweep.spec import Spec

POLL_SECONDS = 10
SHOW_SECONDS = 1


def try_lock(file: IO[str]) -> bool:
    """False if it is held elsewhere. It lasts until every process that inherited the file has ended, in any way."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # Some cluster file systems have no locks, and that is no reason to refuse to work.
    return True


@contextmanager
def _noting_stops() -> Iterator[list[int]]:
    """Collects the signals that ask the sweep to stop, but for any that nohup or the like has it ignore."""
    stops: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    watched = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda number, _: stops.append(number)) for number in watched}
    try:
        yield stops
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _watch(child: subprocess.Popen[bytes], stops: list[int], show: Callable[[], None]) -> None:
    """Passes a stop on to the run and waits while it saves; subprocess.run would kill it."""
    passed_on = 0
    while child.returncode is None:
        with suppress(subprocess.TimeoutExpired):
            child.wait(SHOW_SECONDS)
        if len(stops) > passed_on:
            passed_on = len(stops)
            child.terminate()
        with suppress(OSError):  # The terminal may be gone.
            show()


class Here:
    def __init__(self, spec: Spec, script: Script, progress: Progress) -> None:
        self.spec = spec
        self.script = script
        self.progress = progress
        self.pricing = Pricing(script, is_here=True)

    @functools.cached_property
    def _launcher(self) -> tuple[list[str], int]:
        """The command that takes the script, and how many processes it starts."""
        from golf.launch import start  # It loads torch, which --help and a slip in the spec should not wait for.

        gpus = start.count_gpus(os.environ)
        processes = self.spec.processes or gpus or 1
        return start.launcher({"NPROC_PER_NODE": str(processes)}, gpus), processes

    def command(self, run: Run) -> str:
        launcher, _ = self._launcher
        return f"{assignments(run.settings)} {shlex.join([*launcher, str(self.script.path)])}"

    def complete(self, runs: Iterable[Run], at_once: float = math.inf) -> None:
        """One after another, whatever `at_once` allows: each run has the whole machine."""
        for run in runs:
            run.output_path.parent.mkdir(parents=True, exist_ok=True)
            # The run inherits the lock with the file, and so holds it even if this process is killed.
            with run.output_path.open("a", buffering=1) as file:
                if not try_lock(file):
                    say(f"{run.run_id} is still running from an earlier command; waiting for it")
                    fcntl.flock(file, fcntl.LOCK_EX)
                if run.result() is None:
                    self._launch(run, file)
            self.progress.end(run, run.output_path)

    def _launch(self, run: Run, file: IO[str]) -> None:
        launcher, processes = self._launcher
        self.script.freeze(run.out_dir)
        command = [*launcher, str(self.script.frozen_path(run.out_dir))]
        env = os.environ | self.pricing.settings(run)
        file.write(output.start_line())
        began = time.monotonic()
        with _noting_stops() as stops, run.output_path.open(errors="replace") as printed:
            printed.seek(0, os.SEEK_END)
            # In a session of its own, so that Ctrl-C reaches it once, through here.
            child = subprocess.Popen(command, env=env, stdout=file, stderr=file, start_new_session=True)
            _watch(child, stops, lambda: self.progress.show(run, printed.read(), time.monotonic() - began))
        file.write(output.end_lines(0 if stops else child.returncode, time.monotonic() - began, processes))
        if stops:
            self.progress.end(run, run.output_path)
            say("stopped; the same command goes on from here")
            raise KeyboardInterrupt


class OnSlurm:
    def __init__(self, spec: Spec, script: Script, progress: Progress) -> None:
        self.spec = spec
        self.script = script
        self.progress = progress
        self.pricing = Pricing(script, is_here=False)
        self.has_waited = False

    def _job(self, run: Run) -> Job:
        return Job(self.script, self.spec.slurm, run.out_dir, run.run_id, run.settings)

    def command(self, run: Run) -> str:
        return self._job(run).text()

    def complete(self, runs: Iterable[Run], at_once: float = math.inf) -> None:
        active: list[Run] = []
        for run in runs:
            self._submit(run)
            active.append(run)
            while len(active) >= at_once:
                active = self._wait(active)
        while active:
            active = self._wait(active)

    def _submit(self, run: Run) -> None:
        """Unless an earlier command did. The queue is asked first, since a job may end between the two looks."""
        job = self._job(run)
        job_id = queued_jobs().get(job.name)
        if job_id or run.result() is None:
            job_id = job_id or replace(job, settings=self.pricing.settings(run)).submit()
            say(f"{title(run)} is job {job_id}, writing to {job.output}")

    def _wait(self, active: list[Run]) -> list[Run]:
        """Those that are still queued or running after a while."""
        if not self.has_waited:
            self.has_waited = True
            say("waiting; Ctrl-C leaves the jobs running, and the same command waits again")
        time.sleep(POLL_SECONDS)
        queued = queued_jobs()
        left = [run for run in active if self._job(run).name in queued]
        for run in active:
            if run not in left:
                self.progress.end(run, self._job(run).output)
        return left


Runner = Here | OnSlurm
