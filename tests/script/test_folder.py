"""Whatever befalls a finished run's folder, RESUME=1 gives the same model and score, or refuses."""

import itertools
import os
import shutil

import numpy as np
import pytest
from forks import QUICK, Fork
from support import make_dataset, read_result, tiny_env

import train_gpt as gpt

TRIALS = int(os.environ.get("GOLF_TEST_DAMAGE", 24))
SMALL = QUICK | {"NUM_LAYERS": 1, "VE_ENABLED": 0, "WINDOW_ATTN_SIZE": 0, "ITERATIONS": 3, "RESUME": 1}
FILES = [f"run/{name}" for name in ("weights.pt", "model.bin", "run.json", "result.json", "log.txt", "train_gpt.py")]
FILES += ["run.txt", "run/losses.npy", "run/metrics.jsonl"]
HARMS = ["delete", "empty", "cut", "another seed's", "another script's", "exchange"]
OTHER_MODEL = [("self.head(norm(hidden))", "self.head(1.1 * norm(hidden))")]
COMMENT = [("Json = dict[str, Any]\n", "Json = dict[str, Any]  # A comment.\n")]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("data") / "tiny", val_documents=3)


@pytest.fixture(scope="module")
def runs(dataset, tmp_path_factory):
    """The OUT_DIR of the run, and of two that are nearly it."""
    root = tmp_path_factory.mktemp("runs")
    assert resume(dataset, root / "ours") == resume(dataset, root / "another seed's", SEED=2) == 0
    assert Fork(root, dataset, OTHER_MODEL).status(**SMALL, OUT_DIR=root / "another script's") == 0
    return root


@pytest.fixture
def out(runs, tmp_path):
    return shutil.copytree(runs / "ours", tmp_path / "logs")


def resume(dataset, out, **settings):
    return gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=out, **SMALL | settings))


def snapshot(out):
    return {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*") if path.is_file()}


def harm(out, runs, name, how, other="run/run.json"):
    path = out / name
    content = gpt.content_of(path)
    if how == "delete":
        path.unlink(missing_ok=True)
    elif how == "exchange":
        path.write_bytes(gpt.content_of(out / other))
        (out / other).write_bytes(content)
    else:
        path.write_bytes(
            content[: len(content) // 2 * (how == "cut")] if how in HARMS[:3] else (runs / how / name).read_bytes()
        )


def assert_same_run(out, runs):
    ours = runs / "ours/run"
    assert (out / "run/model.bin").read_bytes() == (ours / "model.bin").read_bytes()
    assert read_result(out / "run")["val_bpb"] == read_result(ours)["val_bpb"]
    assert (out / "run/train_gpt.py").read_bytes() == gpt.SOURCE
    assert (out / "run/log.txt").read_bytes() == (out / "run.txt").read_bytes()


def assert_same_run_or_refused(dataset, out, runs, capsys):
    before = snapshot(out)
    capsys.readouterr()
    status = resume(dataset, out)
    output = capsys.readouterr()
    if status:
        assert status == 2 and output.err.startswith("error: ") and "RUN_ID" in output.err and snapshot(out) == before
        return "refused"
    assert_same_run(out, runs)
    sound = {(folder / "run" / name).read_bytes() for folder in runs.glob("*'s") for name in gpt.STAGE_OF}
    assert sound & set(before.values()) <= set(snapshot(out).values()), "another run's model was overwritten"
    if "train_loss" in output.out:
        assert not any(before.get(f"run/{name}") == (runs / "ours/run" / name).read_bytes() for name in gpt.STAGE_OF)
        assert "WARNING" in output.out
    return output.out


@pytest.mark.parametrize("how", HARMS[:5])
@pytest.mark.parametrize("name", FILES[:7])
def test_one_harmed_file_is_rebuilt(dataset, out, runs, capsys, name, how):
    harm(out, runs, name, how)
    outcome = assert_same_run_or_refused(dataset, out, runs, capsys)
    assert (outcome == "refused") == (name == "run/run.json" and how not in HARMS[:3])
    assert ("export_pass" in outcome) == (name == "run/model.bin")
    assert b"\ntrained: " in (out / "run/log.txt").read_bytes()


@pytest.mark.parametrize("seed", range(TRIALS))
def test_any_two_harmed_files_give_the_same_run_or_a_refusal(dataset, out, runs, capsys, seed):
    rng = np.random.default_rng(seed)
    names = FILES[:4] if seed % 2 else FILES  # Those that depend on each other, in half of the trials.
    first, second = rng.choice(names, 2, replace=False)
    if (how := rng.choice(HARMS)) != "exchange":
        harm(out, runs, second, rng.choice(HARMS[:5]))
    harm(out, runs, first, how, second)
    assert_same_run_or_refused(dataset, out, runs, capsys)


@pytest.mark.parametrize("how", ["delete", "empty"])
def test_without_its_notes_and_its_result_a_run_goes_on_from_its_weights(dataset, out, runs, capsys, how):
    for name in ("run/run.json", "run/result.json"):
        harm(out, runs, name, how)
    assert "export_pass" in assert_same_run_or_refused(dataset, out, runs, capsys)
    assert read_result(out / "run")["steps"] == 3


class Killed(BaseException):
    pass


@pytest.mark.parametrize("again", [False, True], ids=["a first launch", "scoring again"])
def test_a_kill_between_any_two_writes_loses_nothing(dataset, runs, tmp_path, monkeypatch, capsys, again):
    write = gpt.write_atomically
    for count in itertools.count():
        out = tmp_path / str(count)
        left = iter(range(count))
        if again:
            shutil.copytree(runs / "ours", out)

        def mortal(path, content, out=out, left=left):
            if out in path.parents and next(left, None) is None:
                raise Killed
            write(path, content)

        with monkeypatch.context() as patch:
            patch.setattr(gpt, "write_atomically", mortal)
            try:
                resume(dataset, out, **{"EVAL_SEQ_LEN": 48} if again else {})
                break
            except Killed:
                had_weights = (out / "run/weights.pt").exists()
        capsys.readouterr()
        assert resume(dataset, out) == 0 and ("train_loss" in capsys.readouterr().out) != had_weights
        assert_same_run(out, runs)
    assert count >= 9


def test_a_paused_run_that_has_lost_its_notes_still_knows_its_settings(dataset, tmp_path, capsys):
    assert resume(dataset, tmp_path, EXIT_AFTER_SECONDS=1e-9) == 0
    (tmp_path / "run/run.json").unlink()
    assert resume(dataset, tmp_path, MATRIX_LR=0.5) == 2 and "MATRIX_LR=0.025" in capsys.readouterr().err
    assert resume(dataset, tmp_path) == 0 and "resumed step:1" in capsys.readouterr().out


def test_another_runs_checkpoint_is_passed_over(dataset, runs, tmp_path, capsys):
    for seed, out in ((2, tmp_path / "other"), (1337, tmp_path)):
        assert resume(dataset, out, SEED=seed, EXIT_AFTER_SECONDS=1e-9) == 0
    shutil.copy(tmp_path / "other/run/checkpoint_00000001.pt", tmp_path / "run/checkpoint_00000002.pt")
    assert resume(dataset, tmp_path) == 0 and "is another run's" in capsys.readouterr().out
    assert_same_run(tmp_path, runs)


def test_a_score_is_kept_although_the_count_of_attempts_was_lost(dataset, out):
    assert resume(dataset, out, EVAL_SEQ_LEN=48) == 0
    for name in ("run.json", "result.json"):
        (out / "run" / name).unlink()
    assert resume(dataset, out, EVAL_SEQ_LEN=40) == resume(dataset, out, EVAL_SEQ_LEN=36) == 0
    assert [read_result(out / f"run/scores/{n}")["config"]["eval_seq_len"] for n in (1, 2)] == [64, 40]


def test_the_folder_alone_is_the_whole_run_wherever_it_goes(dataset, runs, tmp_path, capsys):
    shutil.copytree(runs / "ours/run", tmp_path / "elsewhere/renamed")
    assert resume(dataset, tmp_path / "elsewhere", RUN_ID="renamed", EVAL_SEQ_LEN=48) == 0
    assert (tmp_path / "elsewhere/renamed.txt").read_bytes().startswith((runs / "ours/run.txt").read_bytes())
    assert "train_loss" not in capsys.readouterr().out


def test_a_lost_log_is_told_of_and_does_not_pass_for_the_training(dataset, out):
    for name in ("run.txt", "run/log.txt"):
        (out / name).unlink()
    assert resume(dataset, out) == 0
    assert read_result(out / "run")["warnings"] == ["the log of the training is lost, so this run cannot be recorded."]


def test_a_finished_run_says_that_an_edit_has_not_run(dataset, out, tmp_path, capsys):
    before = snapshot(out)
    assert Fork(tmp_path, dataset, OTHER_MODEL).status(**SMALL, OUT_DIR=out) == 0
    assert "your edit has not run" in capsys.readouterr().out and before.items() <= snapshot(out).items()


def test_scoring_again_keeps_each_earlier_score_as_a_whole_run(dataset, out, tmp_path, capsys):
    first = snapshot(out / "run")
    edited = Fork(tmp_path, dataset, COMMENT)
    assert edited.status(**SMALL, OUT_DIR=out, EVAL_SEQ_LEN=48) == 0
    assert "not the one that trained the model" in capsys.readouterr().out
    second = read_result(out / "run")
    assert resume(dataset, out, EVAL_SEQ_LEN=40) == 0
    kept = snapshot(out / "run/scores/1")
    assert kept.items() <= first.items() and set(kept) >= {
        "result.json",
        "log.txt",
        "train_gpt.py",
        "model.bin",
        "losses.npy",
    }
    assert read_result(out / "run/scores/2") == second
    assert (out / "run/scores/2/train_gpt.py").read_bytes() == edited.path.read_bytes()
    assert all((out / "run" / name).read_bytes() == first[name] for name in ("train_gpt.py", "weights.pt", "model.bin"))


def test_a_script_that_cannot_read_the_model_changes_nothing(dataset, out, tmp_path, capsys):
    before = snapshot(out)
    place = "        self.embed = Input(cfg)\n"
    edited = Fork(tmp_path, dataset, [(place, f"{place}        self.extra = filled(1, 1)\n")])
    assert edited.status(**SMALL, OUT_DIR=out, EVAL_SEQ_LEN=48) == 2
    assert "Use the script that wrote it" in capsys.readouterr().err and snapshot(out) == before
