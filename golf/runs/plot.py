"""Draw loss against time and steps, the learning rate with its phases, step time, and bytes per tensor.

Runs may be finished or running; seeds of one setting share a colour. A log with no run folder beside it,
such as another entry's, gives the loss and the step time only.
"""

import argparse
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from golf.errors import UserError
from golf.files import write_whole
from golf.runs.groups import Group, group_logs
from golf.runs.logs import find_logs
from golf.runs.metrics import Event, run_events, tensor_bytes

MOST_POINTS = 50  # Of a curve: single steps are too noisy to tell two runs apart.
MOST_BARS = 90


@dataclass(frozen=True)
class Curves:
    """One group, ready to draw."""

    label: str
    colour: str
    runs: list[list[Event]]
    tensors: dict[str, int]  # Of its first finished run.


def series(events: Sequence[Event], kind: str, x: str, y: str) -> np.ndarray:
    """[2, points], without the points that are missing or not finite."""
    points = np.array([(event.get(x), event.get(y)) for event in events if event["event"] == kind], dtype=float)
    points = points.reshape(-1, 2)
    return points[np.isfinite(points).all(axis=1)].T


def _smoothed(points: np.ndarray) -> np.ndarray:
    if points.shape[1] <= MOST_POINTS:
        return points
    return np.stack([part.mean(axis=1) for part in np.array_split(points, MOST_POINTS, axis=1)], axis=1)


def _draw_loss(axes: Axes, groups: Sequence[Curves], x: str) -> None:
    settled = []
    for group in groups:
        for events in group.runs:
            train, val = _smoothed(series(events, "step", x, "train_loss")), series(events, "val", x, "val_loss")
            axes.plot(*train, color=group.colour, linewidth=1, alpha=0.8)
            axes.plot(*val, "o", color=group.colour, markersize=5, markeredgecolor="0.15", zorder=3)
            settled += [loss for points in (train, val) for at, loss in points.T if at >= 0.05 * points[0].max()]
    # The first steps' loss is several times the last's, and would flatten all that follows.
    if len(settled) > 10 and (span := max(settled) - min(settled)):
        axes.set_ylim(min(settled) - 0.05 * span, max(settled) + 0.05 * span)
    axes.set_ylabel("nats a token")


def _draw_learning_rate(axes: Axes, groups: Sequence[Curves]) -> None:
    marks: dict[tuple[int, str], str] = {}
    for group in groups:
        for events in group.runs:
            axes.plot(*series(events, "step", "step", "lr_scale"), color=group.colour, linewidth=1.2)
        for event in group.runs[0]:
            if event["event"] == "phase":
                shared = (event["step"], str(event.get("name"))) in marks
                marks[event["step"], str(event.get("name"))] = "0.3" if shared else group.colour
    for rank, ((step, name), colour) in enumerate(sorted(marks.items())):
        axes.axvline(step, color=colour, linestyle=":", linewidth=1)
        height = 0.82 - 0.11 * (rank % 8)  # Phases often start together.
        backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
        side = "left" if step < np.mean(axes.get_xlim()) / 2 else "right"
        axes.text(step, height, name, transform=axes.get_xaxis_transform(), color=colour, ha=side, bbox=backing)
    axes.set_ylim(bottom=0)
    axes.set_ylabel("share of the peak rate")


def step_times(events: Sequence[Event]) -> np.ndarray:
    """As recorded; from a bare log, the mean between its step lines, once they are far enough apart to tell."""
    if (recorded := series(events, "step", "step", "step_ms")).size:
        return recorded
    clock = series(events, "step", "step", "train_seconds").T
    spans = [(b[0], 1000 * (b[1] - a[1]) / (b[0] - a[0])) for a, b in pairwise(clock) if b[1] > a[1]]
    return np.array(spans).reshape(-1, 2).T


def _draw_step_time(axes: Axes, groups: Sequence[Curves]) -> None:
    for group in groups:
        for events in group.runs:
            axes.plot(*_smoothed(times := step_times(events)), color=group.colour, linewidth=1, zorder=3)
            axes.plot(*times, color=group.colour, linewidth=0.5, alpha=0.2)  # So that a single stall shows.
    axes.set_ylim(bottom=0)
    axes.set_ylabel("ms")


def _largest(groups: Sequence[Curves]) -> list[str]:
    """In the model's order. Scales and gains are many, and each too small to see."""
    sizes = {name: max(group.tensors.get(name, 0) for group in groups) for g in groups for name in g.tensors}
    visible = sorted((name for name in sizes if sizes[name] >= 0.02 * max(sizes.values())), key=lambda n: -sizes[n])
    return [name for name in sizes if name in visible[:MOST_BARS]]


def _draw_tensors(axes: Axes, groups: Sequence[Curves]) -> None:
    groups = [group for group in groups if group.tensors]
    names = _largest(groups)
    for index, group in enumerate(groups):
        sizes = [group.tensors.get(name, 0) for name in names]
        sizes.append(sum(group.tensors.values()) - sum(sizes))
        width = 0.8 / len(groups)
        axes.bar(np.arange(len(sizes)) - 0.4 + (index + 0.5) * width, np.divide(sizes, 1000), width, color=group.colour)
    labels = [re.sub(r"^blocks\.|\.weight$", "", name) for name in names] + ["all others"]
    axes.set_xticks(range(len(labels)), labels, rotation=60, ha="right", rotation_mode="anchor", fontsize=7)
    axes.set_xlim(-0.7, len(labels) - 0.3)
    axes.set_ylabel("kB in model.bin")
    axes.grid(visible=False, axis="x")


def _curves(group: Group, index: int) -> Curves:
    scores = [log.val_bpb for log in group.logs if log.finished and log.val_bpb]
    notes = [f"{np.mean(scores):.4f} bpb"] if scores else []
    notes += [f"{len(scores)} seeds"] if len(scores) > 1 else []
    notes += [f"{len(group.logs) - len(scores)} unfinished"] if len(scores) < len(group.logs) else []
    tensors = next(filter(None, map(tensor_bytes, group.logs)), {})
    label = f"{group.name} ({', '.join(notes)})".replace("$", r"\$")
    return Curves(label, f"C{index % 10}", [run_events(log) for log in group.logs], tensors)


def _panels(figure: Figure, groups: Sequence[Curves]) -> dict[str, Axes]:
    """Only those that there is something to draw in."""
    has_rate = any("lr_scale" in event for group in groups for events in group.runs for event in events)
    rows = [["Loss by time", "Loss by step"], ["Learning rate" if has_rate else "Step time", "Step time"]]
    rows += [["Bytes per tensor"] * 2] if any(group.tensors for group in groups) else []
    figure.set_size_inches(12, 3.1 * len(rows) + 0.4)
    panels = figure.subplot_mosaic(rows)  # type: ignore[arg-type]
    for title, axes in panels.items():
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.set_xlabel({"Loss by time": "training seconds", "Bytes per tensor": ""}.get(title, "step"))
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
        axes.grid(color="0.92")
    return panels


def draw(paths: Sequence[Path]) -> Figure:
    groups = [_curves(group, index) for index, group in enumerate(group_logs(find_logs(paths)))]
    if not any(group.tensors or any(group.runs) for group in groups):
        raise UserError("these runs have logged no step yet, so there is nothing to draw.")
    figure = Figure(layout="constrained")
    panels = _panels(figure, groups)
    _draw_loss(panels["Loss by time"], groups, "train_seconds")
    _draw_loss(panels["Loss by step"], groups, "step")
    _draw_step_time(panels["Step time"], groups)
    if "Learning rate" in panels:
        _draw_learning_rate(panels["Learning rate"], groups)
    if "Bytes per tensor" in panels:
        _draw_tensors(panels["Bytes per tensor"], groups)
    kinds = [
        Line2D([], [], color="0.3", label="training"),
        Line2D([], [], color="0.3", marker="o", ls="", label="validation"),
    ]
    panels["Loss by step"].legend(handles=kinds, frameon=False, loc="upper right")
    patches = [Patch(color=group.colour, label=group.label) for group in groups]
    figure.legend(handles=patches, loc="outside upper center", ncols=3, frameon=False)
    return figure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="OUT_DIR/RUN_ID, a log, or a folder of logs")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("logs/plot.png"),
        metavar="FILE",
        help=".png, .svg or .pdf (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    kind = args.out.suffix[1:].lower()
    if kind not in FigureCanvasBase.get_supported_filetypes():
        raise UserError(f"--out {args.out} does not name a kind of picture. End it in .png, .svg or .pdf.")
    picture = io.BytesIO()
    draw(args.runs).savefig(picture, format=kind, dpi=110)
    write_whole(args.out, picture.getvalue())
    print(args.out)
    return 0
