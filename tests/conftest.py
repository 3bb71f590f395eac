"""Fixtures for every test file."""

import contextlib
import functools
import os
import runpy
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parent
CACHE = TESTS.parent / "build" / "test-cache"  # Shared by all workers and runs, and apart from the user's own.

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ["XDG_CACHE_HOME"] = os.environ["NUMBA_CACHE_DIR"] = str(CACHE)
runpy.run_path(str(TESTS / "sitecustomize.py"))


@pytest.fixture(scope="session")
def reference_data():
    """Real tokenizers, shards, text and records: other people's files, so not part of this repository."""
    folder = os.environ.get("GOLF_REFERENCE_DATA", "")
    if not folder or not Path(folder).is_dir():
        pytest.skip("GOLF_REFERENCE_DATA does not name a folder of reference data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """A tiny data set of real text, for DATA_PATH. Tests that damage it work on a copy."""
    from support import make_dataset

    return make_dataset(tmp_path_factory.mktemp("data") / "tiny")


@pytest.fixture
def traced(monkeypatch):
    """Make COMPILE=1 trace whole graphs, forward and backward, without the minutes that generating code takes."""
    import torch

    import train_gpt

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    torch.compiler.reset()
    train_gpt.compiled.cache_clear()
    with torch._dynamo.config.patch(recompile_limit=8):
        yield
    train_gpt.compiled.cache_clear()


def pytest_configure(config):
    with contextlib.suppress(OSError):  # Without it the tests only take longer.
        CACHE.mkdir(parents=True, exist_ok=True)
    # Everything but the GPU tests is written for the CPU, and the script would take any GPU that it sees.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, and `-m gpu`")
