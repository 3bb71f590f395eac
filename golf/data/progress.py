"""Notes and progress bars for the data commands' long jobs."""

import sys

from tqdm import tqdm


def note(message: str) -> None:
    write = tqdm.write if sys.stderr.isatty() else print
    write(message, file=sys.stderr)


def progress(label: str, unit: str, total: int | None = None, initial: int = 0) -> tqdm:
    """A bar on a terminal, or now and then a line in a log file. Silent for quick work."""
    line = "{desc}: {n_fmt}" + " of {total_fmt}" * bool(total) + "{unit} in {elapsed}\n"
    interval, form = (0.5, None) if sys.stderr.isatty() else (15, line)
    pace = {"mininterval": interval, "maxinterval": 2 * interval, "delay": interval}
    return tqdm(desc=label, total=total, initial=initial, unit=unit, unit_scale=True, bar_format=form, **pace)
