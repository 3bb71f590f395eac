"""Which interpreter run.sh chooses and what it installs, against a stand-in for pip and the driver."""

import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from golf.errors import UserError
from golf.launch import environment, installer

OWN = Path(sys.executable)
JOB = {"torch", "numpy", "sentencepiece"}
FA3 = "flash_attn_interface"
FA3_FILE = "flash_attn_3-3.0.0-cp39-abi3-manylinux_2_28_x86_64.whl"


class FakeVenv(installer.Venv):
    def __init__(self, folder, outside):
        super().__init__(folder)
        self.outside, self.modules = outside, set()
        self.installs, self.failing, self.borrowed, self.version = [], (), None, (23, 0)

    def create(self):
        pass

    def borrow(self, site_packages):
        self.borrowed = site_packages
        self.modules |= self.outside

    def imports(self, *modules):
        return self.modules >= set(modules)

    def pip_version(self):
        return self.version

    def pip(self, *arguments, quiet=False):
        self.installs.append(line := " ".join(arguments))
        if any(word in line for word in self.failing) or ("torch==" in line and self.version < (23, 2)):
            return False
        if "--upgrade pip" in line:
            self.version = (25, 0)
        gains = {"torch==": ["torch"], "--editable": installer.LIBRARIES, "flash_attn_3": [FA3]}
        self.modules.update(*(modules for word, modules in gains.items() if word in line))
        return True


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(gpus="", has=(), cuda="12.8", online=True):
        """`has` is the modules of the user's own interpreter."""
        venv = FakeVenv(tmp_path / ".venv", set(has))

        def modules_of(python):
            return venv.modules if python == venv.python else venv.outside

        def examine(python, gpu, env):
            return environment.Interpreter(python, sorted(JOB - modules_of(python)), cuda, FA3 in modules_of(python))

        monkeypatch.setattr(installer, "output_of", lambda python, *_: "/opt/site" * ("torch" in modules_of(python)))
        monkeypatch.setattr(environment, "output_of", lambda *_: gpus)
        monkeypatch.setattr(environment, "examine", examine)
        monkeypatch.setattr(environment, "answers", lambda _: online)
        return venv

    return make


@pytest.mark.parametrize(
    ("gpus", "torch", "flash"),
    [("", "torch==2.13.0", False), ("8.9", "torch==2.9.1 --index-url", False), ("9.0\n9.0", "/cu128", True)],
)
def test_a_bare_machine_gets_a_new_pip_and_then_the_right_torch_once(machine, gpus, torch, flash):
    venv = machine(gpus)
    assert environment.provide(venv, {}) == venv.python
    assert "--upgrade pip" in venv.installs[0] and torch in venv.installs[1]
    assert (FA3 in venv.modules) == flash
    venv.installs.clear()
    assert environment.provide(venv, {}) == venv.python
    assert venv.installs == []


@pytest.mark.parametrize(("gpus", "has"), [("", JOB), ("8.0", JOB), ("9.0", {*JOB, FA3})])
def test_an_interpreter_that_can_run_the_job_is_used_as_it_is(machine, gpus, has):
    venv = machine(gpus, has)
    assert environment.provide(venv, {}) == OWN
    assert not venv.folder.exists()


def test_between_two_that_can_run_it_the_venv_wins_unless_python_is_set_or_it_lacks_flash_attention(machine):
    venv = machine("8.0", JOB)
    venv.modules |= JOB
    assert environment.provide(venv, {}) == venv.python
    assert environment.provide(venv, {"PYTHON": "python3"}) == OWN
    venv = machine("9.0", {*JOB, FA3})
    venv.modules |= JOB
    assert environment.provide(venv, {}) == OWN


def test_the_tests_always_get_the_venv_with_their_extra(machine):
    venv = machine(has=JOB)
    assert environment.provide(venv, {}, "test") == venv.python
    assert venv.installs[-1].endswith("[test]")


def test_a_gpu_machine_with_no_c_compiler_is_told_before_anything_is_installed(machine, monkeypatch):
    monkeypatch.setattr(environment.shutil, "which", lambda _: None)
    with pytest.raises(UserError, match="apt-get install gcc"):
        environment.provide(venv := machine("9.0"), {})
    assert venv.installs == []


def test_an_installed_torch_is_reused(machine):
    environment.provide(venv := machine(has={"torch"}), {})
    assert venv.borrowed == "/opt/site" and not any("torch==" in line for line in venv.installs)


@pytest.mark.parametrize(
    ("failing", "env", "cause"),
    [
        ("--upgrade pip", {}, "pip 23.0 cannot use PyTorch's index"),
        ("torch==", {}, "pip's message above has the cause"),
        ("--upgrade pip", {"PIP_NO_INDEX": "1"}, "PIP_NO_INDEX is set"),
    ],
)
def test_a_torch_that_does_not_install_is_blamed_on_its_cause(machine, failing, env, cause):
    venv = machine("8.0")
    venv.failing = (failing,)
    with pytest.raises(UserError, match=cause):
        environment.provide(venv, env)


def test_a_python_with_no_pip_is_told_how_to_get_one(machine):
    venv = machine()
    venv.version = ()
    with pytest.raises(UserError, match="apt-get install python3-venv"):
        environment.provide(venv, {})


def test_a_half_finished_or_broken_install_is_repaired(machine):
    venv = machine()
    venv.failing = ("--editable",)
    with pytest.raises(UserError, match="run this again"):
        environment.provide(venv, {})
    venv.failing = ()
    for lost in ("sentencepiece", "torch"):
        venv.modules.discard(lost)
        environment.provide(venv, {})
        assert venv.imports("torch", *installer.LIBRARIES)


@pytest.mark.parametrize(
    ("cuda", "folder"), [("12.6", "cu126"), ("12.8", "cu128"), ("12.9", "cu129"), ("13.0", "cu130"), ("13.2", "cu130")]
)
def test_the_wheel_follows_torchs_cuda(machine, cuda, folder):
    assert environment.fa3_wheel(cuda, "x86_64") == f"https://download.pytorch.org/whl/{folder}/{FA3_FILE}"
    assert environment.fa3_wheel(cuda, "aarch64").endswith("_aarch64.whl")
    venv = machine("9.0", JOB, cuda)
    assert environment.provide(venv, {}) == venv.python
    assert f"/{folder}/flash_attn_3" in venv.installs[-1]
    assert "--force-reinstall" in venv.installs[-1]  # pip would keep another CUDA's wheel of the same version.


def test_hopper_stops_without_flash_attention_3_unless_attention_is_set(machine):
    venv = machine("9.0")
    venv.failing = ("flash_attn_3",)
    with pytest.raises(UserError, match="ATTENTION"):
        environment.provide(venv, {})
    for choice in ("auto", "torch"):
        environment.provide(venv, {"ATTENTION": choice})
    assert sum("flash_attn_3" in line for line in venv.installs) == 2


@pytest.mark.parametrize(
    ("state", "env", "read_only", "cause"),
    [
        ({"online": False}, {}, False, "does not answer.*cu128/flash_attn_3"),
        ({"cuda": "13.0"}, {"PIP_NO_INDEX": "1"}, False, "PIP_NO_INDEX.*cu130/flash_attn_3"),
        ({}, {}, True, "cannot be written.*cu128/flash_attn_3"),
        ({"cuda": "12.4"}, {}, False, "no wheel.*CUDA 12.4"),
        ({"cuda": "14.0"}, {}, False, "no wheel.*CUDA 14.0"),
    ],
)
def test_a_wheel_out_of_reach_starts_no_pip_and_writes_nothing(machine, monkeypatch, state, env, read_only, cause):
    venv = machine("9.0", JOB, **state)
    monkeypatch.setattr(environment, "writable", lambda _: not read_only)
    with pytest.raises(UserError, match=f"{cause}.*set ATTENTION=auto"):
        environment.provide(venv, env)
    assert environment.provide(venv, env | {"ATTENTION": "auto"}) == OWN
    assert venv.installs == [] and not venv.folder.exists()


def test_any_reply_counts_as_an_answer_and_a_closed_port_does_not(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:  # It refuses every method.
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert environment.answers(f"http://127.0.0.1:{server.server_port}/a.whl")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert not environment.answers(f"http://127.0.0.1:{deaf.getsockname()[1]}/a.whl")
