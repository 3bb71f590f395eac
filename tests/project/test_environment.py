"""run.sh's installer, against a stand-in for pip and the driver."""

import pytest

from golf import environment
from golf.errors import UserError


class FakeVenv(environment.Venv):
    def __init__(self, folder):
        super().__init__(folder)
        self.modules, self.installs, self.failing, self.borrowed = set(), [], (), None

    def create(self):
        pass

    def borrow(self, site_packages):
        self.borrowed = site_packages
        self.modules.add("torch")

    def imports(self, *modules):
        return self.modules >= set(modules)

    def pip(self, *arguments, quiet=False):
        self.installs.append(line := " ".join(arguments))
        if any(word in line for word in self.failing):
            return False
        gains = {"torch==": ["torch"], "--editable": environment.LIBRARIES, "flash_attn_3": ["flash_attn_interface"]}
        self.modules.update(*(modules for word, modules in gains.items() if word in line))
        return True


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def make(gpus="", torch_at=""):
        venv = FakeVenv(tmp_path)

        def output_of(program, *arguments):
            if program == "nvidia-smi":
                return gpus
            return "site" * ("torch" in venv.modules) if program == venv.python else torch_at

        monkeypatch.setattr(environment, "output_of", output_of)
        return venv

    return make


@pytest.mark.parametrize(
    ("gpus", "torch", "flash"),
    [("", "torch==2.13.0", False), ("8.9", "torch==2.9.1 --index-url", False), ("9.0\n9.0", "/cu128", True)],
)
def test_a_bare_machine_gets_the_right_torch_once(machine, gpus, torch, flash):
    environment.provide(venv := machine(gpus), {})
    assert torch in venv.installs[0] and ("flash_attn_interface" in venv.modules) == flash
    venv.installs.clear()
    environment.provide(venv, {})
    assert venv.installs == []


def test_a_gpu_machine_with_no_c_compiler_is_told_before_anything_is_installed(machine, monkeypatch):
    monkeypatch.setattr(environment.shutil, "which", lambda _: None)
    with pytest.raises(UserError, match="apt-get install gcc"):
        environment.provide(venv := machine("9.0"), {})
    assert venv.installs == []


def test_an_installed_torch_is_reused(machine):
    environment.provide(venv := machine(torch_at="/opt/site"), {})
    assert venv.borrowed == "/opt/site" and not any("torch==" in line for line in venv.installs)


def test_hopper_stops_without_flash_attention_3_unless_attention_is_set(machine):
    venv = machine("9.0")
    venv.failing = ("flash_attn_3",)
    with pytest.raises(UserError, match="ATTENTION"):
        environment.provide(venv, {})
    for choice in ("auto", "torch"):
        environment.provide(venv, {"ATTENTION": choice})
    assert sum("flash_attn_3" in line for line in venv.installs) == 2


def test_a_half_finished_or_broken_install_is_repaired(machine):
    venv = machine()
    venv.failing = ("--editable",)
    with pytest.raises(UserError, match="run this again"):
        environment.provide(venv, {})
    venv.failing = ()
    for lost in ("numba", "torch"):
        venv.modules.discard(lost)
        environment.provide(venv, {})
        assert venv.imports("torch", *environment.LIBRARIES)
