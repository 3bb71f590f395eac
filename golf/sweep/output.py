"""What a run printed, and what that tells of its end and its cost.

A stint is one launch. Lines that begin with `golf:` mark each, here and in a Slurm job alike. So a run's fate can be
read from its files, even if it was met while no sweep was watching.
"""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

START = re.compile(r"^golf: .* starts\b.*", re.MULTILINE)
USED = re.compile(r"^golf: used ([\d.]+) seconds in (\d+) processes$", re.MULTILINE)
FAILED = re.compile(r"^golf: the run failed with status (-?\d+)", re.MULTILINE)
WORKER_FAILED = re.compile(r" failed \(exitcode: (-?\d+)\)")  # torchrun's own status is 1, whatever its worker's.
# The script's own message, or a traceback's last line. torchrun's traceback only says that a worker ended.
CAUSE = re.compile(
    r"^(?:\[rank\d+\]: )?(?:error: (.+)|(?!torch\.distributed\.elastic)([\w.]+(?:Error|Exception)\b.*))", re.MULTILINE
)
ELSEWHERE = ("another rank died", "another process is running")  # Causes that say nothing against the settings.
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)
STOP_STATUSES = {0, 75, *(-number for number in STOP_SIGNALS), *(128 + number for number in STOP_SIGNALS)}


def start_line() -> str:
    return "\ngolf: the run starts\n"  # A kill may have cut the line before.


def end_lines(status: int, seconds: float, processes: int) -> str:
    failure = f"golf: the run failed with status {status}\n" if status else ""
    return f"\n{failure}golf: used {seconds:.2f} seconds in {processes} processes\n"


@dataclass(frozen=True)
class Output:
    text: str

    @classmethod
    def read(cls, paths: Iterable[Path]) -> "Output":
        found = sorted(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime)
        return cls("\n".join(path.read_text(errors="replace") for path in found))

    @property
    def last_stint(self) -> str:
        return START.split(self.text)[-1]

    @property
    def status(self) -> int:
        """0 unless the last stint is known to have failed."""
        if not (failed := FAILED.search(self.last_stint)):
            return 0
        worker = WORKER_FAILED.search(self.last_stint)
        return int((worker or failed)[1])

    @property
    def _causes(self) -> list[str]:
        """The most telling one last."""
        causes = ["".join(groups).strip() for groups in CAUSE.findall(self.last_stint)]
        return sorted(causes, key=lambda cause: not cause.startswith(ELSEWHERE))

    @property
    def crashed(self) -> bool:
        """Whether the run ended of itself, and so would again. One that was stopped or killed can go on."""
        stopped = self.status in STOP_STATUSES or "SignalException: " in self.last_stint  # That is torchrun's.
        return not stopped and not any(cause.startswith(ELSEWHERE) for cause in self._causes[-1:])

    @property
    def cause(self) -> str:
        """Why the last stint left no result."""
        if self.status and self._causes:
            return self._causes[-1]
        if self.status < 0:
            return f"ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        if self.crashed:
            return f"exit status {self.status}"
        return "stopped before its end" if self.text else "not started"

    @property
    def warnings(self) -> list[str]:
        return re.findall(r"^WARNING: (.+)", self.last_stint, re.MULTILINE)

    @property
    def process_seconds(self) -> float:
        return sum(float(seconds) * int(processes) for seconds, processes in USED.findall(self.text))
