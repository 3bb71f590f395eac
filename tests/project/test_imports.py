"""The shape of the golf package."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

from support import ROOT

import train_gpt
from golf.launch import start

IMPORTS_SCRIPT = re.compile(r'^ *(import|from) train_gpt\b|import_module\("train_gpt', re.MULTILINE)


def room_of(parts):
    """The folder that holds a module. Each module directly under golf/ is a room of its own."""
    folders = [parts[:depth] for depth in range(2, len(parts) + 1) if ROOT.joinpath(*parts[:depth]).is_dir()]
    return ".".join(folders[-1] if folders else parts[:2])


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "golf":
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def test_no_folders_import_each_other_in_a_circle():
    needs = defaultdict(set)
    for path in ROOT.glob("golf/**/*.py"):
        room = room_of(path.relative_to(ROOT).with_suffix("").parts)
        needs[room] |= set(map(room_of, imported_by(path))) - {room}
    order = list(TopologicalSorter(needs).static_order())  # It raises on a circle, and names it.
    assert order.index("golf.errors") < order.index("golf.script") < order.index("golf.launch")


def test_what_runs_before_the_install_needs_no_library():
    code = "import golf.launch.environment, golf.launch.needs, golf.cli"
    subprocess.run([sys.executable, "-B", "-S", "-E", "-c", code], cwd=ROOT, check=True)


def test_only_one_module_imports_the_script():
    importers = [path.name for path in ROOT.glob("golf/**/*.py") if IMPORTS_SCRIPT.search(path.read_text())]
    assert importers == ["inside.py"]


def test_a_fork_that_lacks_an_inner_name_is_told_so_and_still_launches(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(train_gpt, "find_data")
    command, env = start.plan({"SEED": "7"}, 0, tmp_path)
    assert command == [sys.executable, str(ROOT / "train_gpt.py")] and env == {"SEED": "7", "RECIPE": "cpu"}
    assert "this uses `find_data`" in capsys.readouterr().out
