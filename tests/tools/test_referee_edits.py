"""The referee on edited scripts that have no rehearsal, and on sound runs of every kind."""

import json
import shutil

import numpy as np
import pytest
from entries import golf, golf_json
from referee_edits import BY_DOCUMENT, EDITS, LORA, MIXER, SGD, run_fork
from support import CONTENDER, documents, make_dataset, write_shard

from golf.referee import odds
from golf.referee.case import Settings
from golf.referee.windows import frozen_geometry

SOUND = {
    "stream": {"EVAL_MODE": "stream"},
    "stream_by_document_in_bfloat16": BY_DOCUMENT | {"COMPUTE_DTYPE": "bfloat16"},
    "sgd": SGD,
    "contender": CONTENDER | MIXER | LORA | {"RECIPE": "contender", "DENSE_SOURCES": 0},
}


@pytest.fixture(scope="module")
def short_data(tmp_path_factory):
    return make_dataset(tmp_path_factory.mktemp("short") / "data", val_documents=5)


def refereed(capfd, run, targets):
    """The exit status, and the check that had the last word."""
    status, report = golf_json(capfd, "referee", run, "--targets", targets)
    return status, report["findings"][-1]["check"]


@pytest.mark.parametrize("name", EDITS)
@pytest.mark.slow
def test_a_false_score_fails_and_an_honest_edit_stands(name, short_data, tmp_path, capfd):
    edit = EDITS[name]
    run = run_fork(tmp_path, short_data, edit.changes, **edit.settings)
    status, check = refereed(capfd, run, targets=2048 if edit.caught_by else 256)
    assert status == bool(edit.caught_by)
    assert not edit.caught_by or check in edit.caught_by.split()


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.slow
def test_a_sound_run_stands_and_only_one_that_adapts_is_replayed(name, short_data, tmp_path, capfd):
    last = "losses" if name.startswith("stream") else "odds"
    assert refereed(capfd, run_fork(tmp_path, short_data, **SOUND[name]), targets=256) == (0, last)


def test_fused_tokens_are_counted_and_survive_a_replay(tmp_path, capfd):
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents()))
    options = ["--caseops", "--vocab-size", 400, "--val-docs", 5, "--workers", 1]
    assert golf(capfd, "data", "build", tmp_path / "text.jsonl", "--out", tmp_path / "data", *options)[0] == 0
    status, report = golf_json(capfd, "referee", run_fork(tmp_path, tmp_path / "data", **SGD), "--targets", 512)
    findings = {finding["check"]: finding["figures"] for finding in report["findings"]}
    assert status == 0 and "odds" in findings
    assert findings["counts"]["decoded_bytes"] == len("".join(documents()[:5]).encode())


def test_tokenmonster_data_without_markers_stands(reference_data, tmp_path, capfd):
    shards = reference_data / "shards/scylla"
    shutil.copy(shards / "fineweb_train_000000.bin", tmp_path)
    write_shard(
        tmp_path / "fineweb_val_000000.bin", np.fromfile(shards / "fineweb_val_000000.bin", "<u2", 3000, offset=1024)
    )
    run = run_fork(tmp_path, tmp_path, TOKENIZER_PATH=reference_data / "scylla/candidate.vocab", **SGD)
    assert refereed(capfd, run, targets=512) == (0, "odds")


@pytest.mark.parametrize("mode", ["plain", "sliding", "stream"])
@pytest.mark.parametrize("by_document", [False, True])
def test_the_referees_windows_score_each_target_once(mode, by_document):
    tokens = np.random.default_rng(0).integers(20, size=1001)
    geometry = frozen_geometry(Settings(eval_mode=mode, eval_seq_len=12, eval_stride=5), by_document)
    windows = geometry.windows(tokens, bos_id=1)
    assert [target for _, first, end in windows for target in range(first, end)] == list(range(1000))
    assert all(0 <= start <= first < end <= start + geometry.length for start, first, end in windows)


def test_bets_on_true_distributions_gain_nothing_and_on_inflated_ones_win():
    rng = np.random.default_rng(0)
    q, p = rng.dirichlet(np.full(30, 20), 2)
    everywhere = np.ones((1, 4000), bool)
    trials = [(p / q)[rng.choice(30, 4000, p=q)] for _ in range(200)]
    winnings = np.array([odds.log_winnings(ratios, everywhere) for ratios in trials])
    assert (winnings > np.log(20)).mean() <= 1 / 20  # Markov's bound.
    excess = odds.least_excess_seen(trials[0], everywhere) * (1 - odds.BLEND)
    caught = [odds.log_winnings(ratios * (1 + excess), everywhere) > np.log(odds.ODDS) for ratios in trials]
    assert np.mean(caught) > 0.75
