"""numba's machine code is kept in NUMBA_CACHE_DIR and nowhere else, and never serves another script."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import SCRIPT, process_env

from golf.script.pack import pack

ROUND = """
import numpy as np
import train_gpt as gpt

weight = np.random.default_rng(0).normal(size=(9, 9)).astype(np.float32)
eye = np.eye(9, dtype=np.float32)
rounder = gpt.jitted(gpt.round_trellis)
levels, _ = rounder(weight, np.full_like(weight, 0.1), eye, eye, gpt.trellis_branches(), gpt.jitted(gpt.viterbi))
print(len(rounder.stats.cache_hits), np.abs(weight - 0.1 * levels).max() < 0.21)
"""
# The script's own `jitted`, with little else to import or to pack.
SMALL = """
from __future__ import annotations
import functools, hashlib, os
from importlib import import_module as library
from pathlib import Path

SOURCE = Path(__file__).read_bytes()

def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()

{jitted}
def answer():
    return 41

if os.environ.get("EDIT"):
    Path(__file__).write_bytes(SOURCE.replace(b"return 41", b"return 42", 1))
print(jitted(answer)())
"""


def output(folder, cache, *words, **env):
    variables = process_env({"NUMBA_CACHE_DIR": str(cache), "PYTHONDONTWRITEBYTECODE": "1", **env})
    return subprocess.check_output([sys.executable, *words], cwd=folder, env=variables, text=True).strip()


@pytest.fixture
def record(tmp_path):
    """A folder that holds a script and nothing else."""
    jitted = next(part for part in SCRIPT.read_text().split("\n\n\n") if "\ndef jitted(" in part)
    (tmp_path / "record").mkdir()
    (tmp_path / "record/script.py").write_text(SMALL.format(jitted=jitted))
    return tmp_path / "record"


@pytest.mark.slow
def test_a_second_process_loads_the_trellis_that_the_first_compiled(tmp_path):
    assert [output(tmp_path, tmp_path, "-c", ROUND) for _ in range(2)] == ["0 True", "1 True"]


def test_an_edit_during_a_run_reaches_the_next_one(record, tmp_path):
    assert output(record, tmp_path, "script.py", EDIT="1") == "41"
    assert output(record, tmp_path, "script.py") == "42"
    assert list(tmp_path.rglob("*.nbi")) and os.listdir(record) == ["script.py"]


@pytest.mark.parametrize("cache", ["", "script.py/impossible"])
def test_with_no_usable_folder_nothing_is_kept(record, cache):
    assert output(record, cache, "script.py") == "41"
    assert os.listdir(record) == ["script.py"]


def test_a_packed_script_compiles_and_leaves_nothing(record, tmp_path):
    script = record / "script.py"
    script.write_text(pack(script.read_text(), Path(script.name)))
    assert output(record, tmp_path, "script.py") == "41"
    assert os.listdir(record) == ["script.py"]
