import io
import sys

import pytest

from golf import cli
from golf.errors import UserError, require
from golf.files import read_text


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*name.split(), "--help"])
    assert capsys.readouterr().out.startswith(f"usage: golf {name} ")


def test_an_unknown_command_lists_the_known_ones_of_its_group(capsys):
    assert cli.main(["data", "fletch"]) == 2
    assert "data fetch" in (errors := capsys.readouterr().err) and "verify" not in errors
    assert cli.main([]) == 0 and "verify" in capsys.readouterr().out


def test_a_missing_library_is_one_line_with_the_command_that_installs_it(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "golf.script.pack", raising=False)
    monkeypatch.setitem(sys.modules, "python_minifier", None)
    assert cli.main(["pack"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: `golf pack` needs python_minifier.")
    assert line.endswith("-m pip install python_minifier")


def test_a_terminal_that_lacks_a_character_gets_its_code(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    (tmp_path / "a.py").write_text("print(1)\n")
    assert cli.main(["pack", str(tmp_path / "a.py"), "--out", str(tmp_path / "café.py")]) == 0
    assert rb"caf\xe9.py" in terminal.buffer.getvalue()


def test_a_missing_extra_is_named():
    with pytest.raises(UserError, match=r'pip install "\.\[bench\]"'):
        require("no_such_library", "bench")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_text_reads_the_same_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "t").write_bytes("name = 'café'\r\nseeds = 3\r\n".encode(encoding))
    assert read_text(tmp_path / "t") == "name = 'café'\nseeds = 3\n"
