"""No paid run is lost: kills, signals, dead ranks, full disks, damaged files and second writers."""

import gc
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import killable
import pytest
import torch
from support import FRONTIER, launcher, process_env, read_result, run_script, tiny_env, train

import train_gpt as gpt

SAVING = {"RESUME": 1, "CHECKPOINT_EVERY_SECONDS": 0.001, "WARMDOWN_ITERS": 12}
KILLS = int(os.environ.get("GOLF_TEST_KILLS", 4))


def start(dataset, out, *moment, processes=1, **settings):
    env = process_env(tiny_env(DATA_PATH=dataset, OUT_DIR=out, **SAVING | settings))
    command = [*launcher(processes), killable.__file__, *map(str, moment)]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def ended(process):
    output = process.communicate(timeout=300)[0]
    return process.returncode, output


@pytest.fixture(scope="module")
def undisturbed(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    train(dataset, out, **SAVING)
    return out / "run"


def assert_ends_the_same(dataset, out, undisturbed, **settings):
    result = train(dataset, out, **SAVING | settings)
    assert (out / "run/model.bin").read_bytes() == (undisturbed / "model.bin").read_bytes()
    assert result["val_bpb"] == read_result(undisturbed)["val_bpb"]
    return result


@pytest.mark.parametrize("seed", range(KILLS))
@pytest.mark.slow
def test_a_run_killed_at_a_random_moment_ends_with_the_same_bytes(dataset, undisturbed, tmp_path, seed):
    rng = random.Random(seed)
    moment = [
        ("Trainer.update", rng.randint(2, 13), rng.uniform(0, 0.02)),  # In training.
        ("os.fsync", rng.randint(4, 8), 0),  # In saving: a file is written and not yet renamed.
        (rng.choice(["calibrate", "keep"]), 1, rng.uniform(0, 0.03)),  # In export.
        ("RunFolder.load", 1, rng.uniform(0, 0.02)),  # In evaluation.
    ][seed % 4]
    assert ended(start(dataset, tmp_path, *moment[:2], "SIGKILL", 0, moment[2]))[0] == -signal.SIGKILL
    assert_ends_the_same(dataset, tmp_path, undisturbed)
    assert seed % 4 < 2 or (tmp_path / "run.txt").read_text().count("\ntrained: ") == 1


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
@pytest.mark.slow
def test_a_signal_saves_at_the_next_step(dataset, undisturbed, tmp_path, name):
    status, output = ended(start(dataset, tmp_path, "Loop.step", 5, name, CHECKPOINT_EVERY_SECONDS=0))
    assert status == 75 and "Traceback" not in output
    assert [path.name for path in tmp_path.glob("run/checkpoint*")] == ["checkpoint_00000005.pt"]
    saved_seconds = gpt.load_state(tmp_path / "run/checkpoint_00000005.pt", "golf-checkpoint")["position"][1]
    result = assert_ends_the_same(dataset, tmp_path, undisturbed)
    log = (tmp_path / "run.txt").read_text()
    assert result["resumes"] == 1 and f"\nresumed step:5 train_time:{1000 * saved_seconds:.0f}ms" in log
    assert log.count("=" * 100) == 1 and log.count("\nstep:3/12 train_loss") == 1
    assert int(log.split("\nstep:6/12 ")[1].split("train_time:")[1].split("ms")[0]) >= int(1000 * saved_seconds)


def test_a_signal_after_training_leaves_at_once_and_needs_no_checkpoint(dataset, undisturbed, tmp_path):
    assert ended(start(dataset, tmp_path, "calibrate", 1, "SIGTERM", CHECKPOINT_EVERY_SECONDS=0))[0] == 75
    assert_ends_the_same(dataset, tmp_path, undisturbed)
    assert (tmp_path / "run.txt").read_text().count("\ntrained: ") == 1


def pause(dataset, out, steps, **settings):
    for _ in range(steps):
        assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=out, EXIT_AFTER_SECONDS=1e-9, **SAVING | settings)) == 0


def test_frontier_resumes_at_every_step_to_the_same_bytes(dataset, tmp_path):
    settings = FRONTIER | {"ITERATIONS": 5, "EVAL_MODE": "plain"}
    train(dataset, tmp_path / "whole", **SAVING | settings)
    pause(dataset, tmp_path, 5, **settings)
    assert assert_ends_the_same(dataset, tmp_path, tmp_path / "whole/run", **settings)["resumes"] == 5


def test_the_last_two_checkpoints_are_kept_and_a_damaged_one_is_passed_over(dataset, undisturbed, tmp_path, capsys):
    pause(dataset, tmp_path, 3)
    older, newer = sorted(tmp_path.glob("run/checkpoint*"))
    assert (older.name, newer.name) == ("checkpoint_00000002.pt", "checkpoint_00000003.pt")
    newer.write_bytes(newer.read_bytes()[:-100])
    capsys.readouterr()
    assert_ends_the_same(dataset, tmp_path, undisturbed)
    assert "falling back past a checkpoint" in (output := capsys.readouterr().out) and "resumed step:2 " in output


def test_a_flipped_bit_or_pickled_code_is_refused(tmp_path):
    gpt.save_state(path := tmp_path / "c.pt", "golf-checkpoint", {"x": torch.full((1000,), 3.0)})
    path.write_bytes(path.read_bytes().replace(b"\0\0@@\0\0@@", b"\1\0@@\0\0@@", 1))
    with pytest.raises(gpt.UserError, match="damaged"):
        gpt.load_state(path, "golf-checkpoint")

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"format": Code()}, path)
    with pytest.raises(gpt.UserError, match="damaged"):
        gpt.load_state(path, "golf-checkpoint")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("damaged", [["model.bin"], ["model.bin", "weights.pt"]])
def test_a_damaged_product_is_made_again(dataset, undisturbed, tmp_path, damaged):
    shutil.copytree(undisturbed, tmp_path / "run")
    (tmp_path / "run/result.json").unlink()
    for name in damaged:
        (tmp_path / "run" / name).write_bytes(b"PK")
    assert_ends_the_same(dataset, tmp_path, undisturbed)


def test_a_finished_run_prints_its_result_and_changed_maths_is_refused(dataset, undisturbed, tmp_path, capsys):
    shutil.copytree(undisturbed, tmp_path / "run")
    assert train(dataset, tmp_path, **SAVING, MICRO_BATCH_TOKENS=64) == read_result(undisturbed)
    assert f"val_bpb:{read_result(undisturbed)['val_bpb']:.8f}" in capsys.readouterr().out
    other = shutil.copytree(dataset, tmp_path / "other", ignore=shutil.ignore_patterns("*02.bin"))
    assert gpt.main(tiny_env(DATA_PATH=other, OUT_DIR=tmp_path, **SAVING, MATRIX_LR=1)) == 2
    assert "started with MATRIX_LR=0.025, DATA_PATH=" in capsys.readouterr().err


def test_a_second_writer_is_refused(dataset, tmp_path, capsys):
    first = start(dataset, tmp_path, "Trainer.update", 3, "SIGSTOP")
    os.waitid(os.P_PID, first.pid, os.WSTOPPED)
    assert gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, **SAVING)) == 2
    first.send_signal(signal.SIGCONT)
    assert "another process is running" in capsys.readouterr().err and ended(first)[0] == 0


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_and_two_processes_resume_on_three(dataset, undisturbed, tmp_path):
    status, output = ended(start(dataset, tmp_path, "Trainer.update", 9, "SIGKILL", 1, processes=2))
    assert status == 1 and "SIGKILL" in output and "error: another rank died" in output
    done = run_script(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, **SAVING), processes=3)
    assert done.returncode == 0 and "resumed step:" in done.stdout
    ours, theirs = (gpt.read_model(folder / "weights.pt")["weights"] for folder in (tmp_path / "run", undisturbed))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


@pytest.mark.slow
def test_a_stopped_rank_ends_the_job_at_the_timeout(dataset, tmp_path):
    job = start(dataset, tmp_path, "Trainer.update", 4, "SIGSTOP", 1, processes=2, DIST_TIMEOUT_SECONDS=15)
    line = next(line for line in job.stdout if line.startswith("error:"))
    assert "no answer within DIST_TIMEOUT_SECONDS" in line
    # torchrun now kills the stopped rank, after 30 seconds of grace that the test need not wait through.
    for child in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split():
        os.kill(int(child), signal.SIGKILL)
    assert ended(job)[0] == 1


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_on_every_rank(dataset, tmp_path):
    job = start(dataset, tmp_path, "launch", 1, "SIGCONT", processes=2, CHECKPOINT_EVERY_SECONDS=0, ITERATIONS=10**6)
    next(line for line in job.stdout if line.startswith("step:2/"))
    job.terminate()
    assert "paused: " in ended(job)[1] and len(list(tmp_path.glob("run/checkpoint_*.pt"))) == 1


@pytest.mark.slow
def test_memory_does_not_grow(dataset, tmp_path, monkeypatch):
    steps, update, held = int(os.environ.get("GOLF_TEST_STEPS", 600)), gpt.Trainer.update, []

    def watched(trainer, plan):
        if trainer.step in (steps // 5, steps - 1):
            gc.collect()
            tensors = sum(type(x) is torch.Tensor for x in gc.get_objects())
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            held.append((tensors, resident))
        return update(trainer, plan)

    monkeypatch.setattr(gpt.Trainer, "update", watched)
    small = {"NUM_LAYERS": 1, "VE_ENABLED": 0, "WINDOW_ATTN_SIZE": 0, "NUM_GPUS_LONG": 0, "TRAIN_BATCH_TOKENS": 256}
    train(dataset, tmp_path, ITERATIONS=steps, SWA_ENABLED=0, **small)
    print(held)
    assert held[1][0] <= held[0][0] and held[1][1] < held[0][1] + 5e6
