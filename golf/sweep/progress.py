"""One line for each run, on standard error, where it cannot mix with the report."""

import re
import shutil
import sys
from pathlib import Path

from golf.sweep.runs import Run


def say(message: str) -> None:
    print(f"sweep: {message}", file=sys.stderr, flush=True)


def title(run: Run) -> str:
    return f"{run.run_id} ({run.note})"


def _ending(run: Run) -> str:
    if run.result() is None:
        return f"{'failed' if run.crashed() else 'unfinished'}: {run.problem()}"
    score = run.score()
    return f"failed: {run.problem()}" if score is None else f"val_bpb {score:.5f}"


class Progress:
    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self.warned: set[str] = set()
        self.step = ""  # The last that the running run has logged.

    def show(self, run: Run, printed: str, seconds: float) -> None:
        """Called while a run works on this machine, with all that it has printed since the last call."""
        if self.verbose:
            print(printed, end="", file=sys.stderr, flush=True)
        elif sys.stderr.isatty():
            for step in re.findall(r"^step:(\d+)/", printed, re.MULTILINE):
                self.step = f", step {step}"
            self._draw(f"sweep: {run.run_id}: {seconds:.0f} s{self.step} ({run.note})")

    def end(self, run: Run, output: Path) -> None:
        """The run's line, with the place of its `output` if it left no result, and then any new warning."""
        self.step = ""
        if sys.stderr.isatty():
            self._draw("")
        say(f"{title(run)}: {_ending(run)}" + (f" (see {output})" if run.result() is None else ""))
        for warning in run.output().warnings:
            # Most come from every run alike, but for their figures and the run's name.
            kind = re.sub(r"\S*\d\S*", "", warning)
            if kind not in self.warned and not self.verbose:
                self.warned.add(kind)
                say(f"  warning: {warning}")

    def _draw(self, line: str) -> None:
        """Over the last one. A line that wrapped could not be drawn over."""
        print(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True)
