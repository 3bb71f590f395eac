"""Whole factorial sweeps, of a stand-in whose effects are planted."""

import json
import os
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
from entries import STAND_IN, golf, golf_json, log_text, refusal
from support import ROOT, SCRIPT
from test_sweep_search import SLURM

import train_gpt as gpt
from golf.sweep import runners
from golf.sweep.spec import read_spec

TWO = "[parts]\ngood = { PLANT_A = -0.004 }\nbad = { PLANT_B = 0.003 }\n"
THREE = TWO + "idle = { NOTE = 'x' }\n"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STAND_IN, "script.py")


def write(text, head="script = 'script.py'\nsettings.NOISE = 0.0005"):
    Path("s.toml").write_text(f"seeds = [1]\n{head}\n{text}")
    return "s.toml"


def starts():
    return {path.parent.name: len(path.read_text().split()) for path in Path("logs/s").glob("*/starts")}


def by_part(report, key):
    return {effect["part"]: effect[key] for effect in report["effects"]}


def test_planted_effects_are_recovered_and_a_planted_zero_cannot_be_told_from_noise(capfd):
    spec = write(THREE)
    status, first = golf_json(capfd, "sweep", spec)
    assert status == 0 and (first["noise"]["method"], first["noise"]["freedom"]) == ("residuals", 4)
    assert "leave out how an effect varies from seed to seed" in golf(capfd, "sweep", spec)[1]

    report = golf_json(capfd, "sweep", spec, "--seeds", 1, 2)[1]  # The seeds differ by 0.01, more than any effect.
    assert list(starts().values()) == [1] * 16 and report["warnings"] == []
    for effect, planted in zip(report["effects"], (-0.004, 0, 0.003)):
        assert effect["low"] < planted < effect["high"] and effect["error"] == pytest.approx(0.00025, rel=0.5)
    assert by_part(report, "verdict") == {"good": "helps", "idle": "cannot be told from noise", "bad": "hurts"}
    assert report["rows"]["with_101"] == ["good", "idle"]
    lines = golf(capfd, "sweep", spec, "--seeds", 1, 2)[1].splitlines()
    assert next(line for line in lines if line.startswith("idle ")).endswith("cannot be told from noise")


def test_parts_that_do_not_add_are_reported(capfd):
    report = golf_json(capfd, "sweep", write(TWO), "SYNERGY=0.02", "--seeds", 1, 2)[1]
    assert by_part(report, "effect") == pytest.approx({"good": 0.006, "bad": 0.013}, abs=0.001)
    assert "do not seem to add" in report["warnings"][0]


def test_without_noise_or_a_spare_run_no_error_is_made_up(capfd):
    report = golf_json(capfd, "sweep", write(TWO), "NOISE=0")[1]
    assert by_part(report, "effect") == pytest.approx({"good": -0.004, "bad": 0.003})
    assert set(by_part(report, "verdict").values()) == {"noise unknown"} and "fit exactly" in report["warnings"][0]
    _, out, err = golf(capfd, "sweep", write(THREE + "[design]\nrows = 4"), "--out-dir", "other")
    assert "no run is to spare" in err.splitlines()[1] and "no run is to spare" in out


@pytest.mark.slow
def test_a_part_that_crashes_is_named_the_rest_are_measured_and_a_mended_one_keeps_the_good_runs(capfd):
    status, report = golf_json(capfd, "sweep", write(TWO + "risky = { FAULT = 'crash' }"))
    assert status == 1 and "4 run(s) have no score" in report["warnings"][0]
    assert "every run that failed has risky on" in report["warnings"][1]
    assert by_part(report, "effect") == pytest.approx({"good": -0.004, "bad": 0.003, "risky": None}, abs=0.001)

    status, report = golf_json(capfd, "sweep", write(TWO + "risky = { FAULT = 'over' }"))
    assert status == 1 and "4 run(s) broke a limit or a gate" in report["warnings"][0]
    assert by_part(report, "effect")["risky"] == pytest.approx(0)
    assert sorted(starts().values()) == [1] * 4 + [2] * 4


def test_a_sweep_with_no_score_at_all_still_ends_with_a_report(capfd):
    status, out, _ = golf(capfd, "sweep", write(TWO), "FAULT=crash")
    assert status == 1 and out.count("too few runs to tell") == 2


@pytest.mark.slow
def test_a_larger_design_keeps_the_runs_that_it_shares_and_other_parts_are_refused(capfd):
    golf(capfd, "sweep", write(THREE + "[design]\nrows = 4"))
    assert golf(capfd, "sweep", write(THREE + "[design]\nrows = 4\nmirror = true"))[0] == 0
    assert list(starts().values()) == [1] * 8
    swapped = "[parts]\nbad = { PLANT_B = 0.003 }\ngood = { PLANT_A = -0.004 }\nidle = { NOTE = 'x' }"
    for text in (TWO, swapped, THREE.replace("0.003", "0.03")):
        assert "the parts changed since" in refusal(capfd, "sweep", write(text), "--allow-stale", "--seeds", 2)
    assert "SCORE changed since" in refusal(capfd, "sweep", write(THREE), "SCORE=2")
    for content, cause in (("{", "is damaged"), ('{"format_version": 2}', "Update golf")):
        Path("logs/s/design.json").write_text(content)
        assert cause in refusal(capfd, "sweep", "s.toml")


def test_a_dry_run_tells_what_the_runs_could_show_and_writes_nothing(capfd):
    status, out, err = golf(capfd, "sweep", write(THREE), "--dry-run", "--seeds", 1, 2)
    assert status == 0 and out.count("INIT_BY_NAME=1") == len(out.splitlines()) == 16
    assert "16 runs, for errors of 0.50 of a run's deviation" in err and "11 degree(s) of freedom" in err
    plan = golf_json(capfd, "sweep", "s.toml", "INIT_BY_NAME=0", "--dry-run")[1]
    assert len(plan["rows"]) == 8 and {run["settings"]["INIT_BY_NAME"] for run in plan["runs"]} == {"0"}
    assert not Path("logs").exists()


def test_rows_that_would_train_one_model_get_a_warning(capfd):
    err = golf(capfd, "sweep", write(TWO + "boost = { EVAL_BOOST = 0.1 }"), "--dry-run")[2]
    assert "training does not read boost" in err
    assert "training does not read" not in golf(capfd, "sweep", write(THREE), "--dry-run")[2]


@pytest.mark.slow
def test_through_slurm_all_rows_are_queued_at_once(capfd, monkeypatch, tmp_path):
    for name, body in SLURM.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n".replace("echo 3 >", "echo 9 >"))
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(runners, "POLL_SECONDS", 0)
    status, report = golf_json(capfd, "sweep", write(TWO), "NOISE=0", "--slurm")
    assert status == 0 and Path("depths").read_text().split() == ["1", "2", "3", "4"]
    assert by_part(report, "effect") == pytest.approx({"good": -0.004, "bad": 0.003})


def test_compare_gives_the_sweeps_effects_from_every_seed_in_the_folder(capfd):
    report = golf_json(capfd, "sweep", write(TWO), "--seeds", 1, 2)[1]
    for run in report["runs"]:  # The stand-in writes no log.
        rate = int(run["variant"].removeprefix("with_").replace("baseline", "0"), 2)
        Path(run["run"] + ".txt").write_text(log_text(run["seed"], run["val_bpb"], lr=rate))
    golf(capfd, "sweep", "s.toml", "--seeds", 2)
    compared = golf_json(capfd, "compare", "logs/s")[1]
    assert compared["baseline"]["name"] == "baseline"
    for key in ("effect", "error"):
        assert by_part(compared["designs"]["logs/s"], key) == pytest.approx(by_part(report, key), abs=1e-7)
    assert "The parts of the design in logs/s" in golf(capfd, "compare", "logs/s")[1]


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        (TWO + "again = { plant_a = 1 }", [], "parts.good and parts.again both set PLANT_A"),
        (TWO + "fast = { RATE = 0.9 }\nwide = { WIDTH = 9 }", [], "runs fast and wide together, which the script"),
        (TWO + "typo = { WIDHT = 5 }", [], "parts.typo: WIDHT is not a setting"),
        (TWO + "same = { WIDTH = 4 }", [], "parts.same changes nothing"),
        (TWO + "seeded = { SEED = 4 }", [], "use seeds"),
        (TWO + "empty = {}", [], "parts.empty must be settings"),
        (TWO + "wide.settings = { WIDTH = 5 }", [], "as in wide = { MLP_MULT = 5 }"),
        (TWO + "'a b' = { WIDTH = 5 }", [], "Use only letters"),
        (TWO + "[variants.a]", [], "Put [variants] in another spec"),
        (TWO + "[grid]\nWIDTH = [5]", [], "Put [grid] in another spec"),
        (THREE + "[design]\nrows = 12", [], "For 3 part(s) it takes: 4, 8."),
        (TWO + "[design]\nrow = 4", [], "Did you mean rows"),
        ("mirror = true\n" + TWO, [], "belongs under [design]"),
        ("[design]\nrows = 4", [], "a design needs parts"),
        ("[parts]\n" + "".join(f"p{i}.K{i} = 1\n" for i in range(64)), [], "holds 63 at most"),
        (TWO, ["PLANT_B=1"], "parts.bad sets PLANT_B"),
        (TWO, ["--only", "baseline"], "--only does not apply"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_a_design_that_would_be_a_waste_is_refused_before_any_run(capfd, text, words, cause):
    assert cause in refusal(capfd, "sweep", write(text), *words) and not Path("logs").exists()


def test_a_part_that_needs_another_is_refused_and_given_prices_get_a_warning(capfd):
    head = f"script = {json.dumps(str(SCRIPT))}\nsettings.RECIPE = 'frontier'"
    spec = write("[parts]\nsilu = { MLP_ACTIVATION = 'silu' }\nslope = { NEGATIVE_SLOPE = 0.3 }", head)
    assert "parts.slope has no effect in rows where MLP_ACTIVATION=silu" in refusal(capfd, "sweep", spec)
    spec = write("[parts]\nwide = { MLP_MULT = 5 }", head)
    err = golf(capfd, "sweep", spec, "EMULATE_GPUS=8", "EMULATE_STEP_MS=80,120", "--dry-run")[2]
    assert "a slower part loses no steps" in err


def test_the_ablations_parts_lead_from_frontier_to_contender():
    spec = read_spec(ROOT / "examples/ablate.toml")
    parts = [part for part in spec.design.parts if part != "loop_window"]
    built = asdict(gpt.Config.from_env(spec.variants[0].settings | spec.design.settings(parts)))
    contender = asdict(gpt.Config.from_env({"RECIPE": "contender"}))
    differing = {name for name in built if built[name] != contender[name]}
    assert {name for name in differing if name not in gpt.knob_names("evaluation")} == {"recipe", "run_id"}
    assert built["eval_seq_len"] == contender["eval_seq_len"]
