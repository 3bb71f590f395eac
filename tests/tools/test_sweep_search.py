"""Whole searches, of a stand-in whose best settings are known."""

import itertools
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from entries import STAND_IN, golf, golf_json, refusal
from support import read_result, train

import train_gpt as gpt
from golf.sweep import output, runners, trials

RATES = "[ranges]\nRATE = { min = 0.001, max = 1, log = true }\n"
TWO_KNOBS = RATES + "WIDTH = { min = 2, max = 8 }\n"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(STAND_IN, "script.py")


def write(text, head="seeds = [1, 2]\nscript = 'script.py'"):
    Path("s.toml").write_text(f"{head}\n{text}")
    return "s.toml"


def search(capfd, text, *words):
    return golf_json(capfd, "sweep", write(text), *words)[1]


def starts(folder="logs/s"):
    """How often each run was launched."""
    paths = Path(folder).glob("**/starts")
    return {str(path.parent.relative_to(folder)): len(path.read_text().split()) for path in paths}


def column(report, knob):
    return [standing["knobs"][knob] for standing in report["ranking"]]


def test_a_grid_runs_each_point_on_each_seed_and_ends_with_a_ranking_and_effects(capfd):
    spec = write("[grid]\nRATE = [0.01, 0.1]\nWIDTH = [4, 5]")
    status, out, err = golf(capfd, "sweep", spec, "--out-dir", "my runs")
    assert status == 0 and len(err.splitlines()) == 10  # The plan, one warning and eight runs.
    lines = [line.split() for line in out.splitlines()]
    assert lines[1] == ["1", "trial3", "0.1", "5", "0.81000", "0.81500", "0.00707"]
    assert lines[4][:4] == ["4", "baseline", "0.01", "4"]  # It is one of the points, and is not run twice.
    assert ["RATE", "0.10000", "0.01:", "+0.10000", "0.1:", "best"] in lines
    assert "Winner: trial3, with RATE=0.1 WIDTH=5\n" in out and "warning" not in out
    hint = next(line for line in out.splitlines() if " diff " in line)
    assert shlex.split(hint)[-2:] == ["my runs/baseline_seed1", "my runs/trial3_seed1"]
    assert golf(capfd, "sweep", spec, "--out-dir", "my runs")[1] == out
    assert list(starts("my runs").values()) == [1] * 8


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[grid]\nWIDTH = [5]", "search in logs/s (trials chosen: 1, runs finished: 2)"),
        ("", "sweep in logs/s (runs finished: 1 of 2)"),
    ],
)
def test_a_command_that_finds_earlier_runs_says_so(capfd, text, words):
    assert "resuming" not in golf(capfd, "sweep", write(text), "--seeds", 1)[2]
    assert f"sweep: resuming the {words}\n" in golf(capfd, "sweep", "s.toml")[2]


def test_a_wider_grid_keeps_its_runs_and_one_over_other_knobs_is_refused(capfd):
    search(capfd, "[grid]\nWIDTH = [3, 5]", "--seeds", 1)
    assert column(search(capfd, "[grid]\nWIDTH = [6, 3, 5]", "--seeds", 1), "WIDTH") == ["6", "5", "4", "3"]
    assert list(starts().values()) == [1] * 4
    assert "other knobs" in refusal(capfd, "sweep", write("[grid]\nRATE = [1]"))
    assert "SCORE changed since" in refusal(capfd, "sweep", write("[grid]\nWIDTH = [3]"), "SCORE=2")
    for content, cause in (("[]", "is damaged"), ('{"format_version": 2}', "Update golf")):
        Path("logs/s/search.json").write_text(content)
        assert cause in refusal(capfd, "sweep", "s.toml")


def test_ranges_are_searched_within_a_budget_of_runs(capfd):
    report = search(capfd, TWO_KNOBS + "[search]\nruns = 24")
    assert list(starts().values()) == [1] * 24 and len(report["ranking"]) == 21
    best = report["winner"]["settings"]
    assert best["WIDTH"] == "6" and 0.03 < float(best["RATE"]) < 0.3
    assert sum(bool(standing["scores"]) for standing in report["ranking"]) == 3


def test_a_small_space_is_tried_once_and_mixes_that_the_script_refuses_cost_nothing(capfd):
    report = search(capfd, "[ranges]\nWIDTH.choices = [4, 9]\nRATE.choices = [0.01, 1]\n[search]\ntrials = 9")
    points = sorted(zip(column(report, "WIDTH"), column(report, "RATE")))
    assert points == [("4", "0.01"), ("4", "1"), ("9", "0.01")] and "no untried point" in report["warnings"][0]
    report = search(capfd, "[grid]\nWIDTH = [4, 9]\nRATE = [0.01, 1]")
    assert "refuses 1 of the grid's points, as in: so high a RATE" in report["warnings"][0]


def test_gpu_hours_cover_the_finals_too(capfd):
    text = f"settings.ITERATIONS = 36_000\n{RATES}[search]\nscreen = 0.1\nfinalists = 1\ngpu_hours = "
    assert "needs a budget of about 42 GPU hours" in search(capfd, text + "30")["warnings"][0]
    for _ in range(2):
        report = search(capfd, text + "44.5")
        # Ten hours for each of four finals, and one for each screening.
        assert (report["gpu_hours"], len(report["ranking"]), sum(starts().values())) == (44, 4, 8)


def test_screening_runs_all_briefly_and_the_best_at_full_length(capfd):
    gate = "gates.train_seconds.min = 100"  # For the full run, so it must not fail the short ones.
    report = search(capfd, f"settings.ITERATIONS = 100\n{gate}\n[grid]\nWIDTH = [2, 5, 6]\n[search]\nscreen = 0.25")
    lengths = {name: read_result(Path("logs/s", name))["config"]["iterations"] for name in starts()}
    short = {f"screen/{name}_seed1": 25 for name in ("baseline", "trial1", "trial2", "trial3")}
    assert lengths == short | {f"{name}_seed{n}": 100 for name in ("baseline", "trial2", "trial3") for n in (1, 2)}
    assert report["winner"]["runs"] == ["logs/s/trial3_seed1", "logs/s/trial3_seed2"]


BROKEN = {
    "crash": "the loss is not finite",
    "raise": "ZeroDivisionError: a slip in an edit",
    "over": "over the size limit",
    "slow": "over the train_time limit",
}


@pytest.mark.parametrize("seed", [1, 2])
def test_a_trial_that_fails_on_any_seed_cannot_win_and_is_not_run_again(capfd, seed):
    broken = [f"{name}.settings = {{ SCORE = 0.5, FAULT = '{name}', FAULT_SEED = {seed} }}" for name in BROKEN]
    text = "\n".join(["[search]\n[variants]\nplain = {}", *broken, "sound.settings.SCORE = 0.9"])
    for _ in range(2):
        report = search(capfd, text)
        assert report["winner"]["settings"] == {"SCORE": "0.9"} and set(starts().values()) == {1}
        assert [standing["problem"] for standing in report["ranking"]] == ["", "", *BROKEN.values()]
    search(capfd, text, "--retry-failed")
    assert {name for name, count in starts().items() if count > 1} == {f"trial1_seed{seed}", f"trial2_seed{seed}"}


def test_a_score_that_is_no_number_cannot_win(capfd):
    report = search(capfd, "[grid]\nSCORE = [nan, -inf, 0.9]", "--seeds", 1)
    assert column(report, "SCORE")[:2] == ["0.9", "1.0"]


def test_a_run_that_was_killed_is_no_failure_and_goes_on(capfd):
    text = "[grid]\nFAULT = ['die', 'pause']"
    assert "2 of the runs did not finish" in search(capfd, text, "--seeds", 1)["warnings"][0]
    assert all(standing["scores"] for standing in search(capfd, text, "--seeds", 1)["ranking"])


def test_no_budget_is_spent_while_the_baseline_cannot_run(capfd):
    status, out, _ = golf(capfd, "sweep", write(RATES + "[search]\ntrials = 1"), "FAULT=crash")
    assert (status, starts()) == (1, {"baseline_seed1": 1}) and "the loss is not finite" in out
    assert golf(capfd, "sweep", "s.toml")[0] == 0


@pytest.mark.parametrize(
    ("score", "seeds", "warning"),
    [(0.99, [1, 2], "within seed noise of baseline"), (0.9, [1], "seed noise is unknown"), (0.9, [1, 2], None)],
)
def test_a_lead_that_seeds_could_explain_is_warned_of(capfd, score, seeds, warning):
    report = search(capfd, f"[grid]\nSCORE = [{score}]", "--seeds", *seeds)
    assert [warning in text for text in report["warnings"]] == [True] * bool(warning)


class Killed(BaseException):
    pass


def test_a_search_killed_at_every_step_ends_as_one_that_was_left_alone(capfd, monkeypatch):
    text = f"settings.ITERATIONS = 3600\n{RATES}[search]\ntrials = 5\nscreen = 0.5\nfinalists = 1"
    alone = golf(capfd, "sweep", write(text), "--out-dir", "alone")[1]
    met = set()

    def deadly(function, name):
        """Dies before it, and then after it, at each point of the search."""

        def call(*args):
            moment = (name, len(starts()))
            if moment not in met:
                met.add(moment)
                raise Killed
            result = function(*args)
            if name == "save":
                raise Killed
            return result

        return call

    monkeypatch.setattr(trials.Trials, "save", deadly(trials.Trials.save, "save"))
    monkeypatch.setattr(output, "start_line", deadly(output.start_line, "start"))
    monkeypatch.setattr(output, "end_lines", deadly(output.end_lines, "end"))
    for kills in itertools.count():  # noqa: B007
        try:
            resumed = golf(capfd, "sweep", "s.toml")[1]
            break
        except Killed:
            pass
    assert kills == 2 * 5 + 2 * 10 and starts() == starts("alone")
    assert resumed == alone.replace("alone/", "logs/s/")


def test_two_commands_cannot_search_one_folder(capfd):
    Path("logs/s").mkdir(parents=True)
    with open("logs/s/.search.lock", "w") as held:
        assert runners.try_lock(held)
        assert "another golf sweep" in refusal(capfd, "sweep", write("[grid]\nWIDTH = [5]"))


def test_a_dry_run_shows_the_first_runs_and_writes_nothing(capfd):
    text = RATES + "[search]\ntrials = 3"
    planned = [run["settings"].get("RATE", "0.01") for run in search(capfd, text, "--dry-run")["runs"]]
    assert not Path("logs").exists()
    assert sorted(planned) == sorted(column(search(capfd, text, "--seeds", 1), "RATE"))


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        ("[grid]\nRATES = [1]", [], "Did you mean RATE?"),
        ("[grid]\nWIDTH = [4, 'wide']", [], "'wide'"),
        ("[grid]\nWIDTH = [5]", ["WIDTH=6"], "searches WIDTH"),
        ("[grid]\nWIDTH = [5]", ["--only", "baseline"], "--only does not apply"),
        ("[grid]\nWIDTH = [5]\n[search]\nscreen = 0.5", [], "no knob known to set a run's length"),
        ("[grid]\nWIDTH = [5]\n[search]\nscreen = 0.5\nalso_scale = ['NOTE']", [], "also_scale names NOTE"),
        ("[grid]\nEVAL_BOOST = [1]", [], "from_runs"),
        (RATES + "[search]\nruns = 3", [], "take 4 runs"),
        ("[ranges]\nWIDTH = { min = 1.5, max = 4 }\n[search]\nruns = 9", [], "takes whole numbers"),
        ("[ranges]\nNOTE = { min = 1, max = 4 }\n[search]\nruns = 9", [], "not a number"),
        ("[ranges]\nRATES = { min = 0.1, max = 4 }\n[search]\nruns = 9", [], "Did you mean RATE?"),
    ],
)
def test_bad_input_is_refused_before_any_run(capfd, text, words, cause):
    assert cause in refusal(capfd, "sweep", write(text), *words) and not Path("logs").exists()


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("pattern", ["trained", "~/trained/s_seed*", "trained/*/model.bin", "*/*"])
def test_evaluation_knobs_are_searched_on_finished_runs(capfd, monkeypatch, tmp_path, pattern):
    monkeypatch.setenv("HOME", str(tmp_path))
    golf(capfd, "sweep", write("settings = { SCORE = 2, EVAL_BOOST = 0.001 }"), "--out-dir", "trained")
    before = files_in("trained")
    spec = write(f"[search]\nfrom_runs = ['{pattern}']\n[grid]\nEVAL_BOOST = [0.001, 0.002]", head="")
    report = golf_json(capfd, "sweep", spec)[1]
    assert [each["scores"] for each in report["ranking"]] == [
        pytest.approx([2.008, 2.018]),
        pytest.approx([2.009, 2.019]),
    ]
    # The lead is a tenth of the gap between the seeds, but it holds on each model.
    assert report["warnings"] == [] and files_in("trained") == before
    assert golf_json(capfd, "sweep", spec)[1] == report
    assert "RATE cannot change" in refusal(capfd, "sweep", write("search.from_runs = 'trained'\ngrid.RATE = [1]", ""))
    assert "no finished run" in refusal(capfd, "sweep", write("search.from_runs = 'x*'\ngrid.EVAL_BOOST = [1]", ""))


@pytest.mark.slow
def test_a_real_model_is_scored_again_from_the_settings_of_its_last_score(capfd, dataset):
    unusual = {"COMPUTE_DTYPE": "float32" if gpt.native_dtype() == "bfloat16" else "bfloat16"}
    train(dataset, "trained", EVAL_STRIDE=16, **unusual)  # model.bin keeps this stride, not the next one.
    trained = train(dataset, "trained", EVAL_STRIDE=64, EVAL_SEQ_LEN=128, RESUME=1, **unusual)
    report = golf_json(capfd, "sweep", write("search.from_runs = 'trained'\ngrid.EVAL_STRIDE = [16, 64]", ""))[1]
    scores = {each["knobs"]["EVAL_STRIDE"]: each["val_bpb"] for each in report["ranking"]}
    assert scores["64"] == trained["val_bpb"] != scores["16"]
    assert [(run["steps"], run["bytes_total"]) for run in report["runs"]] == [(0, trained["bytes_total"])] * 2


# A job waits until the queue has been looked at three times, and then runs at once. srun leaves out torchrun.
SLURM = {
    "sbatch": """
        mkdir -p queue
        echo 3 >"queue/$(basename "$2")"
        echo "$2" >>submitted
        ls queue | wc -l >>depths
        echo 7""",
    "squeue": """
        for entry in queue/*; do
            [ -f "$entry" ] || continue
            job=$(grep "/$(basename "$entry")$" submitted | tail -n 1) looks=$(cat "$entry")
            if [ "$looks" -gt 0 ]; then
                echo $((looks - 1)) >"$entry"
                sed -n 's/^#SBATCH --job-name=/7 /p' "$job"
            else
                SLURM_JOB_ID=7 SLURM_JOB_NUM_NODES=1 bash "$job" >>"${job%.sh}.out" 2>&1
                rm "$entry"
            fi
        done""",
    "srun": f'exec {shlex.quote(sys.executable)} "${{@: -1}}"',
    "scontrol": ":",
}


def test_through_slurm_trials_run_side_by_side_and_none_is_submitted_twice(capfd, monkeypatch, tmp_path):
    for name, body in SLURM.items():
        Path(name).write_text(f"#!/bin/bash\n{body}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(runners, "POLL_SECONDS", 0)
    spec = write(RATES + "FAULT.choices = ['', 'crash']\n[search]\ntrials = 7\nparallel = 2")
    submit = runners.OnSlurm._submit

    def submit_and_die(runner, run):
        submit(runner, run)
        if run.run_id == "trial2_seed1":
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(runners.OnSlurm, "_submit", submit_and_die)
        golf(capfd, "sweep", spec, "--slurm")
    status, report = golf_json(capfd, "sweep", spec, "--slurm")
    assert status == 0 and list(starts().values()) == [1] * 11 == [1] * len(Path("submitted").read_text().split())
    assert max(map(int, Path("depths").read_text().split())) == 2
    problems = {(each["knobs"]["FAULT"], each["problem"]) for each in report["ranking"]}
    assert problems == {("", ""), ("crash", "the loss is not finite")}
    assert output.USED.search(Path("logs/s/.slurm/trial1_seed1.out").read_text())[2] == "8"
