"""The product as users get it: a fresh clone, a wheel, a git URL. Each borrows the libraries of the tests."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support import ROOT, process_env, read_result, tiny_env, train

from golf.launch.installer import Venv

SHORT = {"SEED": "7", "ITERATIONS": "12", "WARMDOWN_ITERS": "6", "EVAL_MODE": "plain", "GPTQ_CALIBRATION_BATCHES": "2"}
# What an int6 run on data that is not hosted can do without.
UNNEEDED = ("pip", "constriction", "numba", "huggingface_hub", "python_minifier", "matplotlib", "scipy", "tokenmonster")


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


def python_without(folder, *libraries):
    """An interpreter that has every library of the tests but these, and on which this project was never installed."""
    run(sys.executable, "-m", "venv", "--without-pip", folder, cwd=folder.parent)
    [own] = folder.glob("lib/*/site-packages")
    hidden = (*libraries, "golf", "train_gpt", "__editable__", "borrowed")
    for site in filter(Path.is_dir, map(Path, sys.path)):
        for entry in site.iterdir() if site.name.endswith("-packages") else ():
            if not (entry.name.startswith(hidden) or (own / entry.name).exists()):
                (own / entry.name).symlink_to(entry)
    return str(folder / "bin/python")


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def read_only(clone):
    """The command that runs a read-only clone's run.sh. Root must first give up its right to ignore modes."""
    run("chmod", "-R", "a-w", clone, cwd=clone)
    yield [
        *(["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.getuid() == 0 else []),
        clone / "run.sh",
    ]
    run("chmod", "-R", "u+w", clone, cwd=clone)


@pytest.mark.slow
def test_run_sh_installs_what_is_missing_and_takes_a_fresh_clone_to_a_score_from_another_folder(clone, tmp_path):
    (clone / ".venv/bin").mkdir(parents=True)  # As an install that was cut at once leaves it.
    python = python_without(tmp_path / "env", "python_minifier")
    output = run(clone / "run.sh", cwd=tmp_path, PYTHON=python, PACK="1", **SHORT)
    result = read_result(tmp_path / "logs/cpu_s7")
    assert "this run needs python_minifier" in output and "reusing the torch" in output and "no GPU found" in output
    assert result["data"]["name"] == "python_docs" and result["val_loss"] < 6.5
    assert result["bytes_code"] < 0.18 * (clone / "train_gpt.py").stat().st_size
    assert (clone / "data/datasets/python_docs").is_dir() and (clone / ".venv/bin/golf").exists()


@pytest.mark.slow
def test_run_sh_reaches_a_score_from_inside_a_read_only_clone_with_no_index(clone, read_only, tmp_path):
    python = python_without(tmp_path / "env", *UNNEEDED)
    before = files_of(clone)
    settings = {"PYTHON": python, "PIP_NO_INDEX": "1", "HOME": str(tmp_path), "XDG_DATA_HOME": "", **SHORT}
    output = run(*read_only, cwd=clone, **settings)
    logs = tmp_path / ".local/share/golf-trainer/logs"
    result = read_result(logs / "cpu_s7")
    assert f"OUT_DIR={logs}" in output
    assert result["data"]["name"] == "python_docs" and result["val_loss"] < 6.5
    assert files_of(clone) == before


@pytest.mark.slow
def test_run_sh_writes_nothing_into_a_clone_whose_job_can_run(clone, dataset, tmp_path):
    python = python_without(tmp_path / "env", *UNNEEDED, "tqdm")
    before = files_of(clone)
    run(clone / "run.sh", cwd=tmp_path, PYTHON=python, PYTHONDONTWRITEBYTECODE="", **tiny_env(DATA_PATH=dataset))
    assert read_result(tmp_path / "logs/run")["steps"] == 12
    assert files_of(clone) == before


def refusal(command, cwd, **env):
    done = subprocess.run(command, cwd=cwd, env=process_env(env) | {"PYTHONPATH": ""}, capture_output=True, text=True)
    assert done.returncode == 2, done.stdout + done.stderr
    [line] = done.stderr.splitlines()
    return line


def test_a_read_only_clone_names_just_the_libraries_that_the_job_lacks(read_only, dataset, tmp_path):
    python = python_without(tmp_path / "env", *UNNEEDED)
    line = refusal(read_only, tmp_path, PYTHON=python, **tiny_env(DATA_PATH=dataset, EXPORT="trellis"))
    assert line.endswith(f"Run: {python} -m pip install --upgrade constriction numba")

    train(dataset, tmp_path / "logs", EXPORT="trellis")
    line = refusal(read_only, tmp_path, PYTHON=python, DATA_PATH=str(dataset), START_FROM="logs/run/model.bin")
    assert line.endswith("-m pip install --upgrade constriction")


def test_a_bad_setting_is_named_and_installs_nothing(clone, tmp_path):
    assert "SEED=x" in refusal([clone / "run.sh"], tmp_path, PYTHON=sys.executable, SEED="x")
    assert not (clone / ".venv").exists()


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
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
