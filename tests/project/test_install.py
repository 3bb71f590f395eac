"""The product as users get it: a fresh clone, a wheel, a git URL. Each borrows the libraries of the tests."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT, process_env, read_result, tiny_env

from golf.environment import Venv


def run(*command, cwd, **env):
    done = subprocess.run(command, cwd=cwd, env=process_env(env) | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """The working tree's product files as a repository, under a name with a space in it."""
    folder = tmp_path / "my clone"
    shutil.copytree(ROOT / "golf", folder / "golf", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("train_gpt.py", "run.sh", "pyproject.toml", "requirements.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Test"]):
        run("git", *words, cwd=folder)
    return folder


def test_run_sh_takes_a_fresh_clone_to_a_score_from_another_folder(clone, tmp_path):
    (clone / ".venv/bin").mkdir(parents=True)  # As an install that was cut at once leaves it.
    short = {
        "SEED": "7",
        "ITERATIONS": "12",
        "WARMDOWN_ITERS": "6",
        "EVAL_MODE": "plain",
        "GPTQ_CALIBRATION_BATCHES": "2",
    }
    output = run(clone / "run.sh", cwd=tmp_path, PYTHON=sys.executable, PACK="1", **short)
    result = read_result(tmp_path / "logs/cpu_s7")
    assert "reusing the torch" in output and "no GPU found" in output
    assert result["data"]["name"] == "python_docs" and result["val_loss"] < 6.5 and result["bytes_code"] < 35_000


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_trains(clone, dataset, tmp_path, source):
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=tmp_path)
    venv, target = Venv(tmp_path / "env"), f"git+{clone.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", clone, cwd=tmp_path)
        target = str(next(tmp_path.glob("dist/*.whl")))
    assert venv.pip("--no-deps", target)
    venv.borrow(sysconfig.get_path("purelib"))
    shutil.rmtree(clone)
    found = run(venv.python, "-c", "import golf, train_gpt; print(golf.__file__, train_gpt.__file__)", cwd=tmp_path)
    assert all(path.startswith(str(venv.folder)) for path in found.split())
    run(venv.python, "-m", "train_gpt", cwd=tmp_path, **tiny_env(DATA_PATH=dataset))
    assert read_result(tmp_path / "logs/run")["steps"] == 12
    assert "data build" in run(venv.folder / "bin/golf", "--help", cwd=tmp_path)
