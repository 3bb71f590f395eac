"""Stand-ins for the hub and for TokenMonster's helper program."""

import json
import sys
import threading
from multiprocessing.dummy import DummyProcess
from pathlib import Path

import huggingface_hub.constants
import huggingface_hub.file_download
import pytest
from data_support import HELPER, write_model
from hub_stand_in import MAIN, Hub, host, listing

from golf.data.fetch import hub as hub_module


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        # The library reads HF_ENDPOINT once, on import, into these. It also gets no token and sends no telemetry.
        settings = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
            monkeypatch.setattr(huggingface_hub.file_download, name, value, raising=False)  # Older releases copy them.
        assert huggingface_hub.hf_hub_url(MAIN, "a").startswith(server.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(hub_module, "WAITS", (0, 0))
        host(server, MAIN, listing("fineweb10B_sp1024"), write_model(tmp_path / "small.model"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        earlier = set(threading.enumerate())
        yield server
        for thread in set(threading.enumerate()) - earlier:
            if isinstance(thread, DummyProcess):  # A download that a command left behind would reach the next hub.
                thread.join(timeout=10)
        server.shutdown()


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Put the stand-in where the package looks first, so that it downloads nothing."""
    monkeypatch.setenv("HOME", str(tmp_path))
    program = tmp_path / HELPER
    program.parent.mkdir()
    stand_in = Path(__file__).with_name("tokenmonster_stand_in.py")
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{stand_in}" "{tmp_path}/recorded.json"\n')
    program.chmod(0o755)
    return lambda recorded: (tmp_path / "recorded.json").write_text(json.dumps(recorded))
