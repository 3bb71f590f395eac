"""What the stages share: the work folder with its compile cache, the kit's libraries, and their variables."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
import time
from contextlib import suppress

from gpu_report.kit import script_version
from gpu_report.report import Failed

BROUGHT_HOME = ("*/result.json", "*/trace.json.gz", "*.txt", "*/metrics.jsonl")  # The most wanted first.


def is_installed(wheel):
    return any(importlib.metadata.distributions(name=wheel.name.split("-")[0]))


class Workshop:
    def __init__(self, report, folder, kit, gpus, rehearses):
        self.report = report
        self.kit = kit
        self.gpus = gpus
        self.rehearses = rehearses
        self.folder = folder.absolute() / ("rehearsal" if rehearses else "gpu")
        # By the script's content, so that scores of two versions are never compared.
        self.runs = self.folder / "runs" / script_version()
        self.runs.mkdir(parents=True, exist_ok=True)
        self.site = self.folder / f"site-{sys.implementation.cache_tag}"  # Where the kit's wheels are unpacked.
        sys.path.append(str(self.site))
        self.fa3 = self.folder / "fa3"  # Only a copy that has passed its probe is given this name.
        self.deadline = time.monotonic() + 20  # Of the stage in hand.

    def environment(self):
        cache = self.folder / "cache"
        caches = {f"{name}_CACHE_DIR": str(cache / name.lower()) for name in ("TORCHINDUCTOR", "TRITON", "NUMBA")}
        env = caches | {name: value for name, value in os.environ.items() if value or name not in caches}
        folders = [os.environ.get("PYTHONPATH"), *(str(path) for path in (self.site, self.fa3) if path.exists())]
        env |= {"PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(filter(None, folders))}
        return env | ({"CUDA_VISIBLE_DEVICES": ""} if self.rehearses else {})

    def python(self, *arguments, **variables):
        """Run this interpreter into the report, within the stage's time. Returns what it printed."""
        return self.report.call([sys.executable, *map(str, arguments)], variables, self.environment(), self.deadline)

    def settings(self, recipe, **defaults):
        """A stage's variables. A rehearsal's outrank its defaults, and the user's outrank both."""
        if self.rehearses:
            from support import CONTENDER, FRONTIER, tiny_env

            defaults |= tiny_env(**{"window": {}, "frontier": FRONTIER, "contender": CONTENDER}[recipe])
        return {name: os.environ.get(name, str(value)) for name, value in defaults.items()} | {"RECIPE": recipe}

    def introduce(self):
        self.report.say(f"script {script_version()}, work folder {self.folder}, kit {self.kit and self.kit.folder}")
        if self.rehearses:
            self.report.say("This is a rehearsal on the CPU, with tiny models. Its figures say nothing of a GPU.")
        elif shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=name,driver_version,power.limit", "--format=csv,noheader"]
            with suppress(Failed):
                self.report.call(query, {}, self.environment(), self.deadline)

    def wheels_to_install(self):
        """The kit's wheels of what the interpreter lacks."""
        wheels = sorted(self.kit.wheels.glob("*.whl")) if self.kit else []
        return [wheel for wheel in wheels if not is_installed(wheel)]

    def lacking(self, modules):
        importlib.invalidate_caches()
        return [module for module in modules if not importlib.util.find_spec(module)]

    def fa3_is_untried(self):
        """Whether the kit has a FlashAttention 3 that is wanted here, and that has neither passed nor failed."""
        offered = self.kit and self.kit.fa3.exists() and self.lacking(["flash_attn_interface"])
        return bool(offered) and not any(self.folder.glob("fa3*"))

    def bring_home(self):
        self.report.pack(self.runs, [path for pattern in BROUGHT_HOME for path in sorted(self.runs.glob(pattern))])
