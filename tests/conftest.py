"""Fixtures for every test file."""

import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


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
