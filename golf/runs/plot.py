"""Draw loss against time and steps, the learning rate with its phases, step time, and bytes per tensor.

Runs may be finished or running; seeds of one setting share a colour. A log with no run folder beside it,
such as another entry's, gives the loss and the step time only. --baseline adds each run's difference from one group.

  golf plot logs/cpu --baseline plain --out logs/cpu.png
"""

import argparse
import io
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from golf.errors import UserError
from golf.files import write_whole
from golf.runs.baseline import BY_STEP, BY_TIME, SCORES, Comparison, comparison_with, draw_differences
from golf.runs.curves import Curves, series, settled_range, smoothed
from golf.runs.groups import Group, group_logs
from golf.runs.legend import add_legend, colours
from golf.runs.logs import find_logs
from golf.runs.metrics import Event, run_events, tensor_bytes

MOST_BARS = 90
MOST_BAR_GROUPS = 5  # With more, a bar would be thinner than a line.
WIDTH, ROW_HEIGHT, SCORE_HEIGHT = 12, 3.1, 0.25  # Inches; the last is for each group's row of final scores.


def _draw_loss(axes: Axes, groups: Sequence[Curves], x: str) -> None:
    drawn = []
    for group in groups:
        for events in group.runs:
            train, val = smoothed(series(events, "step", x, "train_loss")), series(events, "val", x, "val_loss")
            axes.plot(*train, color=group.colour, linewidth=1, alpha=0.8)
            axes.plot(*val, "o", color=group.colour, markersize=5, markeredgecolor="0.15", zorder=3)
            drawn += [train, val]
    if limits := settled_range(drawn):
        axes.set_ylim(limits)
    axes.set_ylabel("nats a token")


def _phase_starts(groups: Sequence[Curves]) -> list[tuple[int, str, str]]:
    """The step, name and colour of each, in order. One that groups share is grey."""
    marks: dict[tuple[int, str], str] = {}
    for group in groups:
        for event in group.runs[0]:
            if event["event"] == "phase":
                start = event["step"], str(event.get("name"))
                marks[start] = "0.3" if start in marks else group.colour
    return sorted((step, name, colour) for (step, name), colour in marks.items())


def _mark_phases(axes: Axes, groups: Sequence[Curves]) -> None:
    """A line at every start, but each name only once: under a clock, no two groups start at the same step."""
    first_starts: dict[str, int] = {}
    for step, name, colour in _phase_starts(groups):
        axes.axvline(step, color=colour, linestyle=":", linewidth=1)
        first_starts.setdefault(name, step)
    backing = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for rank, (name, step) in enumerate(first_starts.items()):
        height = 0.82 - 0.11 * (rank % 8)  # Phases often start together.
        side = "left" if step < np.mean(axes.get_xlim()) / 2 else "right"
        axes.text(step, height, name, transform=axes.get_xaxis_transform(), color="0.2", ha=side, bbox=backing)


def _draw_learning_rate(axes: Axes, groups: Sequence[Curves]) -> None:
    for group in groups:
        for events in group.runs:
            axes.plot(*series(events, "step", "step", "lr_scale"), color=group.colour, linewidth=1.2)
    _mark_phases(axes, groups)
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
            axes.plot(*smoothed(times := step_times(events)), color=group.colour, linewidth=1, zorder=3)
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
        places, kilobytes = np.arange(len(sizes)), np.divide(sizes, 1000)
        if len(groups) > MOST_BAR_GROUPS:
            axes.plot(places, kilobytes, "_", color=group.colour, markersize=8)
        else:
            width = 0.8 / len(groups)
            axes.bar(places - 0.4 + (index + 0.5) * width, kilobytes, width, color=group.colour)
    axes.set_ylim(bottom=0)
    labels = [re.sub(r"^blocks\.|\.weight$", "", name) for name in names] + ["all others"]
    axes.set_xticks(range(len(labels)), labels, rotation=60, ha="right", rotation_mode="anchor", fontsize=7)
    axes.set_xlim(-0.7, len(labels) - 0.3)
    axes.set_ylabel("kB in model.bin")
    axes.grid(visible=False, axis="x")


def _curves(group: Group, colour: str) -> Curves:
    tensors = next(filter(None, map(tensor_bytes, group.logs)), {})
    return Curves(group, colour, [run_events(log) for log in group.logs], tensors)


def _rows(groups: Sequence[Curves], comparison: Comparison | None) -> list[tuple[list[str], float]]:
    """The titles and the height of each row. Only panels that there is something to draw in."""
    rows = [(["Loss by time", "Loss by step"], ROW_HEIGHT)]
    if comparison and comparison.by_loss:
        rows.append(([BY_TIME, BY_STEP], ROW_HEIGHT))
    if comparison and comparison.by_score:
        rows.append(([SCORES], 1.1 + SCORE_HEIGHT * len(comparison.by_score)))
    has_rate = any("lr_scale" in event for group in groups for events in group.runs for event in events)
    rows.append((["Learning rate", "Step time"] if has_rate else ["Step time"], ROW_HEIGHT))
    if any(group.tensors for group in groups):
        rows.append((["Bytes per tensor"], ROW_HEIGHT))
    return rows


def _panels(figure: Figure, rows: Sequence[tuple[list[str], float]]) -> dict[str, Axes]:
    """Each row is a figure of its own, so that the long labels of one take no room from the others."""
    heights = [height for _, height in rows]
    figure.set_size_inches(WIDTH, sum(heights))
    panels: dict[str, Axes] = {}
    strips = figure.subfigures(len(rows), height_ratios=heights, squeeze=False)
    for strip, (titles, _) in zip(strips.flat, rows):
        panels |= zip(titles, strip.subplots(1, len(titles), squeeze=False)[0])
    for title, axes in panels.items():
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.set_xlabel("training seconds" if title.endswith("by time") else "" if "tensor" in title else "step")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
        axes.grid(color="0.92")
    return panels


def _draw_runs(panels: dict[str, Axes], groups: Sequence[Curves]) -> None:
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


def draw(paths: Sequence[Path], baseline: str | None = None) -> Figure:
    found = group_logs(find_logs(paths))
    groups = [_curves(group, colour) for group, colour in zip(found, colours(len(found)))]
    if not any(group.tensors or any(group.runs) for group in groups):
        raise UserError("these runs have logged no step yet, so there is nothing to draw.")
    comparison = None if baseline is None else comparison_with(baseline, groups)
    figure = Figure(layout="constrained")
    panels = _panels(figure, _rows(groups, comparison))
    _draw_runs(panels, groups)
    if comparison:
        draw_differences(panels, comparison)
    add_legend(figure, groups)
    return figure


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="OUT_DIR/RUN_ID, a log, or a folder of logs")
    parser.add_argument("--baseline", metavar="GROUP", help="also draw the other groups' difference from this one")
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
    draw(args.runs, args.baseline).savefig(picture, format=kind, dpi=110)
    write_whole(args.out, picture.getvalue())
    print(args.out)
    return 0
