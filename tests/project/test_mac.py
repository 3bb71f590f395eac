"""What a Mac would meet, as far as Linux can show it."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

from golf.errors import UserError
from golf.launch import installer

LINUX_ONLY = re.compile(r"/proc/|/dev/shm|os\.(sched_\w+|fdatasync|posix_f\w+|memfd\w+|O_TMPFILE|O_DIRECT\b)|\.qsize\(")


def tool(folder, name, body):
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)


def test_run_sh_finds_its_checkout_through_links_with_only_bsd_tools(tmp_path):
    tools = tmp_path / "bsd tools"
    tools.mkdir()
    tool(tools, "readlink", f'case $1 in -[a-z]*) exit 1;; esac; exec {shutil.which("readlink")} "$@"')
    tool(tools, "python3", 'echo "$PYTHONPATH"')
    (tools / "dirname").symlink_to(shutil.which("dirname"))
    (tools / "first").symlink_to(ROOT / "run.sh")
    (tmp_path / "second").symlink_to("bsd tools/first")
    command = [shutil.which("bash"), "second"]
    env = {"PATH": str(tools), "BASH_COMPAT": "32"}
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout.splitlines()[-1], done.stderr) == (str(ROOT), "")


def test_golf_asks_before_it_uses_what_only_linux_has():
    lines = [line for path in ROOT.glob("golf/**/*.py") for line in path.read_text().splitlines()]
    assert [line for line in lines if LINUX_ONLY.search(line) and "hasattr(os" not in line] == []


def test_a_mac_gets_torch_from_pypi_and_an_intel_one_is_told_why_not(tmp_path, monkeypatch):
    venv = installer.Venv(tmp_path)
    (tmp_path / "bin").mkdir()
    tool(tmp_path / "bin", "python", f'echo "$@" >> {tmp_path / "calls"}')
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(installer.platform, "machine", lambda: "arm64")
    assert installer.install_torch(venv, gpu=False)
    assert (tmp_path / "calls").read_text().endswith(f" {installer.CPU_TORCH}{os.linesep}")
    monkeypatch.setattr(installer.platform, "machine", lambda: "x86_64")
    with pytest.raises(UserError, match="Intel Macs"):
        installer.install_torch(venv, gpu=False)
