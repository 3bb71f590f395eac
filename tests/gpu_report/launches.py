"""Set a profile of a step beside the estimator's price for each launch.

A trace names the operator behind each GPU event by an "External id", and torch gives each of Inductor's kernels an
operator of the kernel's name. The estimator lists the same names in the same order, so the two are paired as in a diff.
"""

import collections
import difflib
import gzip
import json
import re
from typing import NamedTuple

from golf.console import format_table

DEVICE_EVENTS = ("kernel", "gpu_memcpy", "gpu_memset")
ROWS = 80


class Measured(NamedTuple):
    name: str
    us: float


def read_trace(path):
    return json.loads(gzip.decompress(path.read_bytes()).decode(errors="replace"), strict=False)


def events_of(trace, *categories):
    events = [event for event in trace["traceEvents"] if event.get("cat") in categories]
    return sorted(events, key=lambda event: (event["ts"], -event["dur"]))


def external_id(event):
    return event.get("args", {}).get("External id")


def outermost_operators(trace):
    """By external id, the launch that each operator is part of. Spans such as a whole backward pass are no launches."""
    owners = {}
    latest = {}  # By thread.
    for event in events_of(trace, "cpu_op"):
        outer = latest.get(event["tid"])
        if outer and event["ts"] < outer["ts"] + outer["dur"]:
            owners[external_id(event)] = outer
        elif re.fullmatch(r"\w+::[\w.]+|triton_\w+", event["name"]):
            owners[external_id(event)] = latest[event["tid"]] = event
    owners.pop(None, None)
    return owners


def on_device(trace):
    """Each launch with its time on the GPU, in order. An event that no operator owns is a launch by itself."""
    owners = outermost_operators(trace)
    launches = {}
    for event in events_of(trace, *DEVICE_EVENTS):
        owner = owners.get(external_id(event), event)
        so_far = launches.get(id(owner), Measured(owner["name"], 0))
        launches[id(owner)] = so_far._replace(us=so_far.us + event["dur"])
    return list(launches.values())


def on_host(trace):
    """The same for a step on the CPU."""
    launches = {id(owner): owner for owner in outermost_operators(trace).values()}
    return [Measured(owner["name"], owner["dur"]) for owner in launches.values()]


def common_name(name):
    """Without what differs between two compiles of one model: the number of a kernel, and whose attention it is."""
    if name.startswith("triton_"):
        return re.sub(r"_\d+$", "", name)
    if re.search("flash|fa3", name):
        return "attention backward" if re.search("backward|bwd", name) else "attention"
    return name


def paired_places(measured, prices):
    """Pairs of places in the two lists."""
    ours = [common_name(launch.name) for launch in measured]
    theirs = [common_name(price["name"]) for price in prices]
    for _, start, end, first, last in difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        # A kernel's name lists the operators around it, so it may differ while its place and its kind do not.
        kinds = [[name.partition("_fused")[0] for name in part] for part in (ours[start:end], theirs[first:last])]
        if kinds[0] == kinds[1]:
            yield from zip(range(start, end), range(first, last))


def rows_of(measured, prices):
    """(measured us, priced us, count, label) for the launches that are alike, the dearest first. None is neither's."""
    partners = dict(paired_places(measured, prices))
    groups = collections.defaultdict(list)
    for place, launch in enumerate(measured):
        price = prices[partners[place]] if place in partners else {"label": common_name(launch.name), "ideal_us": None}
        groups[price["label"], "measured", place in partners].append((launch.us, price["ideal_us"]))
    for place in set(range(len(prices))) - set(partners.values()):
        groups[prices[place]["label"], "priced", False].append((None, prices[place]["ideal_us"]))
    rows = [(*map(total, zip(*times)), len(times), label) for (label, *_), times in groups.items()]
    return sorted(rows, key=lambda row: (-(row[0] or row[1] or 0), row[3]))


def total(times):
    return None if None in times else sum(times)


def cells(measured, priced, count, label):
    milliseconds = [None if us is None else f"{us / 1000:.3f}" for us in (measured, priced)]
    ratio = f"{measured / priced:.2f}" if measured and priced else None
    return *milliseconds, ratio, count, label[:120]


def comparison(measured, prices):
    """A table of the dearest launches, and the sums of all."""
    rows = rows_of(measured, prices)
    parts = {
        "all that were paired": [row for row in rows if None not in row],
        "all with no price, the optimiser's among them": [row for row in rows if row[1] is None],
        "all that were priced and not seen": [row for row in rows if row[0] is None],
    }
    sums = [(*map(total, list(zip(*part))[:3]), label) for label, part in parts.items() if part]
    columns = "measured_ms", "ideal_ms", "ratio", "count", "launch"
    return format_table(columns, [cells(*row) for row in (*rows[:ROWS], *sums)])
