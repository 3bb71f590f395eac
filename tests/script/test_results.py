"""What a run says of its result, and scoring the same model again."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from support import FRONTIER, read_result, tiny_config, tiny_env, train

import train_gpt as gpt

LOOPS = FRONTIER | {"EXPORT": "int6", "EVAL_MODE": "plain"}


@pytest.fixture(scope="module")
def finished(dataset, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    train(dataset, out)
    return out


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "logs")


def status(dataset, out, **settings):
    return gpt.main(tiny_env(DATA_PATH=dataset, OUT_DIR=out, **settings))


def test_a_sound_run_has_no_warning_and_ends_with_one_plain_line(dataset, out, capsys):
    result = train(dataset, out, RESUME=1)
    lost = result["artifact_plain_bpb"] - result["float_plain_bpb"]
    line = f"done: {result['val_bpb']:.4f} bits per byte; the export lost {lost:.4f}; the model is {out}/run/model.bin"
    assert capsys.readouterr().out.splitlines()[-1] == line and result["warnings"] == []
    losses = np.load(out / "run/losses.npy")
    assert len(losses) == result["val_tokens"] and losses.mean(dtype=float) == pytest.approx(result["val_loss"])


def test_bits_a_weight_are_given_before_the_clock_and_the_export_uses_them(dataset, tmp_path, capsys):
    result = train(dataset, tmp_path, ARTIFACT_BYTES=len(gpt.SOURCE) + 30000, LATE_QAT_THRESHOLD=0)
    promised = float(re.search(r"^bits_per_weight:(\S+)", capsys.readouterr().out.split("\nstep:1/")[0], re.M)[1])
    weights = gpt.read_model(tmp_path / "run/weights.pt")["weights"]
    matrices = sum(weight.numel() for name, weight in weights.items() if name.endswith(".weight"))
    assert promised == pytest.approx(8 * (30000 - 2 * (result["model_params"] - matrices)) / matrices, abs=0.005)
    assert promised - 0.05 < result["bits_per_weight"] <= promised + 0.005


def test_a_finished_run_is_scored_again_as_if_it_had_asked_for_that(dataset, finished, out, tmp_path):
    knobs = {"EVAL_SEQ_LEN": 48, "EVAL_STRIDE": 8}
    again, fresh = train(dataset, out, RESUME=1, **knobs), train(dataset, tmp_path / "fresh", **knobs)
    first = read_result(finished / "run")
    assert (out / "run/model.bin").read_bytes() == (finished / "run/model.bin").read_bytes()
    for key in ("val_bpb", "artifact_plain_bpb", "float_plain_bpb"):
        assert first[key] != again[key] == pytest.approx(fresh[key], abs=1e-6)
    assert again["train_seconds"] == first["train_seconds"] and again["warnings"] == []
    attempts = [(attempt["settings"]["eval_stride"], attempt["val_bpb"]) for attempt in again["evaluations"]]
    assert attempts == [(32, first["val_bpb"]), (8, again["val_bpb"])]
    assert train(dataset, out, RESUME=1, **knobs) == again
    log = (out / "run.txt").read_text()
    assert re.findall(r"^evaluation_attempt:(\d)", log, re.M) == ["1", "2"] and log.count("\ntrained: ") == 1


def test_a_failed_evaluation_is_mended_without_training_and_stays_on_record(dataset, tmp_path, capsys):
    adapting = {"RESUME": 1, "TTT_ENABLED": 1, "TTT_CHUNK_TOKENS": 1024, "TTT_EPOCHS": 2, "EVAL_MODE": "plain"}
    assert status(dataset, tmp_path, **adapting, TTT_LR=1e18) == 2
    assert "not finite" in (error := capsys.readouterr().err) and "go on with" in error
    harmful = train(dataset, tmp_path, **adapting, TTT_LR=5)
    assert len(harmful["warnings"]) == 1 and "worse than the frozen model's" in harmful["warnings"][0]
    assert not train(dataset, tmp_path, **adapting, MAX_EVAL_SECONDS=1e-6)["verdict"]["eval_time"]
    mended = train(dataset, tmp_path, **adapting)
    assert all(mended["verdict"].values()) and mended["warnings"] == []
    assert status(dataset, tmp_path, **adapting, TTT_LR=1e18) == 2
    kept = read_result(tmp_path / "run")
    assert [attempt["val_bpb"] is None for attempt in kept["evaluations"]] == [True, False, False, False, True]
    assert kept["val_bpb"] == mended["val_bpb"] and (tmp_path / "run.txt").read_text().count("\ntrained: ") == 1


@pytest.mark.parametrize("adapts", [0, 1])
def test_a_harmful_mixer_is_named_and_lora_is_not(dataset, tmp_path, monkeypatch, adapts):
    monkeypatch.setattr(gpt.Mixer, "correct", lambda mixer, log_p, positions: 0.1 * log_p)
    settings = LOOPS | {"TTT_ENABLED": adapts, "TTT_CHUNK_SIZE": 64, "MIXER_ENABLED": 1, "MIXER_LEARN_AT": 1000}
    (warning,) = train(dataset, tmp_path, **settings)["warnings"]
    assert warning.startswith("mixing scored") and "MIXER_LR" in warning


def test_a_mixer_that_would_not_fit_is_found_before_the_clock(dataset, tmp_path, monkeypatch, capsys):
    zeros = torch.zeros

    def scarce(*shape, **options):
        """The rehearsal's own mixer keeps 1,024 lessons, and the real one 3,000 or more."""
        if options.get("dtype") == torch.half and shape[0] > 2000:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return zeros(*shape, **options)

    monkeypatch.setattr(torch, "zeros", scarce)
    assert status(dataset, tmp_path, MIXER_ENABLED=1, MIXER_LEARN_AT=2500) == 2
    output = capsys.readouterr()
    assert "Lower MIXER_CANDIDATES" in output.err and "train_loss" not in output.out


def test_the_plain_pass_counts_against_the_evaluations_limit(dataset, out, monkeypatch):
    evaluate, limits = gpt.evaluate, []

    def slow(job, *rest):
        limits.append(job.cfg.max_eval_seconds)
        return evaluate(job, *rest)._replace(seconds=200.0)

    monkeypatch.setattr(gpt, "evaluate", slow)
    result = train(dataset, out, RESUME=1, MAX_EVAL_SECONDS=300)
    assert limits == [300, 100] and result["all_eval_seconds"] == 400 and not result["verdict"]["eval_time"]


def test_calibration_that_ran_out_of_time_stays_in_the_result(dataset, tmp_path):
    result = train(dataset, tmp_path, MAX_WALLCLOCK_SECONDS=100, GPTQ_RESERVE_MS=1, GPTQ_CALIBRATION_BATCHES=999)
    assert any(warning.startswith("calibration ran out of time") for warning in result["warnings"])


def test_a_result_with_no_list_of_attempts_counts_as_the_first(dataset, out):
    for path in (out / "run/run.json", out / "run/result.json"):
        content = json.loads(path.read_text())
        path.write_text(json.dumps({key: content[key] for key in content if key not in ("evaluations", "warnings")}))
    attempts = train(dataset, out, RESUME=1, EVAL_MODE="plain")["evaluations"]
    assert [attempt["settings"]["eval_mode"] for attempt in attempts] == ["sliding", "plain"]


def test_a_finished_run_with_no_model_is_not_trained_again_in_silence(dataset, out, capsys):
    for name in ("weights.pt", "model.bin"):
        (out / "run" / name).unlink()
    assert status(dataset, out, RESUME=1, EVAL_MODE="plain") == 2 and "no model left" in capsys.readouterr().err


def test_a_replaced_start_from_file_is_refused(dataset, out, capsys):
    source = shutil.copy(out / "run/model.bin", out / "source")
    settings = {"RUN_ID": "scored", "RESUME": 1, "START_FROM": source}
    train(dataset, out, **settings)
    shutil.copy(out / "run/weights.pt", source)
    assert status(dataset, out, **settings) == 2 and "has changed since" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"MATRIX_LR": 50, "SCALAR_LR": 50, "TIED_EMBED_LR": 50, "ADAM_WD": 0, "MUON_WD": 0}, "training blew up"),
        ({"ARTIFACT_BYTES": len(gpt.SOURCE) + 16000, "ITERATIONS": 40, "LATE_QAT_THRESHOLD": 0}, "the export lost"),
    ],
)
def test_a_poor_result_gets_a_warning_that_scoring_again_repeats(dataset, tmp_path, settings, warning):
    for mode in ("plain", "sliding"):
        result = train(dataset, tmp_path, RESUME=1, EVAL_MODE=mode, **settings)
        assert any(text.startswith(warning) for text in result["warnings"])


def test_resumed_training_and_a_gap_in_the_validation_shards_get_warnings(dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    (data / "fineweb_train_000002.bin").rename(data / "fineweb_val_000002.bin")
    assert status(data, tmp_path, EXIT_AFTER_SECONDS=1e-9) == 0
    gap, resumed = train(data, tmp_path, RESUME=1)["warnings"]
    assert "lacks fineweb_val_000001.bin" in gap and "stopped and resumed" in resumed


@pytest.mark.parametrize("ends_early", [{"ENABLE_LOOPING_AT": 1}, {"VAL_LOSS_EVERY": 2, "TARGET_VAL_BPB": 99}])
def test_loops_that_were_never_trained_are_not_scored(dataset, tmp_path, ends_early):
    result = train(dataset, tmp_path, **LOOPS | ends_early)
    assert ["without its loops" in warning for warning in result["warnings"]] == [True]
    model, _ = gpt.load_model(tmp_path / "run/model.bin")
    tokens = torch.arange(20)[None]
    assert torch.equal(model(tokens), model(tokens, looped=False))
    again = train(dataset, tmp_path, **LOOPS | ends_early, RESUME=1, MAX_EVAL_SECONDS=500)
    scored = train(dataset, tmp_path, RUN_ID="scored", START_FROM=tmp_path / "run/model.bin")
    assert result["val_bpb"] == again["val_bpb"] == scored["val_bpb"]


def test_validation_follows_the_route_that_is_being_trained(dataset, tmp_path):
    scores = []
    for name, start in (("late", 0.6), ("never", 1)):
        train(dataset, tmp_path, **LOOPS, RUN_ID=name, ENABLE_LOOPING_AT=start, VAL_LOSS_EVERY=5)
        scores.append(re.findall(r"^step:(?:5|10)/12 val_loss:(\S+)", (tmp_path / f"{name}.txt").read_text(), re.M))
    assert scores[0][0] == scores[1][0] and scores[0][1] != scores[1][1]
    assert gpt.load_model(tmp_path / "late/model.bin")[0].cfg.loops_enabled


def test_calibration_cuts_the_length_that_was_trained(dataset, tmp_path, capsys):
    train(dataset, tmp_path, NUM_GPUS_LONG=8, TRAIN_SEQ_LEN_LONG=40, TRAIN_BATCH_TOKENS=320)
    assert "calibration: batches:3/3" in capsys.readouterr().out


def test_a_lone_process_logs_whatever_rank_says(dataset, tmp_path, capsys):
    train(dataset, tmp_path, RANK=1, ITERATIONS=1)
    assert "\nverdict: " in capsys.readouterr().out and "\nverdict: " in (tmp_path / "run.txt").read_text()


@pytest.mark.parametrize("settings", [{"WORLD_SIZE": 2}, {"WORLD_SIZE": 2, "RANK": 1}, {"LOCAL_RANK": "x"}])
def test_half_of_torchruns_variables_give_one_line(dataset, tmp_path, capsys, settings):
    assert status(dataset, tmp_path, **settings) == 2
    assert re.fullmatch(r"error: .*torchrun.*\n", capsys.readouterr().err)


def test_a_tilde_is_the_home_folder(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shutil.copytree(dataset, tmp_path / "data")
    assert status("~/data", "~/logs", ITERATIONS=1) == 0
    assert status("~/data", "~/logs", START_FROM="~/logs/run/model.bin") == 0
    assert (tmp_path / "logs/run_2/result.json").exists()


SIZES = "EVAL_SEQ_LEN TRAIN_SEQ_LEN TRAIN_SEQ_LEN_LONG TRAIN_BATCH_TOKENS VIRTUAL_GPUS MICRO_BATCH_TOKENS TTT_LORA_RANK"


@pytest.mark.parametrize("name", SIZES.split())
def test_an_absurd_size_is_told_its_limit(name):
    with pytest.raises(gpt.UserError, match=rf"^{name}={2**62} must be at most \d+"):
        tiny_config(**{name: 2**62})
