from dataclasses import replace
from pathlib import Path

import pytest
from entries import OFFICIAL_BYTES, TOKENS, log_text
from hypothesis import given, settings
from hypothesis import strategies as st

from golf.errors import UserError
from golf.runs.logs import differing_settings, find_logs, parse_log, read_log

RULE = "=" * 100 + "\n"
DECOY = '"""A run ends with:\nseed:9\nTotal submission size: 5 bytes\nfinal val_loss:0.1 val_bpb:0.1\n"""\nimport os\n'
BLOCK_FORM = """\
Hyperparameters:
  artifact_dir:
  matrix_lr: 0.022
  run_id: abc
  seed: 314
  world_size: 8
val_tokens: 40,540,160
|   0  NVIDIA H100 80GB HBM3          On  |   00000000:19:00.0 Off |
500/20000 train_loss: 3.3725 train_time: 0.8m tok/s: 7789194
4689/20000 val_loss: 2.8252 val_bpb: 1.0937
stopping_early: wallclock_cap train_time: 588100ms step: 4689/20000
pre-quantization post-ema val_loss:2.8060 val_bpb:1.0863 eval_time:7416ms
Code size (uncompressed): 90000 bytes
Code size (compressed): 20000 bytes
GPTQ:collected 67 Hessians in 3.5s
Total submission size quantized+brotli: 15990000 bytes
quantized val_loss:2.83 val_bpb:1.097 eval_time:24388ms
ttt_sliding:done val_loss=9.0 val_bpb=9.0 elapsed=413.4s
quantized_ttt val_loss:2.78 val_bpb:1.079 eval_time:370523ms
total_eval_time:380.0s
"""
quick = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def parse(text):
    return parse_log(text, Path("train.log"))


def test_the_starter_form():
    log = parse(log_text(seed=7, bpb=1.25, size=15_000_123, train_ms=599_001, eval_ms=1500))
    assert (log.seed, log.val_bpb, log.val_tokens, log.steps, log.processes) == (7, 1.25, TOKENS, 7000, 8)
    assert (log.train_seconds, log.eval_seconds, log.bytes_total, log.bytes_code) == (599.001, 1.5, 15_000_123, 9)
    assert log.implied_bytes == pytest.approx(OFFICIAL_BYTES, rel=1e-7)
    assert log.curve[1] == {"event": "step", "step": 100, "train_seconds": 8.0, "train_loss": 3.2}


def test_the_form_with_a_block_of_settings():
    log = parse(BLOCK_FORM)
    assert (log.seed, log.val_loss, log.val_bpb, log.val_tokens, log.steps) == (314, 2.78, 1.079, 40_540_160, 4689)
    assert (log.train_seconds, log.calibration_seconds, log.eval_seconds) == (588.1, 3.5, 380.0)
    assert (log.bytes_code, log.bytes_source, log.hardware) == (20_000, 90_000, "NVIDIA H100 80GB HBM3 (8 processes)")
    assert log.settings["MATRIX_LR"] == 0.022 and not {"SEED", "RUN_ID", "ARTIFACT_DIR"} & log.settings.keys()
    assert log.curve[0]["train_seconds"] == 48


@pytest.mark.parametrize("whole", [log_text(), BLOCK_FORM])
def test_a_log_cut_before_the_export_is_scored_has_no_score(whole):
    for mark in ("stopping_early", "Code size", "Total submission size "):
        assert not parse(whole.partition(mark)[0]).finished


def test_a_diverged_run_has_no_score():
    assert not parse(log_text() + "final_sliding val_loss:nan val_bpb:nan\n").finished


def test_source_text_in_a_log_is_not_read_as_results():
    unfinished = log_text().partition("stopping_early")[0]
    assert parse(DECOY + RULE + unfinished) == parse(unfinished)
    assert parse(DECOY + RULE + "Running Python 3.12\n" + RULE + log_text()) == parse(log_text())
    settings_first, mark, rest = BLOCK_FORM.partition("val_tokens")
    assert parse(settings_first + RULE + DECOY + RULE + mark + rest) == parse(BLOCK_FORM)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_log_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "a.log").write_bytes((DECOY + RULE + BLOCK_FORM).replace("\n", "\r\n").encode(encoding))
    assert replace(read_log(tmp_path / "a.log"), path=Path("train.log")) == parse(BLOCK_FORM)


@quick
@given(st.integers(0, 2**31), st.floats(0.5, 9), st.integers(1, 10**9), st.integers(0, 10**8))
def test_figures_read_back(seed, bpb, size, train_ms):
    log = parse(log_text(seed, bpb, size, train_ms))
    assert (log.seed, log.bytes_total) == (seed, size)
    assert (log.val_bpb, log.train_seconds) == pytest.approx((bpb, train_ms / 1000), abs=1e-8)


@quick
@given(st.lists(st.tuples(st.sampled_from((log_text() + BLOCK_FORM).splitlines()), st.integers(0, 99), st.text())))
def test_damaged_logs_never_crash_the_reader(pieces):
    log = parse("\n".join(line[:cut] + noise for line, cut, noise in pieces))
    assert differing_settings([log, log]) == []
    assert log.implied_bytes is None or log.finished


@pytest.mark.parametrize(("version", "cause"), [(2, "format 2"), (1, "data: line is missing")])
def test_a_result_that_cannot_be_read_is_refused_but_only_in_our_own_logs(version, cause):
    result = f'result:{{"format_version": {version}}}\n'
    assert parse(log_text() + result) == parse(log_text())
    with pytest.raises(UserError, match=cause):
        parse('environment:{"code_sha256": "0"}\n' + result)


def test_a_run_can_be_named_in_any_way_and_counts_once(tmp_path):
    (tmp_path / "lr0.1").mkdir()
    (tmp_path / "lr0.1" / "result.json").write_text("{}")
    (tmp_path / "lr0.1.txt").write_text(log_text())
    (tmp_path / "requirements.txt").write_text("torch\n")
    ways = [tmp_path, tmp_path / "lr0.1", tmp_path / "lr0.1.txt", tmp_path / "lr0.1" / "result.json"]
    for paths in (ways, *([way] for way in ways)):
        assert [log.folder for log in find_logs(paths)] == [tmp_path / "lr0.1"]
    for wrong, cause in (("nothing", "does not exist"), ("requirements.txt", "no training log")):
        with pytest.raises(UserError, match=cause):
            find_logs([tmp_path / wrong])
