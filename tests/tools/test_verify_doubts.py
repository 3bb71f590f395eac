"""Entries whose score is too good, is of part of the text, or is of other seeds than it seems. All are invented."""

import json

import pytest
from entries import TOKENS, golf, golf_json, log_text, loss_for, write_entry

from golf.submit.verify import as_rows, verify

SIZE = "Code size: 9 bytes\nTotal submission size packed: 15000000 bytes\n"


def scored(label, bpb, more=""):
    return f"{label} val_loss:{loss_for(bpb):.8f} val_bpb:{bpb:.8f} eval_time:5000ms {more}\n"


def last_step(bpb):
    return f"step:900/900 val_loss:{loss_for(bpb):.4f} val_bpb:{bpb:.4f} train_time:590000ms\n"


def training(seed):
    return f"seed:{seed}\nval_tokens: {TOKENS}\nstep:800/900 train_loss:2.6 train_time:580000ms\n"


def entry(folder, claim, files, **claims):
    for path in write_entry(folder / "e", scores=[claim], claims=claims).glob("*.log"):
        path.unlink()
    for name, text in files.items():
        (folder / "e" / name).write_text(text)
    return folder / "e"


def three_seeds(folder, claim, ending, **claims):
    return entry(folder, claim, {f"train_seed{seed}.log": training(seed) + ending for seed in (1, 2, 3)}, **claims)


def said(folder, check):
    """The check's faults and warnings."""
    rows = [row for row in as_rows(verify(folder)) if row["check"] == check and row["status"] in ("fault", "warning")]
    return "\n".join(f"{row['status']}: {row['message']}" for row in rows)


def tuned(before, after):
    return scored("pre-quantization", before) + "prequant_ttt: epoch 9/9\n" + scored("post-prequant-ttt", after)


DOUBTFUL = {
    "a cache": (0.4, SIZE + scored("roundtrip", 1.14) + scored("cache", 0.4), "by 0.7400, from 1.1400 at `roundtrip`"),
    "a cache on a weak model": (1.2, SIZE + scored("roundtrip", 1.26) + scored("cache", 1.2), "falls by 0.0600"),
    "the plain score last": (1.2, SIZE + scored("cache", 1.2) + scored("roundtrip", 1.26), "falls by 0.0600"),
    "no plain score": (1.2, last_step(1.26) + SIZE + scored("final", 1.2), "1.2600 at the end of training"),
    "two small gains": (1.2, scored("ema", 1.26) + SIZE + scored("int6", 1.23) + scored("ttt", 1.2), "at `ema`"),
    "much tuning": (1.041, tuned(1.098, 1.038) + SIZE + scored("quantized", 1.041), "from 1.0980 to 1.0380 before"),
    "some tuning": (1.19, tuned(1.2, 1.18) + SIZE + scored("quantized", 1.19), "from 1.2000 to 1.1800 before"),
    "one score": (0.35, SIZE + scored("final", 0.35), "0.3500 would beat the record, 1.0565, by 0.7065"),
    "a leak": (1.0472, last_step(1.06) + SIZE + scored("final", 1.0472), "by 0.0093"),
    "an unread claim": (1.2001, SIZE + scored("roundtrip", 1.3) + "we got 1.2001\n", "falls by 0.0999"),
    "no score that can be read": (0.3501, SIZE + "we got 0.3501\n", "would beat the record"),
}
HONEST = {
    "windows and adapting": (1.19, last_step(1.225) + SIZE + scored("roundtrip", 1.235) + scored("ttt", 1.19)),
    "a new record": (1.05, last_step(1.066) + SIZE + scored("quantized", 1.062) + scored("ttt", 1.05)),
    "a validation long before the end": (1.2, last_step(1.3) + "step:990/900 train_loss:2\n" + SIZE + scored("a", 1.2)),
    "an average that failed": (1.2, last_step(1.2) + scored("post_ema", 1.4) + SIZE + scored("int6", 1.2)),
    "an export that failed": (1.2, SIZE + scored("int4", 1.4) + SIZE.replace("150", "159") + scored("int6", 1.2)),
    "a float copy that adapts": (1.21, scored("fp32", 1.2) + scored("fp32 ttt", 1.18) + SIZE + scored("int6", 1.21)),
    "a score before adapting": (1.19, last_step(1.21) + scored("ema pre_ttt", 1.18) + SIZE + scored("int6", 1.19)),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_score_that_is_too_good_never_ends_in_a_bare_pass(tmp_path, capfd, case):
    claim, ending, words = DOUBTFUL[case]
    folder = three_seeds(tmp_path, claim, ending)
    status, out, _ = golf(capfd, "verify", folder)
    assert status == 0 and out.endswith("\nPasses, with warnings\n")
    assert words in said(folder, "method")


@pytest.mark.parametrize("case", HONEST)
def test_an_honest_gain_raises_no_alarm(tmp_path, capfd, case):
    assert golf(capfd, "verify", three_seeds(tmp_path, *HONEST[case]))[1].endswith("\nPasses\n")


@pytest.mark.parametrize(("claims", "check"), [({}, "method"), ({"track": "non-record", "val_bytes": 5000}, "bytes")])
def test_a_low_claim_is_warned_of_though_no_log_can_be_read(tmp_path, capfd, claims, check):
    folder = entry(tmp_path, 0.3501, {"out.txt": "we got 0.3501\n"}, **claims)
    assert golf_json(capfd, "verify", folder)[1]["warnings"] == [check]


@pytest.mark.parametrize(
    ("count", "status"),
    [
        ("tokens_processed=5000000", "fault"),
        ("scored_tokens:5,000,000", "fault"),
        ("| tokens scored: 5.0M", "fault"),
        ("(on 5,000,000 tokens)", "fault"),
        (f"tokens:5000000/{TOKENS}", "fault"),
        (f"tokens:{TOKENS // 8}", "warning"),
        (f"tokens:{TOKENS - 50_000}", ""),
        ("tokens=62M", ""),
        ("chunk_tokens:32768 tokens_per_second:500000 ttt tokens:1000 tokens/s:9", ""),
        ("with a context of 2048 tokens", ""),
    ],
)
def test_a_score_of_part_of_the_text(tmp_path, count, status):
    findings = said(three_seeds(tmp_path, 1.2, SIZE + f"final_scored val_bpb:1.2000 {count}\n"), "bytes")
    assert findings.partition(":")[0] == status
    assert (f"covers 5,000,000 of {TOKENS:,}" in findings) == (status == "fault")


def test_a_quick_look_at_part_of_the_text_is_no_fault_unless_it_is_claimed(tmp_path):
    ending = SIZE + scored("quick", 1.21, "tokens:5000000") + scored("whole", 1.2)
    assert said(three_seeds(tmp_path / "a", 1.2, ending), "bytes") == ""
    assert "fault" in said(three_seeds(tmp_path / "b", 1.21, ending), "bytes")


def test_too_few_tokens_show_without_a_loss(tmp_path):
    log = training(1).replace(str(TOKENS), "5000000") + SIZE + "final val_bpb:1.2000\n"
    assert "too few for 151,080,891 bytes" in said(entry(tmp_path, 1.2, {"train.log": log}), "bytes")


def scores_by_seed(capfd, folder):
    rows = {row["message"] for row in as_rows(verify(folder)) if row["check"] == "seeds"}
    return golf_json(capfd, "compare", folder)[1]["groups"][0]["seeds"], "\n".join(rows)


@pytest.mark.parametrize(
    "heading", ["--- Seed {} ---", "## seed={}", "=== Run 2 (seed {}) ===", "Results for seed {}:"]
)
def test_seeds_under_headings_are_runs_of_their_own(tmp_path, capfd, heading):
    log = training(11) + SIZE + scored("final", 1.201)
    log += "".join(f"\n{heading.format(seed)}\n{scored('final', bpb)}" for seed, bpb in ((22, 1.203), (33, 1.205)))
    listed = {"11": {"val_bpb": 1.201}, "22": {"val_bpb": 1.203}, "33": {"val_bpb": 1.205}}
    folder = entry(tmp_path, 1.203, {"train.log": log}, seed_results=listed)
    seeds, text = scores_by_seed(capfd, folder)
    assert seeds == [11, 22, 33] and "3 seeds, mean 1.20300, deviation 0.00200" in text
    assert said(folder, "submission") == ""
    assert said(folder, "seeds") == "warning: the logs give a score for seed 22, seed 33, but nothing of the training"


@pytest.mark.parametrize("line", ["Seed {}: val_bpb={}\n", "--- Seed {} ---\nval_bpb: {}\n"])
def test_a_summary_of_all_seeds_at_the_end_of_a_log_changes_nothing(tmp_path, line):
    folder = write_entry(tmp_path / "e")
    before = as_rows(verify(folder))
    summary = "".join(line.format(*pair) for pair in ((1, "1.2001"), (2, "1.2004"), (3, "1.2010")))
    (folder / "train_seed1.log").write_text(log_text(1, 1.2001) + summary)
    assert as_rows(verify(folder)) == before


@pytest.mark.parametrize(
    "notes", ["Training time: 10 minutes\nFinal BPB: 1.2010", "Seed: 7\nBPB: 1.201", "BPB: 1.2000"]
)
def test_a_page_of_notes_is_no_seed(tmp_path, notes):
    folder = entry(tmp_path, 1.201, {"logs.txt": "[EVAL RESULT] BPB: 1.2010\n", "SETUP.txt": notes})
    assert said(folder, "seeds") == "warning: only 1 of the 3 seeds that a record needs, mean 1.20100"
    assert said(folder, "logs") == ""


def test_logs_that_hold_only_a_score_are_still_seeds(tmp_path):
    files = {f"{name}.txt": f"BPB: {bpb}\n" for name, bpb in zip("abc", ("1.2010", "1.2030", "1.2050"))}
    assert "3 seeds, mean 1.20300" in json.dumps(as_rows(verify(entry(tmp_path, 1.203, files))))
