"""Write runs' metrics as TensorBoard events, one folder a run. Exporting a run again replaces its events.

  golf export-metrics logs/long --follow &
  tensorboard --logdir logs/tensorboard

docs/experiments.md shows how Weights & Biases takes them in.
"""

import argparse
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from golf.errors import UserError, require
from golf.runs.logs import RunLog, find_logs, read_log
from golf.runs.metrics import Event, read_from, run_events, surviving

POLL_SECONDS = 2
SUFFIX = ".golf"  # Marks the event files that a later export may delete.
SECTIONS = {"step": "train", "val": "val"}
FINAL_FIGURES = ("val_bpb", "val_loss", "bytes_total", "train_seconds", "eval_seconds")


class Export:
    """One run's events, and how far into the run it has got."""

    def __init__(self, log: RunLog, folder: Path) -> None:
        board = require("torch.utils.tensorboard", "tensorboard")
        for stale in folder.glob(f"events.out.tfevents.*{SUFFIX}"):
            stale.unlink()
        self.writer = board.SummaryWriter(str(folder), filename_suffix=SUFFIX)
        self.log, self.offset, self.last_step, self.done = log, 0, -1, False

    def _scalars(self, step: int, values: dict[str, object]) -> None:
        for tag, value in values.items():
            if isinstance(value, int | float):
                self.writer.add_scalar(tag, value, step)

    def _mark_resume(self, step: int) -> None:
        """TensorBoard drops what it has from this step on.

        A second writer with `purge_step` would not do: its file can sort before the first one's.
        """
        from tensorboard.compat.proto import event_pb2

        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self.writer.file_writer.add_event(event_pb2.Event(session_log=restart), step)

    def _add(self, event: Event) -> None:
        step, section = event["step"], SECTIONS.get(event["event"])
        if event["event"] == "step":
            if step <= self.last_step:
                self._mark_resume(step)
            self.last_step = step
        if section:
            self._scalars(step, {f"{section}/{key}": value for key, value in event.items() if key != "step"})

    def update(self) -> None:
        log = read_log(self.log.file)  # Before the events, so that a finished run's are all there.
        first = self.last_step < 0 and not self.offset
        events, self.offset = read_from(log.folder / "metrics.jsonl", self.offset)
        for event in surviving(events) if events or not first else run_events(log):
            self._add(event)
        if log.finished:
            self._scalars(log.steps or 0, {f"final/{key}": getattr(log, key) for key in FINAL_FIGURES})
        self.done = log.finished or not log.environment  # Only train_gpt.py writes a metrics.jsonl to follow.
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


def _folders(logs: Sequence[RunLog], out: Path | None) -> list[Path]:
    folders = [(out or log.path.parent / "tensorboard") / log.path.stem for log in logs]
    if len(set(folders)) < len(folders):
        folders = [folder.parent / log.path.resolve().parent.name / folder.name for log, folder in zip(logs, folders)]
    if len(set(folders)) < len(folders):
        raise UserError("two of these runs have one name. Export them one at a time, each with its own --out.")
    return folders


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="OUT_DIR/RUN_ID, a log, or a folder of logs")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="default: OUT_DIR/tensorboard")
    parser.add_argument("--follow", action="store_true", help="keep adding events until the runs finish, or Ctrl-C")


def run(args: argparse.Namespace) -> int:
    logs = find_logs(args.runs)
    folders = _folders(logs, args.out)
    with ExitStack() as stack:
        exports = [stack.enter_context(closing(Export(log, folder))) for log, folder in zip(logs, folders)]
        print(*folders, sep="\n", flush=True)
        while True:
            for export in exports:
                export.update()
            exports = [export for export in exports if not export.done]
            if not (args.follow and exports):
                return 0
            time.sleep(POLL_SECONDS)
