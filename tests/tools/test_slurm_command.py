import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from entries import STAND_IN, golf, golf_json, refusal, wait_for
from support import ROOT, read_result, tiny_env, train

from golf.launch.slurm import limit_seconds
from golf.sweep import runners

AWKWARD = "a b; $(touch ran) `touch ran` 'c' \"d\" \\ \n#SBATCH --nodes=9"
CPU = ["--gpus-per-node", 0]
# Until it is requeued, the run crawls, so that it cannot finish before Slurm's warning.
CRAWLING = """\
import os, sys, time
if __name__ == "__main__":
    del sys.path[0]  # The job's copy of this file is called train_gpt.py too.
import train_gpt
from train_gpt import Config, UserError
if __name__ == "__main__":
    if "SLURM_RESTART_COUNT" not in os.environ:
        step = train_gpt.Trainer.update
        train_gpt.Trainer.update = lambda *args: (time.sleep(2), step(*args))[1]
    sys.exit(train_gpt.main())
"""


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    (tmp_path / "my 100% runs").mkdir()
    monkeypatch.chdir(tmp_path / "my 100% runs")


def dry_run(capfd, *words):
    status, out, _ = golf(capfd, "slurm", "--dry-run", "--script", STAND_IN, *words, "RUN_ID=run")
    assert status == 0 and not Path("logs").exists()
    return out


@pytest.mark.parametrize(
    ("flags", "lines"),
    [
        ([], ["--nodes=1", "--gpus-per-node=8", "--cpus-per-task=32", "--signal=B:USR1@120", "\nprocesses=8"]),
        (["--nodes", 2, "--gpus-per-node", 4], ["--nodes=2", "--gpus-per-node=4", "\nprocesses=4"]),
        ([*CPU, "--processes-per-node", 3], ["--cpus-per-task=3", "\nprocesses=3"]),
        (["--cpus-per-node", 9, "--max-requeues", 2], ["--cpus-per-task=9", "\nmax_requeues=2"]),
        (["--partition", "a,b", "--account", "my lab"], ["--partition=a,b", '--account="my lab"']),
        (["--time", "2-12", "--warn-seconds", 300], ["--time=2-12", "--signal=B:USR1@300"]),
        (["--sbatch=--mem=0", "--sbatch=--exclusive"], ["#SBATCH --mem=0", "#SBATCH --exclusive"]),
    ],
)
def test_each_flag_reaches_the_job_script(capfd, flags, lines):
    text = dry_run(capfd, *flags)
    assert all(line + "\n" in text for line in lines) and ("--gpus-per-node" in text) == (flags[:2] != CPU)


def test_settings_stay_text(capfd):
    head = dry_run(capfd, f"NOTE={AWKWARD}").partition("\ntrap")[0]
    shown = subprocess.run(["bash", "-c", head + '\nprintf %s "$RESUME$NOTE"'], capture_output=True, text=True)
    assert shown.stdout == "1" + AWKWARD and not Path("ran").exists()


def test_a_tilde_in_a_path_is_the_home_folder(capfd, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    text = dry_run(capfd, "OUT_DIR=~/runs", "START_FROM=~/model.bin")
    assert "--output=/home/me/runs/.slurm/run.out\n" in text and "START_FROM=/home/me/model.bin\n" in text


def test_pack_runs_another_file(capfd):
    assert dry_run(capfd, "--pack") != dry_run(capfd)


def test_time_limits_are_read_as_sbatch_documents_them():
    forms = {"90": 5400, "2:30": 150, "1:00:05": 3605, "2-12": 216_000, "1-0:30": 88_200, "1-0:0:5": 86_405}
    assert {form: limit_seconds(form) for form in forms} == forms


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "RUN_ID="),
        (["RUN_ID=a", "MATRIX_RL=1"], "Did you mean MATRIX_LR?"),
        (["RUN_ID=a", "NUM_HEADS=7"], "must divide by NUM_HEADS"),
        (["RUN_ID=a", "A;B=1"], "NAME=VALUE"),
        (["RUN_ID=a", "--time", "1h"], "not a time limit"),
        (["RUN_ID=a", "--time", "3"], "no time to train"),
        (["RUN_ID=a", "--nodes", "0"], "at least 1"),
        (["RUN_ID=a", "--warn-seconds", "5"], "at least 30"),
        (["RUN_ID=a", "--partition", "a\ntouch ran"], "line break"),
        (["RUN_ID=a", "--sbatch", "mem"], "long option"),
        (["RUN_ID=a", "--script", ROOT / "golf/runs/rules.py"], "has no Config"),
        (["RUN_ID=a", "NCCL_DEBUG=INFO"], "not on PATH"),
    ],
)
def test_bad_input_is_refused_before_anything_is_queued(capfd, monkeypatch, words, cause):
    monkeypatch.setenv("PATH", "")
    assert cause in refusal(capfd, "slurm", *words) and not Path("logs").exists()


@pytest.fixture
def finish_job(capfd, tmp_path):
    """Runs a job script under bash, with stand-ins for Slurm's programs. Returns its status and its requeues."""

    def finish(srun, *flags, restarts=0):
        programs = {"srun": srun, "scontrol": '[ "$1" != requeue ] || echo "$2" >>requeued', "scancel": ":"}
        for name, body in programs.items():
            (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
            (tmp_path / name).chmod(0o755)
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)}
        status = subprocess.run(["bash", "-c", dry_run(capfd, *flags)], env=env).returncode
        return status, Path("requeued").read_text().split() if Path("requeued").exists() else []

    return finish


FINISH = "mkdir -p logs/run; touch logs/run/result.json; "


@pytest.mark.parametrize(
    ("srun", "restarts", "outcome"),
    [
        (FINISH, 0, (0, [])),
        (FINISH + "exit 1", 0, (1, [])),  # Finished, but over a limit.
        ("exit 1", 0, (1, [])),
        ("exit 0", 2, (0, ["7"])),  # EXIT_AFTER_SECONDS.
        ("exit 0", 3, (1, [])),
        ("kill -USR1 $PPID; exit 1", 0, (0, ["7"])),
        ("kill -USR1 $PPID; sleep 0.2;" + FINISH + "exit 1", 0, (0, [])),
        ("kill -TERM $PPID; exit 0", 0, (1, [])),
    ],
)
def test_only_a_paused_run_is_requeued_and_not_for_ever(finish_job, srun, restarts, outcome):
    assert finish_job(srun, "--max-requeues", 3, restarts=restarts) == outcome


def free_ports():
    """The first of three in a row, below the range that the kernel hands out."""
    for first in range(16817, 17817, 3):
        with socket.socket() as a, socket.socket() as b, socket.socket() as c:
            try:
                for offset, probe in enumerate((a, b, c)):
                    probe.bind(("127.0.0.1", first + offset))
            except OSError:
                continue
            return first
    raise AssertionError("no free ports")


@pytest.fixture
def cluster(monkeypatch):
    path = f"{os.environ['PATH']}:/usr/sbin"
    if os.getuid() or not all(shutil.which(name, path=path) for name in ("slurmctld", "slurmd", "sbatch", "munged")):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    # Not under tmp_path: munged wants a short path that everyone may enter.
    with tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as folder:
        os.chmod(folder, 0o755)
        subprocess.run([ROOT / "tests/slurm-cluster", "start", folder, str(free_ports())], check=True)
        monkeypatch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield
        subprocess.run([ROOT / "tests/slurm-cluster", "stop", folder], check=True)


def scontrol(*words):
    return subprocess.run(["scontrol", *words], capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_on_a_real_cluster_a_job_is_warned_saves_is_requeued_and_finishes(cluster, dataset, capfd, monkeypatch):
    Path("crawling.py").write_text(CRAWLING)
    settings = {"ITERATIONS": 60, "WARMUP_STEPS": 0}
    words = ["slurm", "--script", "crawling.py", "--nodes", 2, *CPU, "--time", 20, "--partition", "main"]
    monkeypatch.setenv("SBATCH_PARTITION", "the_sites_default")
    words += [f"{name}={value}" for name, value in tiny_env(DATA_PATH=dataset, **settings).items()]
    job = golf_json(capfd, *words)[1]
    output, log = Path(job["output"]), Path("logs/run.txt")
    assert f"already has job {job['job_id']}" in refusal(capfd, *words)
    Path("crawling.py").write_text("raise SystemExit('an edit after submission must not reach the job')")

    def wait_until(condition):
        wait_for(lambda: condition() or "JobState=FAILED" in scontrol("show", "job", job["job_id"]))
        assert condition(), output.read_text()

    wait_until(lambda: log.exists() and "\nstep:1/" in log.read_text())
    scontrol("update", f"JobId={job['job_id']}", "TimeLimit=2")  # Slurm's next look at the clock finds it near.
    wait_until(lambda: "Restarts=1" in scontrol("show", "job", job["job_id"]))
    scontrol("update", f"JobId={job['job_id']}", "TimeLimit=20")
    wait_until(lambda: "JobState=COMPLETED" in scontrol("show", "job", job["job_id"]))

    assert "\npaused:" in log.read_text() and "\nresumed step:" in log.read_text()
    result, alone = read_result(Path("logs/run")), train(dataset, "alone", **settings)
    assert (result["steps"], result["resumes"], result["environment"]["processes"]) == (60, 1, 2)
    assert result["float_plain_bpb"] == pytest.approx(alone["float_plain_bpb"], abs=0.02)
    Path("crawling.py").write_text(CRAWLING)
    assert "is finished" in refusal(capfd, *words)

    monkeypatch.delenv("SBATCH_PARTITION")
    monkeypatch.setattr(runners, "POLL_SECONDS", 0.5)
    variants = "[variants.good]\n[variants.bad.settings]\nFAULT = 'crash'\n"
    Path("two.toml").write_text(f"seeds = [1]\nscript = '{STAND_IN}'\nslurm.gpus_per_node = 0\n{variants}")
    status, report = golf_json(capfd, "sweep", "two.toml", "--slurm")
    assert (status, [run["status"] for run in report["runs"]]) == (1, ["passed", "unfinished"])
    assert report["runs"][1]["cause"] == "the loss is not finite"
    assert Path("logs/two/bad_seed1/starts").read_text() == "1\n"
    assert "not requeued" in Path("logs/two/.slurm/bad_seed1.out").read_text()
