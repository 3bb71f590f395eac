"""Check and time the GPU path, into one report. It needs no network and installs nothing.

Name stages to run only those. Each has its own limit of under 9 minutes, so that a cold compile in one costs no other
its turn, and a stage that is run again finds its graphs in the cache. The script's variables pass through.

The runs train a recipe's full-size model for a few hundred steps, each GPU on one share of a step, and score a cut of
the validation text. They read DATA_PATH, else the recipe's data, else Python's own documentation.
"""

import argparse
import hashlib
import importlib.util
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
STAGE_SECONDS = 510
SCORE_TOLERANCE = 0.01  # Bits per byte, between a tuned run and the eager one.
RECIPES = {"window": {}, "frontier": {"TTT_ENABLED": "1"}, "contender": {}}
RUN_LIBRARIES = ("sentencepiece", "constriction", "numba", "python_minifier")


class Stage(NamedTuple):
    about: str
    arguments: tuple = ()  # Python's. A stage that has none is a run.
    variables: tuple = ()
    libraries: tuple = ()
    gpus: int = 1


def bench(*words):
    return "-m", "golf", "bench", *words


def run_stage(recipe, about, **variables):
    variables |= {"RECIPE": recipe, "EXPORT": "trellis", **RECIPES[recipe]}
    return Stage(about, variables=tuple(variables.items()), libraries=RUN_LIBRARIES)


TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=gpu")
STAGES = {  # The most important first.
    **{name: run_stage(name, f"the packed script's tuned path to a score, for {name}", PACK="1") for name in RECIPES},
    "tests": Stage("the tests that need a GPU", ("-m", "pytest", "-q", "-m", "gpu", str(ROOT)), libraries=("pytest",)),
    **{f"{name}-eager": run_stage(name, "that run uncompiled, and the two scores", COMPILE="0") for name in RECIPES},
    **{f"{name}-step": Stage("its step", bench("step", "--no-stock"), (("RECIPE", name),)) for name in RECIPES},
    "comm": Stage("the collectives of a step", (*TORCHRUN, *bench("comm")), gpus=2),
    "attention": Stage("each attention back end", bench("attention")),
    "layout": Stage("each kind of rank under both layouts", bench("layout")),
    "stock": Stage("our step beside a stock stack", bench("step"), libraries=("transformers",)),
}


class Report:
    def __init__(self, path, gpus):
        self.path, self.gpus = path, gpus
        # By the script's content, so that scores of two versions are never compared.
        version = hashlib.sha256((ROOT / "train_gpt.py").read_bytes()).hexdigest()[:12]
        self.folder = path.with_name(f"{path.stem}-runs") / version
        self.folder.mkdir(parents=True, exist_ok=True)

    def say(self, line):
        print(line, flush=True)
        with self.path.open("a") as file:
            print(line, file=file)

    def call(self, command, variables):
        """Run a command into the report, within a stage's time. Returns what went wrong, or ""."""
        self.say("$ " + shlex.join([*(f"{name}={value}" for name, value in variables.items()), *command]))
        limited = ["timeout", "--kill-after=10", str(STAGE_SECONDS), *command]
        env = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
        with subprocess.Popen(limited, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
            for line in process.stdout:
                self.say(line.rstrip())
        if process.returncode == 124:
            return "out of time; run it again, with the graphs that it compiled"
        return f"exit status {process.returncode}" if process.returncode else ""

    def results(self, name):
        """The result of a stage's newest finished run, if any."""
        paths = sorted((self.folder / name).glob("*/result.json"), key=os.path.getmtime)
        return json.loads(paths[-1].read_text()) if paths else None

    def train(self, name, variables):
        from short_data import short_dataset

        defaults = {"ITERATIONS": "200", "TRAIN_BATCH_TOKENS": str(98304 * self.gpus), "MAX_WALLCLOCK_SECONDS": "0"}
        defaults |= {"WARMUP_STEPS": "3", "TRAIN_LOG_EVERY": "50", "EMA_DECAY": "0.95"}
        variables = {key: os.environ.get(key, value) for key, value in defaults.items()} | variables
        variables |= short_dataset(os.environ | variables, self.folder / name / "data")
        variables["OUT_DIR"] = str(self.folder / name)
        variables["TORCHINDUCTOR_CACHE_DIR"] = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or str(
            self.folder.parent / "cache"
        )
        return self.call([sys.executable, "-m", "golf.launch"], variables) or self.judge(name)

    def judge(self, name):
        recipe = name.removesuffix("-eager")
        tuned, eager = self.results(recipe), self.results(f"{recipe}-eager")
        if tuned and tuned["recompiles"]:
            return f"{tuned['recompiles']} graph(s) were compiled on the clock"
        if not (tuned and eager):
            return ""
        self.say(f"{recipe}: tuned {tuned['val_bpb']:.4f}, eager {eager['val_bpb']:.4f} bits per byte")
        apart = abs(tuned["val_bpb"] - eager["val_bpb"])
        return f"the tuned and the eager score are {apart:.4f} apart" if apart > SCORE_TOLERANCE else ""

    def outcome(self, name):
        stage = STAGES[name]
        if missing := [library for library in stage.libraries if not importlib.util.find_spec(library)]:
            return f"skipped: it needs {', '.join(missing)}"
        if self.gpus < stage.gpus:
            return f"skipped: it needs {stage.gpus} GPUs"
        self.say(f"\n== {name}: {stage.about}")
        if stage.arguments:
            fault = self.call([sys.executable, *stage.arguments], dict(stage.variables))
        else:
            fault = self.train(name, dict(stage.variables))
        return f"FAILED: {fault}" if fault else "ok"


def parse(arguments):
    """The report's path, and the stages to run."""
    listing = "stages:\n" + "\n".join(f"  {name:16}{stage.about}" for name, stage in STAGES.items())
    parser = argparse.ArgumentParser(
        "tests/gpu-report", description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="*", metavar="STAGE or REPORT", help="default: all, into logs/gpu-report.txt")
    words = parser.parse_args(arguments).words
    paths = [word for word in words if word not in STAGES]
    if len(paths) > 1 or any("." not in word and "/" not in word for word in paths):
        parser.error(f"{paths[-1]} is not a stage ({', '.join(STAGES)}); a report's path has a dot or a slash")
    return Path(*paths or ["logs/gpu-report.txt"]).absolute(), [word for word in words if word in STAGES]


def count_gpus():
    if not importlib.util.find_spec("torch"):
        sys.exit(f"error: {sys.executable} has no torch. Run ./run.sh once, or name another interpreter with PYTHON=.")
    import torch

    return torch.cuda.device_count()


def main(arguments):
    path, chosen = parse(arguments)
    if not (gpus := count_gpus()):
        print("error: torch sees no GPU here. tests/run has the tests that need none.", file=sys.stderr)
        return 2
    import train_gpt as gpt

    try:
        report = Report(path, gpus)
        if not chosen:  # Pieces add to one report, and a whole run starts a new one.
            path.write_text("")
        report.call(["nvidia-smi", "--query-gpu=name,driver_version,power.limit", "--format=csv,noheader"], {})
        outcomes = {name: report.outcome(name) for name in chosen or STAGES}
    except (gpt.UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    report.say("\n" + "\n".join(f"{name:16}{outcome}" for name, outcome in outcomes.items()))
    print(f"wrote {path}")
    return int(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
