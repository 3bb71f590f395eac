"""Edited copies of the script, run in this process."""

import importlib.util
import itertools
import re
import sys

from support import SCRIPT, read_result, tiny_env

QUICK = {"EVAL_MODE": "plain", "WARMUP_STEPS": 0, "GPTQ_CALIBRATION_BATCHES": 1}
NUMBERS = itertools.count()


def indented(place, lines):
    return "".join(f"{re.match(' *', place)[0]}{line}\n" for line in lines)


def after(place, *lines):
    """An edit, which is the text that is there and what to put for it."""
    return place, place + indented(place, lines)


def before(place, *lines):
    return place, indented(place, lines) + place


def edited_source(edits):
    source = SCRIPT.read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def write_edited(folder, edits):
    # By that ending Hypothesis knows not to parse each fork for constants, which takes a second.
    path = folder / f"fork{next(NUMBERS)}_test.py"
    path.write_text(edited_source(edits))
    return path


def import_script(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    script = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


class Fork:
    def __init__(self, folder, data, edits):
        self.data = data
        self.path = write_edited(folder, edits)
        self.out = folder / f"{self.path.stem}_logs"
        self.gpt = import_script(self.path)

    def env(self, **settings):
        return tiny_env(**{"DATA_PATH": self.data, "OUT_DIR": self.out} | QUICK | settings)

    def status(self, **settings):
        return self.gpt.main(self.env(**settings))

    def train(self, **settings):
        assert self.status(**settings) == 0
        return read_result(self.out / settings.get("RUN_ID", "run"))

    def weights(self, name="model.bin", run="run"):
        return self.gpt.read_model(self.out / run / name)["weights"]
