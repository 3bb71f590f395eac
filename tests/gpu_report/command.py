"""Check and time the GPU path, into one report. It needs no network, and changes nothing that is installed.

Name commands or stages to run only those. Each ends within 570 seconds, and a stage that fails or overruns costs no
other its turn. One that is run again finds its graphs in the cache. The script's variables pass through.

The runs train a recipe's full-size model for a few hundred steps, each GPU on one share of a step, and score a cut of
the validation text. They read DATA_PATH, else the kit's data, else the recipe's, else Python's own documentation.
`tests/gpu-report prepare --help` tells how to make a kit, which has all that a machine with no network needs.
"""

import argparse
import importlib.util
import signal
import sys
import time
from pathlib import Path

from golf.errors import UserError, user_errors
from golf.places import ROOT
from gpu_report import prepare
from gpu_report.kit import DEFAULT_KIT, Kit
from gpu_report.report import Report
from gpu_report.stages import COMMANDS, STAGES, take_turns
from gpu_report.workshop import Workshop

COMMAND_SECONDS = 550  # The rest of 570 is for ending a stage that overran, and for writing the files.


def listing():
    commands = [f"  {name:16}{', '.join(turns)}" for name, turns in COMMANDS.items()]
    stages = [f"  {name:16}{stage.about}" for name, stage in STAGES.items()]
    return "\n".join(["commands, the most important first:", *commands, "", "stages:", *stages])


def parse(arguments):
    parser = argparse.ArgumentParser(
        "tests/gpu-report", description=__doc__, epilog=listing(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="COMMAND, STAGE or REPORT", help="default: 1 2 3 logs/gpu-report.txt")
    add("--kit", type=Path, metavar="DIR", help="what `prepare` made; default: build/gpu-kit, if it is there")
    add("--work", type=Path, metavar="DIR", help="for the compile cache and the runs; default: build/gpu-work")
    add("--rehearse", action="store_true", help="on the CPU, with tiny models, to prove a kit before you pay")
    args = parser.parse_intermixed_args(arguments)
    known = [*COMMANDS, *STAGES]
    paths = [word for word in args.words if word not in known]
    if strays := [word for word in paths if "." not in word and "/" not in word] or paths[1:]:
        parser.error(
            f"{strays[0]} is not a stage or command ({', '.join(known)}); one report's path has a dot or a slash"
        )
    args.path = Path(*paths or ["logs/gpu-report.txt"]).absolute()
    args.chosen = [word for word in args.words if word in known]
    return args


def count_gpus(rehearses):
    if not importlib.util.find_spec("torch"):
        raise UserError(f"{sys.executable} has no torch. Run ./run.sh once, or name another interpreter with PYTHON=.")
    if rehearses:
        return 1
    import torch

    if not torch.cuda.device_count():
        raise UserError("torch sees no GPU here. --rehearse runs the same stages on the CPU, with tiny models.")
    return torch.cuda.device_count()


def find_kit(given):
    kit = Kit(given or DEFAULT_KIT)
    if not (given or kit.folder.exists()):
        return None
    if not kit.is_whole():
        raise UserError(
            f"{kit.folder} is not a whole kit. Make it with `tests/gpu-report prepare`, and copy all of it."
        )
    return kit


def write_report(args):
    start = time.monotonic()
    kit = find_kit(args.kit)
    gpus = count_gpus(args.rehearse)
    report = Report(args.path, afresh=not args.chosen)  # Pieces add to one report, and a whole run starts a new one.
    shop = Workshop(report, args.work or ROOT / "build/gpu-work", kit, gpus, args.rehearse)
    shop.introduce()
    outcomes = []
    for name in args.chosen or COMMANDS:
        outcomes += take_turns(shop, COMMANDS.get(name, {name: 1}), start + COMMAND_SECONDS)
        start = time.monotonic()
    report.say("\n" + "\n".join(f"{name:16}{outcome}" for name, outcome in outcomes))
    print(f"wrote {report.path} and {report.archive}")
    return int(any(outcome.startswith("FAILED") for _, outcome in outcomes))


def main(arguments):
    # A stage has a process group of its own, so it ends with this process only if this one can tidy up.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        return prepare.main(arguments[1:]) if arguments[:1] == ["prepare"] else write_report(parse(arguments))
    except user_errors(OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
