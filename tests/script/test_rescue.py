"""Trained weights are never dropped: after an error, a hang-up or a lost disk, the printed command goes on."""

import errno
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile

import killable
import pytest
from support import SCRIPT, launcher, make_dataset, process_env, read_result, run_script, tiny_env, train, write_shard

import train_gpt as gpt

ONE_AT_A_TIME = {"SHUFFLE_SHARDS": 1, "EVAL_MODE": "plain"}


def after(monkeypatch, name, count, action):
    """Act once the script's function has returned this many times."""
    *path, last = name.split(".")
    owner = getattr(gpt, path[0]) if path else gpt
    real, calls = getattr(owner, last), []

    def counted(*args, **kwargs):
        result = real(*args, **kwargs)
        calls.append(1)
        if len(calls) == count:
            action()
        return result

    monkeypatch.setattr(owner, last, counted)


def printed_command(output):
    """The variables and the command of the last hint."""
    words = shlex.split(re.findall(r"^  (\S.*RESUME=1.*)$", output, re.MULTILINE)[-1])
    variables = [word for word in words if re.match(r"[A-Z_0-9]+=", word)]
    return dict(word.split("=", 1) for word in variables), words[len(variables) :]


def go_on(output):
    variables, command = printed_command(output)
    assert command == [sys.executable, str(SCRIPT)] and gpt.main(variables) == 0
    return gpt.Path(variables["OUT_DIR"], variables["RUN_ID"])


def model_of(folder):
    return (folder / "model.bin").read_bytes()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Shards so small that a run reads several."""
    return make_dataset(tmp_path_factory.mktemp("data") / "tiny", train_shards=80)


@pytest.fixture(scope="module")
def undisturbed(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    train(dataset, out, **ONE_AT_A_TIME)
    return out / "run"


@pytest.fixture
def launch(dataset, tmp_path, monkeypatch):
    """Run in this process on a copy of the data, with a temporary folder of the test's own."""
    shutil.copytree(dataset, tmp_path / "data")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    places = {"DATA_PATH": tmp_path / "data", "OUT_DIR": tmp_path / "logs"}
    return lambda **settings: gpt.main(tiny_env(**places | ONE_AT_A_TIME | settings))


def test_data_that_is_gone_for_a_moment_is_waited_for(launch, undisturbed, tmp_path, monkeypatch):
    waits = []

    def wait(seconds):
        waits.append(seconds)
        if sum(waits) >= 1.5 and (tmp_path / "away").exists():
            (tmp_path / "away").rename(tmp_path / "data")

    monkeypatch.setattr(gpt.time, "sleep", wait)
    after(monkeypatch, "Loop.step", 1, lambda: (tmp_path / "data").rename(tmp_path / "away"))
    assert launch() == 0 and sum(waits) >= 1.5 and model_of(tmp_path / "logs/run") == model_of(undisturbed)


@pytest.mark.parametrize("lead", [0, 1])
@pytest.mark.parametrize("fault", ["gone", "bad id"])
def test_data_that_cannot_be_read_saves_the_run(
    launch, dataset, undisturbed, tmp_path, monkeypatch, capsys, fault, lead
):
    def damage():
        for shard in (tmp_path / "data").glob("fineweb_train_*"):
            tokens = gpt.read_shard(shard).copy()
            tokens[100] = 60000
            write_shard(partial := tmp_path / "partial", tokens)
            shard.unlink() if fault == "gone" else partial.replace(shard)

    monkeypatch.setattr(gpt, "RETRY_SECONDS", (0,))
    monkeypatch.setattr(gpt.World, "lead", lead)
    after(monkeypatch, "warm_up", 1, damage)
    assert launch() == 2
    error = capsys.readouterr().err
    assert ("cannot read the training data" if fault == "gone" else "holds token id 60000") in error
    shutil.copytree(dataset, tmp_path / "data", dirs_exist_ok=True)
    assert model_of(go_on(error)) == model_of(undisturbed) and "resumed step:" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("where", "count"), [("Trainer.batches", 6), ("Monitor.review", 1), ("calibrate", 1), ("log_score", 1)]
)
def test_a_bug_keeps_its_traceback_and_loses_nothing(launch, undisturbed, tmp_path, monkeypatch, capsys, where, count):
    after(monkeypatch, where, count, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        launch(RUN_ID="it's mine")
    assert model_of(go_on(capsys.readouterr().err)) == model_of(undisturbed)
    assert (tmp_path / "logs/it's mine.txt").read_text().count("\nstep:2/12 train_loss") == 1


def start(dataset, out, *moment, processes=1, **settings):
    env = process_env(tiny_env(DATA_PATH=dataset, OUT_DIR=out, **ONE_AT_A_TIME | settings))
    command = [*launcher(processes), killable.__file__, *map(str, moment)]
    return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300)


@pytest.mark.slow
def test_another_rank_saves_alone_when_the_first_dies(dataset, undisturbed, tmp_path):
    done = start(dataset, tmp_path, "Loop.step", 7, "SIGKILL", 0, processes=2)
    assert done.returncode == 1 and len(list(tmp_path.glob("run/checkpoint_0000000[78].pt"))) == 1
    result = train(dataset, tmp_path, RESUME=1, **ONE_AT_A_TIME)
    assert any("momentum began again" in warning for warning in result["warnings"])
    assert result["steps"] == 12 and result["val_bpb"] == pytest.approx(read_result(undisturbed)["val_bpb"], abs=0.03)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGUSR1", "SIGXCPU"])
def test_any_signal_saves(launch, undisturbed, monkeypatch, capsys, name):
    number = signal.Signals[name]
    before = signal.signal(number, signal.SIG_DFL)  # The tests themselves may run under nohup.
    after(monkeypatch, "Loop.step", 5, lambda: signal.raise_signal(number))
    assert launch() == 75 and signal.signal(number, before) == signal.SIG_DFL
    assert model_of(go_on(capsys.readouterr().out)) == model_of(undisturbed)


def test_under_nohup_a_hang_up_changes_nothing(launch, monkeypatch):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    after(monkeypatch, "Loop.step", 5, lambda: signal.raise_signal(signal.SIGHUP))
    assert launch() == 0 and signal.signal(signal.SIGHUP, before) == signal.SIG_IGN


@pytest.mark.parametrize("nohup", [False, True])
@pytest.mark.slow
def test_a_hang_up_of_torchrun_saves_or_under_nohup_changes_nothing(dataset, tmp_path, nohup):
    env = process_env(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, RECIPE="window", ITERATIONS=30, NPROC_PER_NODE=2))
    command = ["nohup"] * nohup + [sys.executable, "-m", "golf.launch"]
    job = subprocess.Popen(
        command, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    )  # fmt: skip
    next(line for line in job.stdout if line.startswith("step:1/"))
    job.send_signal(signal.SIGHUP)
    output = job.communicate(timeout=300)[0]
    if nohup:
        assert job.returncode == 0 and read_result(tmp_path / "run")["resumes"] == 0
    else:
        assert "--nproc_per_node=2" in printed_command(output)[1] and list(tmp_path.glob("run/checkpoint_*.pt"))


@pytest.mark.parametrize(("flags", "warns"), [(os.O_WRONLY, True), (os.O_RDONLY, False)], ids=["nohup", "plain"])
def test_a_bare_torchrun_under_nohup_is_warned_of(monkeypatch, capsys, flags, warns):
    monkeypatch.setattr(gpt.fcntl, "fcntl", lambda *_: flags)
    monkeypatch.setattr(os, "getsid", lambda _: 0)
    gpt.warn_of_nohup({"TORCHELASTIC_RUN_ID": "none"}, gpt.Log())
    assert ("torchrun undoes nohup" in capsys.readouterr().out) == warns


def test_an_interrupt_names_the_run_that_it_stopped(dataset, undisturbed, tmp_path):
    shutil.copytree(undisturbed, tmp_path / "run")
    done = start(dataset, tmp_path, "calibrate", 1, "SIGINT")
    assert done.returncode == 75 and go_on(done.stderr) == tmp_path / "run_2"
    assert (tmp_path / "run_2.txt").read_text().count("\ntrained: ") == 1


@pytest.fixture
def disk(tmp_path, monkeypatch):
    """Makes `logs` a small file system, and gives a function that fills it. Without the right to mount, it pretends."""
    (folder := tmp_path / "logs").mkdir()
    mounted = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", folder], capture_output=True)
    write = gpt.write_atomically

    def fill():
        with pytest.raises(OSError, match="No space"), (folder / "ballast").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def pretend():
        held = sum(path.stat().st_size for path in folder.rglob("*"))

        def limited(path, content):
            if folder in path.parents and sum(p.stat().st_size for p in folder.rglob("*")) + len(content) > held:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            write(path, content)

        monkeypatch.setattr(gpt, "write_atomically", limited)

    yield pretend if mounted.returncode else fill
    if not mounted.returncode:
        subprocess.run(["umount", "--lazy", folder], check=True)


def assert_whole(folder, undisturbed):
    assert model_of(folder) == model_of(undisturbed)
    assert {path.name for path in folder.iterdir()} >= {path.name for path in undisturbed.iterdir()}
    log = folder.with_suffix(".txt").read_text()
    assert log.startswith(SCRIPT.read_text()) and log.splitlines()[-1].startswith("final_int8_zlib_roundtrip_exact")
    assert re.findall(r"^step:(\d+)/12 train_loss", log, re.MULTILINE) == [str(step) for step in range(1, 11)]
    assert (folder / "metrics.jsonl").read_text().count('"event": "step"') == 12


@pytest.mark.parametrize("where", ["Loop.step", "calibrate", "log_score"])
@pytest.mark.parametrize("fault", ["full", "removed"])
def test_a_lost_disk_moves_the_whole_run_to_one_folder(
    launch, undisturbed, tmp_path, monkeypatch, request, fault, where
):
    lose = request.getfixturevalue("disk") if fault == "full" else lambda: shutil.rmtree(tmp_path / "logs")
    after(monkeypatch, where, 1, lose)
    assert launch() == 0
    [rescued] = tmp_path.glob("tmp/golf_*/run")
    assert_whole(rescued, undisturbed)
    assert launch(RESUME=1, OUT_DIR=rescued.parent if fault == "removed" else tmp_path / "logs") == 0
    assert rescued.with_suffix(".txt").read_text().count("\nevaluation_attempt:") == 1


def test_a_signal_on_a_full_disk_still_leaves_a_checkpoint(launch, disk, undisturbed, monkeypatch, capsys):
    after(monkeypatch, "Loop.step", 5, lambda: (disk(), signal.raise_signal(signal.SIGTERM)))
    assert launch() == 75
    assert_whole(go_on(capsys.readouterr().out), undisturbed)


def test_an_error_after_the_folder_has_gone_still_leaves_the_weights(
    launch, undisturbed, tmp_path, monkeypatch, capsys
):
    after(monkeypatch, "calibrate", 1, lambda: (shutil.rmtree(tmp_path / "logs"), gpt.need(False, "a fault")))
    assert launch() == 2
    assert_whole(go_on(capsys.readouterr().err), undisturbed)


def test_checkpoints_give_way_to_the_weights(launch, disk, undisturbed, tmp_path, monkeypatch, capsys):
    for _ in range(2):
        assert launch(RESUME=1, EXIT_AFTER_SECONDS=1e-9) == 0
    good = sorted(tmp_path.glob("logs/run/checkpoint_*"))
    after(monkeypatch, "Loop.step", 1, disk)
    after(monkeypatch, "Monitor.review", 1, lambda: [gpt.load_state(path, "golf-checkpoint") for path in good])
    assert launch(RESUME=1, CHECKPOINT_EVERY_SECONDS=1e-9) == 0
    assert "earlier checkpoints are kept" in capsys.readouterr().out and not list(tmp_path.glob("tmp/golf_*"))
    assert_whole(tmp_path / "logs/run", undisturbed)


def test_a_resumed_run_that_must_move_takes_its_checkpoint(launch, undisturbed, tmp_path, monkeypatch, capsys):
    assert launch(RESUME=1, EXIT_AFTER_SECONDS=1e-9) == 0
    write = gpt.write_atomically

    def over_quota(path, content):
        if tmp_path / "logs" in path.parents:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        write(path, content)

    monkeypatch.setattr(gpt, "write_atomically", over_quota)
    assert launch(RESUME=1) == 0 and "resumed step:1 " in capsys.readouterr().out
    assert_whole(*tmp_path.glob("tmp/golf_*/run"), undisturbed)


@pytest.mark.parametrize("reads", range(4, 8))
def test_the_text_in_hand_lasts_until_the_ranks_agree_to_stop(launch, monkeypatch, capsys, reads):
    monkeypatch.setattr(gpt.World, "lead", 1)
    after(monkeypatch, "Prefetch._read", reads, lambda: gpt.need(False, "a bad shard"))
    assert launch(VAL_LOSS_EVERY=3) == 2 and "error: a bad shard" in capsys.readouterr().err


def test_an_edit_while_torch_is_imported_is_not_shipped(dataset, tmp_path):
    shutil.copy(SCRIPT, script := tmp_path / "train_gpt.py")
    hook = f"e == 'import' and a[0] == 'torch' and open({str(script)!r}, 'a').write('# An edit.\\n')"
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.addaudithook(lambda e, a: {hook})")
    done = run_script(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, PYTHONPATH=tmp_path, ITERATIONS=1), script=script)
    assert done.returncode == 0 and "# An edit." in script.read_text()
    assert (tmp_path / "run/train_gpt.py").read_bytes() == SCRIPT.read_bytes()
