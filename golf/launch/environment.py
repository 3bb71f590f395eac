"""The first half of run.sh: find an interpreter that can run the job, and become `python -m golf.launch` in it.

It imports no library, and installs, into the checkout's .venv, only if no interpreter has what the job needs.
With EXTRA it launches nothing, and makes .venv ready with that extra of pyproject.toml, as tests/run wants.

usage: python -m golf.launch.environment [EXTRA]
"""

import json
import os
import platform
import shutil
import ssl
import sys
import sysconfig
import urllib.error
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from golf.errors import UserError
from golf.launch.installer import BRIEFLY, TORCH_INDEX, Venv, fill, index_is_off, output_of, say
from golf.places import ROOT, pip_command, writable

FA3_CUDA = ((12, 6), (12, 8), (12, 9), (13, 0))  # The versions for which PyTorch's index has these files.
FA3_FILES = {
    "x86_64": "flash_attn_3-3.0.0-cp39-abi3-manylinux_2_28_x86_64.whl",
    "aarch64": "flash_attn_3-3.0.0-cp39-abi3-manylinux_2_34_aarch64.whl",
}
FA3_MODULES = ("torch", "flash_attn_interface")
QUICK_SECONDS = 5  # The wait for an answer that a run can do without.


class Interpreter(NamedTuple):
    """What golf.launch.needs found when it ran there."""

    python: Path
    missing: list[str]  # The libraries that this job needs and that do not import.
    cuda: str | None = None  # torch.version.cuda
    has_fa3: bool = False


def gpu_capabilities(env: Mapping[str, str]) -> list[str]:
    """Each GPU's compute capability, as the driver reports it: "9.0" is Hopper."""
    if env.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    return (output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader") or "").split()


def check_compiler(env: Mapping[str, str]) -> None:
    """Triton builds a small C launcher for each kernel, and bare images lack what that takes."""
    header = Path(sysconfig.get_path("include"), "Python.h")
    compiler = env.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if env.get("COMPILE") != "0" and not (compiler and header.exists()):
        raise UserError("torch.compile needs a C compiler and Python.h. Run: apt-get install gcc python3-dev")


def examine(python: Path, gpu: bool, env: Mapping[str, str]) -> Interpreter:
    report = output_of(python, "-B", "-m", "golf.launch.needs", "gpu" if gpu else "cpu", env=env)
    if not report:  # There is no such interpreter, or an import killed it.
        return Interpreter(python, ["torch"])
    return Interpreter(python, **json.loads(report.splitlines()[-1]))


def best_interpreter(venv: Venv, gpu: bool, wants_fa3: bool, env: Mapping[str, str]) -> Interpreter:
    """The first that lacks nothing, or nothing but FlashAttention 3, or else the user's own."""
    own = Path(sys.executable)
    order = [own, venv.python] if env.get("PYTHON") else [venv.python, own]
    examined = {}
    for python in dict.fromkeys(order):
        found = examined[python] = examine(python, gpu, env)
        if not found.missing and (found.has_fa3 or not wants_fa3):
            return found
    return next((found for found in examined.values() if not found.missing), examined[own])


def install_libraries(venv: Venv, lacking: Interpreter, gpu: bool, env: Mapping[str, str]) -> Interpreter:
    fit_torch = "torch 2.9.1 or later" + " for CUDA" * gpu
    names = " and ".join(fit_torch if name == "torch" else name for name in lacking.missing)
    lack = f"this run needs {names}, which {lacking.python} cannot import"
    if not writable(venv.folder):
        by_hand = pip_command("--upgrade", *lacking.missing, python=lacking.python)
        raise UserError(f"{lack}, and {venv.folder} cannot be written. Run: {by_hand}")
    say(lack)
    fill(venv, gpu, env)
    filled = examine(venv.python, gpu, env)
    if filled.missing:  # An edited script may import what pyproject.toml does not list.
        by_hand = pip_command("--force-reinstall", *filled.missing, python=venv.python)
        raise UserError(f"{venv.python} still cannot import {' and '.join(filled.missing)}. Run: {by_hand}")
    return filled


def fa3_wheel(cuda: str | None, machine: str = platform.machine()) -> str | None:
    """The wheel for a torch of this CUDA version, if one is known.

    A wheel links to the runtime of its major version, so it also serves that version's later releases.
    """
    version = tuple(map(int, (cuda or "0.0").split(".")[:2]))
    fitting = [built for built in FA3_CUDA if built[0] == version[0] and built <= version]
    if not fitting or machine not in FA3_FILES:
        return None
    major, minor = max(fitting)
    return f"{TORCH_INDEX}/cu{major}{minor}/{FA3_FILES[machine]}"


def answers(url: str) -> bool:
    """Whether there is a server to talk to. What it says is for pip to judge, which has its own certificates."""
    try:
        urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=QUICK_SECONDS).close()
    except urllib.error.HTTPError:
        return True
    except (OSError, HTTPException) as error:
        return isinstance(getattr(error, "reason", None), ssl.SSLError)
    return True


def wheel_for(found: Interpreter) -> str:
    wheel = fa3_wheel(found.cuda)
    if not wheel:
        raise UserError(f"no wheel of it is known for a torch with CUDA {found.cuda}; build it from its source.")
    return wheel


def install_fa3(venv: Venv, found: Interpreter, env: Mapping[str, str]) -> None:
    """Nothing is written unless the wheel is within reach."""
    wheel = wheel_for(found)
    replace = ("--force-reinstall", "--no-deps")  # The wheels for all CUDA versions have one version number.
    by_hand = f"`{pip_command(*replace, wheel, python=found.python)}` installs it."
    if not writable(venv.folder):
        raise UserError(f"{venv.folder} cannot be written. {by_hand}")
    if index_is_off(env):
        raise UserError(f"PIP_NO_INDEX is set. {by_hand}")
    if not answers(wheel):
        raise UserError(f"its wheel's server does not answer. {by_hand}")
    fill(venv, True, env)
    wheel = wheel_for(examine(venv.python, True, env))  # An earlier .venv may have a torch of its own.
    say("installing FlashAttention 3")
    with venv.locked():
        if not (venv.imports(*FA3_MODULES) or venv.pip(*replace, *BRIEFLY, wheel)):
            raise UserError("its wheel did not install; pip's message above has the cause.")
    if not venv.imports(*FA3_MODULES):
        raise UserError(f"{wheel} does not import beside this torch.")


def add_fa3(venv: Venv, found: Interpreter, env: Mapping[str, str]) -> Path:
    """Without it a Hopper run is slower, and nobody should pay for that unless they chose to."""
    try:
        install_fa3(venv, found, env)
    except UserError as error:
        absent = f"FlashAttention 3 is missing: {error}"
        if not env.get("ATTENTION"):
            raise UserError(f"{absent} To run without it, more slowly, set ATTENTION=auto.") from None
        say(absent)
        return found.python
    return venv.python


def provide(venv: Venv, env: Mapping[str, str], extra: str = "") -> Path:
    """The interpreter to use."""
    gpus = gpu_capabilities(env)
    gpu = bool(gpus)
    if gpu:
        check_compiler(env)
    wants_fa3 = "9.0" in gpus and env.get("ATTENTION", "auto") in ("auto", "fa3")
    if extra:
        fill(venv, gpu, env, extra)
        found = examine(venv.python, gpu, env) if wants_fa3 else Interpreter(venv.python, [])
    else:
        found = best_interpreter(venv, gpu, wants_fa3, env)
        if found.missing:
            found = install_libraries(venv, found, gpu, env)
    return add_fa3(venv, found, env) if wants_fa3 and not found.has_fa3 else found.python


def main() -> int:
    extra = sys.argv[1] if sys.argv[1:] else ""
    try:
        python = provide(Venv(ROOT / ".venv"), os.environ, extra)
        if not extra:
            os.execv(python, [str(python), "-B", "-m", "golf.launch"])
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
