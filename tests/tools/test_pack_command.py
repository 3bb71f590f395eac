import os
import re
import subprocess
import sys

import pytest
from entries import golf, golf_json, refusal, write_entry
from hypothesis import example, given, settings
from hypothesis import strategies as st

from golf.script import coder
from golf.script.frozen import Script
from golf.script.minify import minify
from golf.script.pack import packer_stamp
from golf.script.source import source_beside
from golf.submit.verify import as_rows, verify

PLAIN = '''\
"""A docstring, which goes."""
from __future__ import annotations

import os
import sys
from dataclasses import dataclass, fields
from pathlib import Path

__all__ = ["Settings"]


@dataclass(frozen=True)
class Settings:
    learning_rate: float = 0.5  # A comment, which goes.
    title: str = "caf\\u00e9 \u2581"


def a_long_private_name(first_value: float, *, by_keyword: float) -> float:
    return first_value / by_keyword + first_value * by_keyword


if __name__ == "__main__":
    print([(field.name, field.type) for field in fields(Settings)], ascii(Settings()), sys.argv[1:])
    print(a_long_private_name(3, by_keyword=float(os.environ["DIVISOR"])))
    print(Path(__file__).stat().st_size)
'''
KERNELS = """\
from __future__ import annotations
import numba, numpy, torch

def triangular(values):
    running_total = 0
    for value in values:
        running_total += value
    return running_total

def make_kernel():
    import triton
    import triton.language as tl
    globals()["tl"] = tl

    @triton.jit
    def add_ramp(source_pointer, BLOCK_OF_ELEMENTS: tl.constexpr):
        offsets = tl.arange(0, BLOCK_OF_ELEMENTS)
        ramp = tl.arange(0, BLOCK_OF_ELEMENTS) + tl.zeros([BLOCK_OF_ELEMENTS], tl.int32)
        tl.store(source_pointer + offsets, tl.load(source_pointer + offsets) + ramp)

    return add_ramp

@torch.library.custom_op("packed::double", mutates_args=())
def double(tensor: torch.Tensor) -> torch.Tensor:
    return 2 * tensor

from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, compile as compile_kernel
signature = {"source_pointer": "*fp32", "BLOCK_OF_ELEMENTS": "constexpr"}
built = compile_kernel(ASTSource(make_kernel(), signature, {"BLOCK_OF_ELEMENTS": 4}), GPUTarget("cuda", 90, 32))
print("st.global" in built.asm["ptx"], numba.njit(triangular)(numpy.arange(5)), double(torch.ones(1)).item())
"""


CALLS = """
import functools
__all__ = ["public"]
def public(named_by_users): return named_by_users
def direct(never_named, named): return never_named - named
def passed(first, given_late): return first - given_late
def spread(from_a_dict): return from_a_dict
class Base:
    def __init__(self, through_super): self.value = through_super
    def method(self, on_an_object): return self.value + on_an_object
class Child(Base):
    def __init__(self): super().__init__(through_super=5)
def call(function): return function(1, given_late=3)
print(direct(9, named=2), call(passed), functools.partial(passed, first=4)(given_late=1), end=" ")
print(spread(**{"from_a_dict": 6}), Child().method(on_an_object=3), end=" ")
"""


def python(script, *words, **env):
    return subprocess.run([sys.executable, script, *words], env=os.environ | env, capture_output=True, text=True)


@pytest.fixture
def pack(tmp_path, tmp_path_factory, capfd, monkeypatch):
    def packed(source, encoding="utf-8"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))  # So that each call packs.
        (tmp_path / "in.py").write_bytes(source.encode(encoding))
        status, report = golf_json(capfd, "pack", tmp_path / "in.py", "--out", tmp_path / "new" / "out.py")
        assert status == 0 and report["bytes_out"] == (tmp_path / "new" / "out.py").stat().st_size
        return tmp_path / "new" / "out.py"

    return packed


def test_a_packed_script_behaves_the_same_and_counts_its_own_bytes(tmp_path, pack):
    packed = pack(PLAIN)
    before, after = (python(path, "word", DIVISOR="2").stdout.splitlines() for path in (tmp_path / "in.py", packed))
    assert before[:2] == after[:2] and after[1:] == ["7.5", str(packed.stat().st_size)]
    assert packed.read_bytes().isascii()


def test_triton_numba_and_custom_ops_still_compile(pack, tmp_path):
    pytest.importorskip("triton")
    done = python(pack(KERNELS), TRITON_CACHE_DIR=str(tmp_path / "cache"), TRITON_INTERPRET="0")
    assert done.stdout == "True 10 2.0\n", done.stderr


def test_packing_depends_only_on_the_text_and_is_done_once(pack):
    first = pack(PLAIN).read_text()
    assert pack(PLAIN.replace("\n", "\r\n"), "utf-16").read_text() == first == pack(first).read_text()


def test_unpack_gives_what_the_stub_would_run(pack, tmp_path, capfd):
    packed = pack(PLAIN)
    assert golf(capfd, "pack", packed, "--unpack", "--out", tmp_path / "open.py")[0] == 0
    source = (tmp_path / "open.py").read_text(encoding="utf-8")
    (tmp_path / "show.py").write_text(packed.read_text().rpartition("exec(")[0] + "print(_s, end='')")
    assert source == python(tmp_path / "show.py", PYTHONIOENCODING="utf-8").stdout
    failing_line = int(re.findall(r"line (\d+)", python(packed, DIVISOR="0").stderr)[-1])
    assert "/" in source.splitlines()[failing_line - 1]
    assert "class Settings" in source and "which goes" not in source and "a_long_private_name" not in source


def test_bad_input_loses_nothing(pack, tmp_path, capfd):
    packed, script = pack(PLAIN), tmp_path / "in.py"
    kept = packed.read_text()
    assert "overwrite the script" in refusal(capfd, "pack", script, "--out", script)
    assert "nothing to unpack" in refusal(capfd, "pack", script, "--unpack", "--out", packed)
    assert "not a plain file" in refusal(capfd, "pack", script, "--out", tmp_path)
    assert script.read_text(encoding="utf-8") == PLAIN
    script.write_text("def f(:\n")
    assert "line 1" in refusal(capfd, "pack", script, "--out", packed)
    script.write_text(re.sub('(decode\\(r".{9}).', r"\1", kept))
    assert "damaged" in refusal(capfd, "pack", script, "--unpack", "--out", packed)
    assert packed.read_text() == kept


def test_arguments_are_renamed_only_where_no_caller_can_name_them(capfd):
    small, names = minify(CALLS), {}
    exec(small, names)
    assert capfd.readouterr().out == "7 -2 3 6 8 " and names["public"](named_by_users=1) == 1
    assert "never_named" not in small


@settings(derandomize=True, database=None, deadline=None, max_examples=40)
@given(st.binary() | st.lists(st.sampled_from([b"def ", b"A", b"B", b"\0", b"\xff", b"(x)"])).map(b"".join))
@example(b"a" * 20_000 + bytes(range(256)))  # Certainty, then nothing but surprises.
def test_the_coder_gives_back_any_bytes_from_text_that_fits_in_quotes(content):
    text = coder.encode(content)
    assert coder.decode(text, len(content)) == content
    assert text.isascii() and text.isprintable() and '"' not in text


def test_f_strings_keep_to_the_quoting_of_python_3_10():
    """This can fail only where the packer runs on 3.12 or later."""
    small = minify("""print(f"{', '.join('xy')}")""")
    assert small.count(re.search("f(.)", small)[1]) == 2


def test_the_readable_source_follows_the_packed_file(pack, tmp_path, capfd):
    packed, script = pack(PLAIN), tmp_path / "in.py"
    assert source_beside(packed).read_text(encoding="utf-8") == PLAIN
    assert golf(capfd, "pack", packed, "--out", tmp_path / "moved.py")[0] == 0
    assert (tmp_path / "moved.source.py").read_text(encoding="utf-8") == PLAIN
    script.write_text("__all__ = ['Config', 'UserError']\nConfig = dict  # Why.\nclass UserError(Exception): pass\n")
    assert golf(capfd, "pack", script, "--out", packed)[0] == 0
    for frozen in (Script(script, packed=True), Script(packed, packed=False)):
        frozen.freeze(tmp_path)
        assert source_beside(frozen.frozen_path(tmp_path)).read_bytes() == script.read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "other_packer", "status"),
    [
        ("A comment", "Another comment", False, "ok"),
        ("\n", "\r\n", True, "ok"),
        ("0.5", "0.6", False, "fault"),
        ("first_value / by_keyword", "by_keyword / first_value", False, "fault"),
        ("0.5", "0.6", True, "unchecked"),
        ("class Settings", "class of Python 4", False, "unchecked"),
    ],
)
def test_verify_matches_the_source_to_the_packed_file(pack, tmp_path, old, new, other_packer, status):
    folder, packed = write_entry(tmp_path / "e"), pack(PLAIN).read_text()
    (folder / "train_gpt.py").write_text(packed.replace(packer_stamp(), "(00000000)") if other_packer else packed)
    (folder / "train_gpt.source.py").write_bytes(PLAIN.replace(old, new).encode())
    rows = as_rows(verify(folder))
    assert [row["status"] for row in rows if row["check"] == "source"] == [status]
    assert not any("code outside" in row["message"] for row in rows)


def test_a_source_beside_a_script_that_is_not_packed_is_uncounted_code(tmp_path):
    (write_entry(tmp_path / "e") / "train_gpt.source.py").write_text(PLAIN, encoding="utf-8")
    assert any("not counted: train_gpt.source.py" in finding.message for finding in verify(tmp_path / "e"))
