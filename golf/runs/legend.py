"""A colour for each group, and a legend that stays inside the picture however many and long the names are."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from golf.runs.curves import Curves

MOST_COLUMNS = 4
LINE_CHARACTERS = 70  # Of a label. So many of the widest letter still fit across the picture.


def colours(count: int) -> list[str]:
    """No two alike."""
    if count > 20:
        return [to_hex(colour) for colour in colormaps["turbo"](np.linspace(0.03, 0.97, count))]
    pairs = [to_hex(colormaps["tab20"](index)) for index in range(20)]  # Each hue strong, then pale.
    return (pairs[::2] + pairs[1::2])[:count]


def literal(text: str) -> str:
    """Matplotlib reads what lies between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def _label(curves: Curves) -> str:
    scores = curves.scores
    unfinished = len(curves.runs) - len(scores)
    notes = [f"{np.mean(scores):.4f} bpb"] if scores else []
    notes += [f"{len(scores)} seeds"] if len(scores) > 1 else []
    notes += [f"{unfinished} unfinished"] if unfinished else []
    lines = textwrap.wrap(curves.group.name, LINE_CHARACTERS) or [""]
    summary = f"({', '.join(notes)})"
    gap = " " if len(lines[-1]) + len(summary) < LINE_CHARACTERS else "\n"
    return literal("\n".join(lines) + gap + summary)


def add_legend(figure: Figure, groups: Sequence[Curves]) -> None:
    """In as many columns as fit. The picture grows by its height, so the panels keep theirs."""
    patches = [Patch(color=curves.colour, label=_label(curves)) for curves in groups]
    for columns in range(min(MOST_COLUMNS, len(groups)), 0, -1):
        legend = figure.legend(handles=patches, loc="outside upper center", ncols=columns, frameon=False)
        extent = legend.get_window_extent()
        if columns == 1 or extent.width <= 0.98 * figure.bbox.width:
            break
        legend.remove()
    figure.set_figheight(figure.get_figheight() + extent.height / figure.dpi)
