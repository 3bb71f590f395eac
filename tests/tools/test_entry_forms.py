"""The ways in which people word their logs and lay out their folders. Every log here is invented."""

import re

import pytest
from entries import OFFICIAL_BYTES, TOKENS, golf_json, log_text, loss_for, write_entry

from golf.submit.verify import as_rows, verify

SCORES = (1.2001, 1.2004, 1.2010)
THREE = "3 seeds, mean 1.20050"


def findings(folder):
    rows = as_rows(verify(folder))
    faults = sorted({row["check"] for row in rows if row["status"] == "fault"})
    return faults, "\n".join(f"{row['check']} {row['status']} {row['message']}" for row in rows)


def ending_in(folder, ending, cut="Code size", **claims):
    """An entry whose logs end otherwise. `worse` and `better` are other evaluations than the claimed one."""
    write_entry(folder, claims=claims)
    for seed, bpb in enumerate(SCORES, 1):
        figures = {"bpb": bpb, "worse": bpb + 0.03, "better": bpb - 0.03}
        figures |= {f"{name}_loss": loss_for(score) for name, score in figures.items()}
        lines = ending.format(**{name: f"{value:.6f}" for name, value in figures.items()})
        (folder / f"train_seed{seed}.log").write_text(log_text(seed, bpb).partition(cut)[0] + lines + "\n")
    return folder


SIZE = "Total submission size int6: 15900000 bytes\n"
PLAIN = SIZE + "roundtrip val_loss:{worse_loss} val_bpb:{worse} eval_time:2000ms\n"


@pytest.mark.parametrize(
    ("lines", "seconds"),
    [
        ("sliding hop:64 val_loss:{bpb_loss} val_bpb:{bpb} (T=0.90) eval_time:70000ms", 70),
        ("ttt:done val_loss={bpb_loss} val_bpb={bpb} tokens=62M elapsed=300.5s", 300.5),
        ("[ttt] val_bpb: {bpb} | val_loss: {bpb_loss} | time: 5.0 min", 300),
        ('{{"stage": "ttt", "val_loss": {bpb_loss}, "val_bpb": {bpb}, "eval_time_ms": 1500}}', 1.5),
        ("Final BPB (sliding): {bpb} +/- 0.0001\nEvaluation took 80 seconds", 80),
        ("a val_loss:{bpb_loss} val_bpb:{bpb} eval_time:9s\nb val_loss:{worse_loss} val_bpb:{worse} eval_time:700s", 9),
        ("a val_loss:{bpb_loss} val_bpb:{bpb} eval_time:9s\ncost val_loss:+0.0100 val_bpb:+0.0050", 9),
        ("  chunk [3/60] bpb={better} time=18.3s\nttt val_bpb:{bpb} eval_time:9s\ntotal_eval_time:11s", 11),
        ("ttt val_bpb:{bpb} eval_time:500s\ntotal_eval_time_with_compile:700s", 500),
        ("adapted val_bpb:{bpb}", None),
    ],
)
def test_the_claimed_score_is_found_with_its_own_time(tmp_path, lines, seconds):
    faults, text = findings(ending_in(tmp_path / "e", PLAIN + lines))
    assert faults == [] and THREE in text and "bytes ok" in text
    assert re.findall(r"eval_time ok at most (\S+)", text) == ([] if seconds is None else [f"{seconds:.1f}"])


@pytest.mark.parametrize(
    ("lines", "fault"),
    [
        (PLAIN + "ttt val_loss:{bpb_loss} val_bpb:{bpb} passes:3 time:700000ms", "eval_time"),
        (PLAIN + "ttt val_loss:{worse_loss} val_bpb:{bpb}", "bytes"),
        (PLAIN + "  chunk [3/60] bpb={bpb} time=18.3s", "submission"),
        (PLAIN + "ttt_progress: batch 7/782 running_bpb:{bpb}", "submission"),
        ("pre-quantization post-ema val_loss:{bpb_loss} val_bpb:{bpb}\n" + PLAIN, "submission"),
        ("sliding val_loss:{bpb_loss} val_bpb:{bpb}\n" + PLAIN, "submission"),  # Before the export.
        ("DIAGNOSTIC post_swa val_loss:{bpb_loss} val_bpb:{bpb}", "logs"),
    ],
)
def test_a_score_that_does_not_hold_is_a_fault(tmp_path, lines, fault):
    assert findings(ending_in(tmp_path / "e", lines))[0] == [fault]


def test_a_score_in_an_unknown_form_is_unchecked_and_the_limits_still_hold(tmp_path):
    listed = {"seed_results": {str(seed): {"val_bpb": bpb} for seed, bpb in enumerate(SCORES, 1)}}
    faults, text = findings(ending_in(tmp_path / "a", PLAIN + "we got {bpb} at last", **listed))
    assert faults == [] and "submission unchecked" in text
    faults, text = findings(ending_in(tmp_path / "b", SIZE.replace("159", "169") + "we got {bpb}", **listed))
    assert faults == ["size"] and "logs unchecked" in text
    assert findings(ending_in(tmp_path / "c", PLAIN + "we got {bpb}", **listed, val_bpb=1.1))[0] == ["submission"]


@pytest.mark.parametrize(
    ("lines", "size"),
    [
        ("Artifact size: 15,800,000 bytes (limit: 16,000,000 bytes)", 15_800_000),
        ("Total submission size int6+zstd-22: 15.80 MB (15800123 bytes)", 15_800_123),
        ("artifact:15.70MB code:70000\nbudget:15800000/16000000 (15.80/16.00MB) FITS", 15_800_000),
        ("Serialized model: 99000000 bytes\nCode size: 9 bytes\nSerialized model int6: 15800000 bytes", 15_800_009),
        ("Total submission size: 99000009 bytes\nartifact_bytes=15800000 val_total_bytes=151080891", 15_800_000),
        ("Total submission size: 16300000 bytes\npruning\nTotal submission size: 15800000 bytes", 15_800_000),
        ("int6: artifact=15700000 code=70000 total=15770000 ratio=3.80x", 15_770_000),
        ("Artifact: 16,900,000 bytes (16.12 MB)\nWARNING: Artifact exceeds 16MB budget by 120.1 KB", 16_900_000),
        ("Artifact: 16,100,000 bytes\nsummary\nArtifact size: 15.35 MB", 16_100_000),
        ("total size: 16.40 MB", 16_400_000),
        ("Artifact: 15990000 bytes\nCode size: 20000 bytes\nTotal: 16010000 bytes", 16_010_000),
    ],
)
def test_sizes_in_other_words(tmp_path, lines, size):
    faults, text = findings(ending_in(tmp_path / "e", lines + "\nfinal val_loss:{bpb_loss} val_bpb:{bpb}"))
    assert faults == ["size"] * (size > 16_000_000) and re.search(rf"size (ok|fault) .* {size:,} ", text)


def test_of_two_codecs_the_claimed_one_counts(tmp_path):
    lines = SIZE + "Total submission size int8: 19000000 bytes\nfinal val_loss:{bpb_loss} val_bpb:{bpb}"
    assert findings(ending_in(tmp_path / "a", lines, bytes_total=15_900_000))[0] == []
    assert findings(ending_in(tmp_path / "b", lines, bytes_total=15_000_000))[0] == ["size"]


@pytest.mark.parametrize("words", ["Validation tokens: {:,}", "val_tokens={}", "val set has tokens {}"])
def test_miscounted_bytes_show_however_the_tokens_are_given(tmp_path, words):
    folder = write_entry(tmp_path / "e", val_bytes=1.18 * OFFICIAL_BYTES)
    for path in folder.glob("*.log"):
        path.write_text("val_batch_tokens:524288\n" + words.format(TOKENS) + "\n" + path.read_text().partition("\n")[2])
    faults, text = findings(folder)
    assert faults == ["bytes"] and "+18.00%" in text


@pytest.mark.parametrize(
    "prefix",
    ["1700000000.250 ", "[2026-01-01 10:00:00] ", "2026-01-01T10:00:00Z ", "[rank0]:", "10:00:00,123 - INFO - "],
)
def test_lines_behind_a_prefix(tmp_path, prefix):
    folder = write_entry(tmp_path / "e")
    expected = findings(folder)
    for path in folder.glob("*.log"):
        path.write_text(re.sub("(?m)^", prefix, path.read_text()))
    assert findings(folder) == expected


def logs(**figures):
    return [log_text(seed, bpb, **figures) for seed, bpb in enumerate(SCORES, 1)]


A, B, C = logs()
OLD = [log_text(seed, 1.21 + seed / 1000, size=16_500_000) for seed in (1, 2, 3)]
TRAINED = {f"train{n}.log": text.partition("final_")[0] for n, text in enumerate(logs())}
EVALUATED = {f"eval{n}.log": f"seed:{n + 1}\nfinal_" + text.partition("final_")[2] for n, text in enumerate(logs())}
LAYOUTS = {
    "joined": {"all.log": A + B + C},
    "joined with source": {"all.txt": "".join(f"import os\n{'=' * 100}\n{text}" for text in logs())},
    "restarted": {"a.log": A.partition("step:7000")[0] + A, "b.log": B, "c.log": C},
    "copied": {"train.log": "W0101 a warning from torchrun\n" + B, "a.log": A, "b.log": B, "c.log": C},
    "in folders": {"runs/a/train.log": A, "runs/b/train.log": B, "evidence/c.out": C, ".trash/d.log": OLD[0]},
    "with an ablation": {"a.log": A, "b.log": B, "c.log": C, "ablation.log": log_text(1, 1.25, lr=0.05)},
    "with older runs": {"a.log": A, "b.log": B, "c.log": C} | {f"old{n}.log": text for n, text in enumerate(OLD)},
    "evaluated apart": TRAINED | EVALUATED,
    "with notes": {"a.log": A, "b.log": B, "c.log": C, "notes.txt": "final val_bpb: 1.1000\n"},
    "with noise": {f"{n}.log": f"https://jobs.example/{n}\njump:{n * 7}\n{text}" for n, text in enumerate(logs())},
    "with a seed for sampling": {f"{n}.log": t.replace("Code s", "gptq seed=9\nCode s") for n, t in enumerate(logs())},
}


def laid_out(folder, files, **claims):
    for path in write_entry(folder, claims=claims).glob("*.log"):
        path.unlink()
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_verify_and_compare_find_the_three_claimed_runs(tmp_path, capfd, layout):
    folder = laid_out(tmp_path / "e", LAYOUTS[layout])
    faults, text = findings(folder)
    assert faults == [] and THREE in text and "at most 15,900,000" in text
    group = golf_json(capfd, "compare", folder)[1]["groups"][0]
    assert (sorted(group["seeds"]), group["val_bpb"]) == ([1, 2, 3], pytest.approx(1.2005))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_hides_a_broken_limit_or_a_false_claim(tmp_path, layout):
    heavy = {name: text.replace("15900000", "16000001") for name, text in LAYOUTS[layout].items()}
    assert findings(laid_out(tmp_path / "a", heavy))[0] == ["size"]
    assert "submission" in findings(laid_out(tmp_path / "b", LAYOUTS[layout], val_bpb=1.1))[0]


def test_a_claim_of_the_best_seed_does_not_shed_the_others(tmp_path):
    files = {"a.log": A, "b.log": B, "c.log": log_text(3, 1.2010, size=16_000_001)}
    faults, text = findings(laid_out(tmp_path / "e", files, val_bpb=1.2001))
    assert faults == ["size"] and "the mean of all 3 is 1.20050" in text


@pytest.mark.parametrize(("unlogged", "faults"), [(1.1990, []), (1.1900, ["submission"])])
def test_a_seed_with_no_log_cannot_carry_the_claim(tmp_path, unlogged, faults):
    scores = {"1": 1.2001, "2": 1.2004, "3": unlogged}
    claims = {"val_bpb": round(sum(scores.values()) / 3, 6), "seed_results": scores}
    assert findings(laid_out(tmp_path / "e", {"a.log": A, "b.log": B}, **claims))[0] == faults


def test_the_mark_of_a_leak_is_a_warning(tmp_path):
    faults, text = findings(laid_out(tmp_path / "e", {"a.log": "train_shards: 1499\n" + A, "b.log": B, "c.log": C}))
    assert faults == [] and "method warning possible validation leak" in text


PROSE = """\
Validation tokens: {tokens:,}
step   100/9000 | loss 3.2000 | 9.50 steps/s | 10s
Training complete in {seconds}s (5000 steps)
EMA BPB (no XSA): 1.190000
Artifact: 15,999,995 bytes (15.26 MB)
Quantized BPB (no XSA): 1.200500
FINAL RESULTS seed=7
  EMA BPB:       1.190000
  Quantized BPB: 1.200500
"""


@pytest.mark.parametrize(("seconds", "excess", "faults"), [(590, 1, []), (640, 1.18, ["bytes", "train_time"])])
def test_a_log_in_prose_with_no_loss(tmp_path, seconds, excess, faults):
    files = {"train.log": PROSE.format(tokens=TOKENS, seconds=seconds)}
    found, text = findings(laid_out(tmp_path / "e", files, val_loss=excess * loss_for(1.2005)))
    assert found == faults and "leave out train_gpt.py, the total is 16,000,004" in text
