"""The `golf` command: finds the subcommand's module, runs it, and turns user errors into one line.

A subcommand's module has a docstring (its help), `add_arguments(parser)` and `run(args)`, which returns the exit
status: 0, or 1 when a check that the command makes has failed. Bad input exits with 2.
"""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from golf.errors import user_errors
from golf.places import pip_command


class Command(NamedTuple):
    module: str  # Under golf.
    summary: str


COMMANDS = {
    "data fetch": Command("data.fetch.command", "download a hosted data set, or make the Scylla one"),
    "data build": Command("data.build.command", "turn your own text into shards"),
    "data audit": Command("data.audit.command", "check a data set for damage, miscounted bytes and leaks"),
    "doctor": Command("bench.doctor", "tell whether this machine is worth keeping"),
    "bench step": Command("bench.step", "time a training step beside a stock stack"),
    "bench attention": Command("bench.attention", "time each attention back end"),
    "bench layout": Command("bench.layout", "time each rank's work under both MIX_LAYOUTs"),
    "bench comm": Command("bench.comm", "measure collective bandwidth, under torchrun"),
    "bench export": Command("bench.export", "compare export methods at equal bytes"),
    "bench mixer": Command("bench.mixer", "measure the count mixer beside a control"),
    "plan": Command("launch.plan.command", "show what a run would do, without data or a GPU"),
    "sweep": Command("sweep.command", "run named settings over seeds, search for the best, or price parts"),
    "slurm": Command("launch.slurm", "submit a run that survives time limits"),
    "compare": Command("runs.compare", "test whether a difference between runs is real"),
    "diff": Command("runs.diff.command", "tell where in the text two models differ"),
    "plot": Command("runs.plot", "draw the curves of one run or several"),
    "export-metrics": Command("runs.tensorboard", "write a run's metrics as TensorBoard events"),
    "import": Command("importer.command", "make a weights.pt of the starter's or the record's checkpoint"),
    "sample": Command("sample", "generate text from a model.bin"),
    "pack": Command("script.pack", "shrink the script into one that unpacks itself"),
    "referee": Command("referee.command", "check a run's score from outside its script"),
    "record": Command("submit.record", "write a record folder from finished runs"),
    "verify": Command("submit.verify", "check an entry's folder without running its code"),
}


def _overview(group: str) -> str:
    names = [name for name in COMMANDS if name.split()[0] == group] or list(COMMANDS)
    lines = [f"  {name:<17}{COMMANDS[name].summary}" for name in names]
    return "\n".join(["usage: golf COMMAND [options]", "", *lines, "", "`golf COMMAND --help` lists the options."])


def _run(name: str, words: Sequence[str]) -> int:
    # Imported on demand: some commands need torch, which takes seconds to load.
    module = importlib.import_module(f"golf.{COMMANDS[name].module}")
    parser = argparse.ArgumentParser(
        prog=f"golf {name}", description=module.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    module.add_arguments(parser)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # Documents and samples hold any character.
    return module.run(parser.parse_intermixed_args(words))


def _dispatch(words: list[str]) -> int:
    name = next((name for name in COMMANDS if words[: len(name.split())] == name.split()), None)
    if name is None:
        asked = not words or words[-1] in ("-h", "--help")
        if not asked:
            print(f"error: `golf {' '.join(words[:2])}` is not a command.\n", file=sys.stderr)
        print(_overview(words[0] if words else ""), file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    try:
        return _run(name, words[len(name.split()) :])
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        raise
    except ModuleNotFoundError as error:  # In a checkout that was never installed, any library may be absent.
        library = str(error.name).partition(".")[0]
        print(f"error: `golf {name}` needs {library}. Run: {pip_command(library)}", file=sys.stderr)
        return 2
    except user_errors(OSError) as error:
        named = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        print(f"error: {named or error}", file=sys.stderr)
        return 2


def main(argv: Sequence[str] | None = None) -> int:
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
