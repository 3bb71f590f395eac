"""Fill the checkout's .venv with torch and the project's libraries. It runs before anything is installed."""

import fcntl
import hashlib
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from golf.errors import UserError
from golf.places import ROOT, pip_command

TORCH_INDEX = "https://download.pytorch.org/whl"
GPU_TORCH, CPU_TORCH = "torch==2.9.1", "torch==2.13.0"
LIBRARIES = ("numpy", "sentencepiece", "constriction", "numba", "huggingface_hub", "tqdm")
FIND_TORCH = """
import pathlib, sys, torch
if torch.__version__ >= "2.9.1" and (torch.version.cuda or sys.argv[1] == "cpu"):
    print(pathlib.Path(torch.__file__).parent.parent)
"""
# An older pip takes typing_extensions for another package than typing-extensions, and so cannot use PyTorch's index.
OLDEST_PIP = (23, 2)
BRIEFLY = ("--retries=1", "--timeout=15")  # For what a run can do without.


def say(message: str) -> None:
    print(message, flush=True)  # Before pip's output, and before an exec drops the buffer.


def output_of(*command: str | Path, env: Mapping[str, str] | None = None) -> str | None:
    """What a command prints, or None if it fails or does not exist."""
    try:
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    except OSError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def index_is_off(env: Mapping[str, str]) -> bool:
    return env.get("PIP_NO_INDEX", "").lower() in ("1", "y", "yes", "t", "true", "on")


class Venv:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "bin/python"

    def imports(self, *modules: str) -> bool:
        return output_of(self.python, "-c", f"import {', '.join(modules)}") is not None

    def _pip_command(self) -> list[str]:
        # Debian's Python makes environments without pip; the one outside can serve them.
        if self.imports("pip"):
            return [str(self.python), "-m", "pip"]
        return [sys.executable, "-m", "pip", "--python", str(self.python)]

    def pip(self, *arguments: str, quiet: bool = False) -> bool:
        command = [*self._pip_command(), "install", "--quiet", *arguments]
        return subprocess.run(command, capture_output=quiet, check=False).returncode == 0

    def pip_version(self) -> tuple[int, ...]:
        """Empty if there is no pip that can serve this environment."""
        found = re.match(r"pip (\d+)\.(\d+)", output_of(*self._pip_command(), "--version") or "")
        return tuple(map(int, found.groups())) if found else ()

    def create(self) -> None:
        """Over an existing folder, this restores the interpreter and keeps the packages."""
        if not self.imports("sys"):
            shutil.rmtree(self.folder / "bin", ignore_errors=True)
        for flags in ([], ["--without-pip"]):
            if self.imports("pip") or output_of(sys.executable, "-m", "venv", *flags, self.folder) is not None:
                return
        raise UserError(f"could not create {self.folder}. Check the free space, and that Python has its venv module.")

    def borrow(self, site_packages: str) -> None:
        """See another environment's packages behind our own. --system-site-packages would miss an active venv."""
        own = output_of(self.python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))")
        Path(str(own), "borrowed.pth").write_text(f"import site; site.addsitedir({site_packages!r})\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Several machines may share the checkout."""
        self.folder.mkdir(exist_ok=True)
        with (self.folder / "lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            yield


def failure(what: str, env: Mapping[str, str]) -> UserError:
    if index_is_off(env):
        return UserError(f"could not install {what}: PIP_NO_INDEX is set. Unset it and run this again.")
    return UserError(f"could not install {what}; pip's message above has the cause. Mend that and run this again.")


def provide_pip(venv: Venv) -> None:
    if not venv.pip_version():
        fix = "apt-get install python3-venv" if sys.platform == "linux" else f"{sys.executable} -m ensurepip"
        raise UserError(f"{sys.executable} has no pip to install with. Run: {fix}")
    venv.pip("--upgrade", "pip", *BRIEFLY, quiet=True)  # If this fails, the pip that is there may still do.


def install_torch(venv: Venv, gpu: bool) -> bool:
    if (sys.platform, platform.machine()) == ("darwin", "x86_64"):
        raise UserError("torch has no recent build for Intel Macs. On Apple silicon, name an arm64 Python in PYTHON.")
    say(f"installing {GPU_TORCH + ' for CUDA 12.8' if gpu else CPU_TORCH + ' for the CPU'}")
    force = "--force-reinstall"  # A cut install can leave torch listed but broken.
    if gpu:
        return venv.pip(force, GPU_TORCH, "--index-url", f"{TORCH_INDEX}/cu128")
    if sys.platform != "linux":
        return venv.pip(force, CPU_TORCH)
    # On Linux, PyPI's build brings gigabytes of CUDA. Try the user's own sources before torch's index.
    wanted = f"{CPU_TORCH}+cpu"
    return venv.pip(force, wanted, quiet=True) or venv.pip(force, wanted, "--extra-index-url", f"{TORCH_INDEX}/cpu")


def provide_torch(venv: Venv, gpu: bool, env: Mapping[str, str]) -> None:
    kind = "gpu" if gpu else "cpu"
    if output_of(venv.python, "-c", FIND_TORCH, kind):
        return
    if installed := output_of(sys.executable, "-c", FIND_TORCH, kind):
        venv.borrow(installed)
        if output_of(venv.python, "-c", FIND_TORCH, kind):
            say(f"reusing the torch in {installed}")
            return
    if install_torch(venv, gpu):
        return
    version = venv.pip_version()
    if version < OLDEST_PIP and not index_is_off(env):
        raise UserError(
            f"could not install torch: pip {version[0]}.{version[1]} cannot use PyTorch's index, and its upgrade "
            f"failed. Get this to work, then run this again: {pip_command('--upgrade', 'pip', python=venv.python)}"
        )
    raise failure("torch", env)


def provide_project(venv: Venv, extra: str, env: Mapping[str, str]) -> None:
    say(f"installing what is missing into {venv.folder}")
    if not venv.pip("--editable", f"{ROOT}[{extra}]" if extra else str(ROOT)):
        raise failure("the libraries", env)
    for name in LIBRARIES:
        if not (venv.imports(name) or (venv.pip("--force-reinstall", name) and venv.imports(name))):
            raise UserError(f"{name} is installed but does not import. Delete {venv.folder} and run this again.")


def fill(venv: Venv, gpu: bool, env: Mapping[str, str], extra: str = "") -> None:
    """Install all that pyproject.toml lists, unless that was done and still imports."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + f"{ROOT}{gpu}".encode()).hexdigest()
    stamp = venv.folder / f"ready{'-' + extra if extra else ''}"  # Written last, so a cut install has none.
    with venv.locked():
        if stamp.exists() and stamp.read_text() == wanted and venv.imports("torch", *LIBRARIES):
            return
        venv.create()
        provide_pip(venv)
        provide_torch(venv, gpu, env)
        provide_project(venv, extra, env)
        stamp.write_text(wanted)
