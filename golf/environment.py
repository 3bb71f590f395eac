"""Make the checkout's .venv ready, for run.sh and tests/run. It runs before anything is installed.

usage: python -m golf.environment [EXTRA]
"""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from golf.errors import UserError

ROOT = Path(__file__).resolve().parent.parent
TORCH_INDEX = "https://download.pytorch.org/whl"
GPU_TORCH, CPU_TORCH = "torch==2.9.1", "torch==2.13.0"
FA3_WHEEL = f"{TORCH_INDEX}/cu128/flash_attn_3-3.0.0-cp39-abi3-manylinux_2_28_x86_64.whl"
LIBRARIES = ("numpy", "sentencepiece", "constriction", "numba", "huggingface_hub", "tqdm")
FIND_TORCH = """
import pathlib, sys, torch
if torch.__version__ >= "2.9.1" and (torch.version.cuda or sys.argv[1] == "cpu"):
    print(pathlib.Path(torch.__file__).parent.parent)
"""


def output_of(*command: str | Path) -> str | None:
    """What a command prints, or None if it fails or does not exist."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        return None
    return done.stdout.strip() if done.returncode == 0 else None


def gpu_capabilities(env: Mapping[str, str]) -> list[str]:
    """Each GPU's compute capability, as the driver reports it: "9.0" is Hopper."""
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    return (output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader") or "").split()


class Venv:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "bin/python"

    def imports(self, *modules: str) -> bool:
        return output_of(self.python, "-c", f"import {', '.join(modules)}") is not None

    def pip(self, *arguments: str, quiet: bool = False) -> bool:
        # Debian's Python makes environments without pip; the one outside can serve them.
        own = self.imports("pip")
        pip = [str(self.python), "-m", "pip"] if own else [sys.executable, "-m", "pip", "--python", str(self.python)]
        command = [*pip, "install", "--quiet", *arguments]
        return subprocess.run(command, capture_output=quiet, check=False).returncode == 0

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


def provide_torch(venv: Venv, gpu: bool) -> None:
    kind = "gpu" if gpu else "cpu"
    if output_of(venv.python, "-c", FIND_TORCH, kind):
        return
    if installed := output_of(sys.executable, "-c", FIND_TORCH, kind):
        venv.borrow(installed)
        if output_of(venv.python, "-c", FIND_TORCH, kind):
            print(f"reusing the torch in {installed}", flush=True)
            return
    print(f"installing {GPU_TORCH + ' for CUDA 12.8' if gpu else CPU_TORCH + ' for the CPU'}", flush=True)
    force = "--force-reinstall"  # A cut install can leave torch listed but broken.
    if gpu:
        done = venv.pip(force, GPU_TORCH, "--index-url", f"{TORCH_INDEX}/cu128")
    else:
        # On Linux, PyPI's build brings gigabytes of CUDA. Try the user's own sources before torch's index.
        wanted = CPU_TORCH + "+cpu" * (sys.platform == "linux")
        done = venv.pip(force, wanted, quiet=True) or venv.pip(force, wanted, "--extra-index-url", f"{TORCH_INDEX}/cpu")
    if not done:
        raise UserError("could not install torch; pip's message is above. Check the network and the free space.")


def provide_project(venv: Venv, extra: str) -> None:
    print(f"installing what is missing into {venv.folder}", flush=True)
    if not venv.pip("--editable", f"{ROOT}[{extra}]" if extra else str(ROOT)):
        raise UserError("could not install the libraries; pip's message is above. Mend that and run this again.")
    for name in LIBRARIES:
        if not (venv.imports(name) or (venv.pip("--force-reinstall", name) and venv.imports(name))):
            raise UserError(f"{name} is installed but does not import. Delete {venv.folder} and run this again.")


def provide_flash_attention(venv: Venv, env: Mapping[str, str]) -> None:
    """Without it a Hopper run is slower, and nobody should pay for that unless they chose to."""
    modules = ("torch", "flash_attn_interface")
    if env.get("ATTENTION", "auto") not in ("auto", "fa3") or venv.imports(*modules):
        return
    print("installing FlashAttention 3", flush=True)
    if not (venv.pip(FA3_WHEEL) and venv.imports(*modules)) and not env.get("ATTENTION"):
        raise UserError(
            "FlashAttention 3 did not install or does not import; its wheel needs a torch for CUDA 12.8. "
            "To run without it, more slowly, set ATTENTION=auto."
        )


def check_compiler(env: Mapping[str, str]) -> None:
    """Triton builds a small C launcher for each kernel, and bare images lack what that takes."""
    header = Path(sysconfig.get_path("include"), "Python.h")
    compiler = env.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if env.get("COMPILE") != "0" and not (compiler and header.exists()):
        raise UserError("torch.compile needs a C compiler and Python.h. Run: apt-get install gcc python3-dev")


def provide(venv: Venv, env: Mapping[str, str], extra: str = "") -> None:
    if gpus := gpu_capabilities(env):
        check_compiler(env)
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + f"{ROOT}{bool(gpus)}".encode()).hexdigest()
    stamp = venv.folder / f"ready{'-' + extra if extra else ''}"  # Written last, so a cut install has none.
    if not (stamp.exists() and stamp.read_text() == wanted and venv.imports("torch", *LIBRARIES)):
        venv.create()
        provide_torch(venv, bool(gpus))
        provide_project(venv, extra)
        stamp.write_text(wanted)
    if "9.0" in gpus:
        provide_flash_attention(venv, env)


def main() -> int:
    venv = Venv(ROOT / ".venv")
    try:
        venv.folder.mkdir(exist_ok=True)
        with (venv.folder / "lock").open("w") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)  # Several machines may share the checkout.
            provide(venv, os.environ, *sys.argv[1:2])
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
