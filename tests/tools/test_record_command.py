import html
import json
import math
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from entries import OFFICIAL_BYTES, golf, golf_json, refusal, write_entry
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from real_runs import copy_of_runs, edit, unfinish
from scipy import stats
from support import SCRIPT, documents, process_env, read_result, train

from golf.runs.logs import BOOKKEEPING, read_log
from golf.submit import markdown
from train_gpt import knob_names, main

WHO = ["--name", "Wider MLP / 2", "--author", "Zoë", "--github-id", "zoe", "--date", "2026-04-30"]
LOG = Path("runs/tiny_seed2.txt")


@pytest.fixture
def runs(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_of_runs(dataset, Path("runs"))


def record(capfd, *words):
    status, report = golf_json(capfd, "record", "runs", *WHO, *words)
    assert status == 0
    return Path(report["folder"]), report["submission"]


def refused(capfd, *words):
    message = refusal(capfd, "record", "runs", *WHO, *words)
    assert not Path("records").exists()
    return message


def pretend(runs, device=None, official_text=False):
    """Rewrite scratch copies of the logs as if they came from other hardware or data."""
    for path in runs.glob("*.txt"):
        log = read_log(path)
        if device:
            edit(path, json.dumps(log.environment), json.dumps(log.environment | {"device": device, "processes": 8}))
        if official_text:
            tokens = round(log.val_tokens * OFFICIAL_BYTES / log.data["val_bytes"])
            edit(path, json.dumps(log.data), json.dumps(log.data | {"val_tokens": tokens, "val_bytes": OFFICIAL_BYTES}))


def test_a_cpu_run_is_filed_as_a_non_record_with_the_figures_of_its_runs(runs, capfd):
    folder, printed = record(capfd)
    claims = json.loads((folder / "submission.json").read_text(encoding="utf-8"))
    results = [read_result(runs / f"tiny_seed{seed}") for seed in (1, 2, 3)]
    scores = [result["val_bpb"] for result in results]
    assert folder == Path("records/non_record_16mb/2026-04-30_Wider_MLP_2") and claims == printed
    assert (claims["author"], claims["seeds"], claims["track"]) == ("Zoë", [1, 2, 3], "non_record_16mb")
    assert claims["val_bpb"] == pytest.approx(statistics.mean(scores), abs=1e-7)
    assert claims["val_bpb_std"] == pytest.approx(statistics.stdev(scores), abs=1e-7)
    assert claims["val_loss"] * claims["val_tokens"] / math.log(2) / claims["val_bytes"] == pytest.approx(
        claims["val_bpb"]
    )
    assert claims["bytes_total"] == max(result["bytes_total"] for result in results)
    assert claims["seed_results"]["2"]["artifact_bytes"] == results[1]["bytes_total"]
    assert (folder / "train_seed2.log").read_bytes() == LOG.read_bytes()
    assert (folder / "train_gpt.py").read_bytes() == SCRIPT.read_bytes()
    assert "sentencepiece" in (folder / "requirements.txt").read_text()
    readme = (folder / "README.md").read_text(encoding="utf-8")
    assert all(words in readme for words in ("**Non-record**", f"{scores[2]:.8f}", "ADAM_WD=0.01", "NUM_LAYERS=3"))
    assert str(Path.cwd().parent) not in readme
    assert readme.count("**stands**") == 3 and "with no edit to its code" in readme and "`leaky_relu`" in readme
    assert golf_json(capfd, "verify", folder)[1]["warnings"] == ["hardware", "bytes"]


@pytest.mark.parametrize(
    ("device", "official_text", "flags", "track"),
    [
        ("NVIDIA H100 80GB HBM3", True, [], "10min_16mb"),
        ("NVIDIA H100 80GB HBM3", True, ["--non-record"], "non_record_16mb"),
        ("NVIDIA H100 80GB HBM3", False, [], "non_record_16mb"),
        ("NVIDIA H200", True, [], "non_record_16mb"),
    ],
)
def test_only_the_challenges_hardware_and_text_make_a_record(runs, capfd, device, official_text, flags, track):
    pretend(runs, device, official_text)
    folder, claims = record(capfd, *flags, "--out", "elsewhere", "--blurb", "Why.")
    assert (folder.parent, claims["track"], claims["blurb"]) == (Path("elsewhere", track), track, "Why.")
    assert bool(claims["non_record_reasons"]) == (track != "10min_16mb")


def test_a_run_inside_its_own_limits_must_also_be_inside_the_challenges(runs, capfd):
    pretend(runs, "NVIDIA H100", official_text=True)
    edit(LOG, f'"train_seconds": {read_log(LOG).result["train_seconds"]}', '"train_seconds": 1200')
    assert "600.000 over the limit" in refused(capfd)
    assert record(capfd, "--non-record")[1]["seed_results"]["2"]["train_seconds"] == 1200


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"matrix_lr": 0.025', '"matrix_lr": 0.03', r"differ in MATRIX_LR \(0.025 and 0.03\)"),
        ('"code_sha256": "', '"code_sha256": "0', "differ in code"),
        ('"fingerprint": "', '"fingerprint": "0', "differ in data"),
        ('"processes": 1', '"processes": 2', "differ in hardware"),
        ('"seed": 2', '"seed": 1', "seed 1 is repeated"),
        ('"size": true', '"size": false', "broke its size limit"),
        ('"train_time": true', '"train_time": false', "broke its train_time limit"),
        ('"eval_time": true', '"eval_time": false', "broke its eval_time limit"),
        ('"start_from": ""', '"start_from": "weights.pt"', "START_FROM"),
        ("\nenvironment:{", '\nenvironment:{"code_sha256": "0"}\nenvironment:{', "resumed with an edited script"),
        ("\nTotal submission size int6: ", "\nTotal submission size int6: 1", "two values for bytes_total"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(runs, capfd, old, new, cause):
    edit(LOG, old, new)
    assert re.search(cause, refused(capfd))


def test_unfinished_foreign_and_scriptless_runs_are_refused(runs, capfd):
    assert "not written by" in refusal(capfd, "record", write_entry(Path("entry")), *WHO)
    for script in runs.glob("*/train_gpt.py"):
        script.write_text("# edited\n")
    assert "not the file that ran" in refused(capfd)
    unfinish(runs / "tiny_seed2")
    assert "RESUME=1" in refused(capfd)


def test_a_record_is_never_overwritten_and_verify_sees_a_swapped_script(runs, capfd):
    folder, _ = record(capfd)
    edit(folder / "train_gpt.py", "Train a GPT", "Train a gpt")
    assert "exists" in refusal(capfd, "record", "runs", *WHO)
    assert golf_json(capfd, "verify", folder)[1]["faults"] == ["script"]


def test_a_resumed_run_is_one_seed_and_says_so(dataset, runs, capfd):
    shutil.rmtree(runs)
    train(dataset, "runs")
    unfinish(runs / "run")
    train(dataset, "runs", RESUME=1)
    claims = record(capfd)[1]
    assert claims["seed_results"]["1337"]["resumes"] == 1 and claims["val_bpb_std"] is None


def test_no_knob_that_changes_the_training_is_taken_for_bookkeeping():
    assert [name for name in knob_names("model", "maths", "evaluation") if BOOKKEEPING.fullmatch(name)] == ["seed"]


def readme_of(folder):
    return (folder / "README.md").read_text(encoding="utf-8")


def blocks_of(folder):
    return re.findall(r"^```\n(.*?)\n```$", readme_of(folder), re.MULTILINE | re.DOTALL)


def shell(command, cwd, **env):
    env = process_env({"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **env})
    return subprocess.run(["bash", "-c", command], cwd=cwd, env=env, check=True, capture_output=True, text=True).stdout


def test_into_a_fork_with_the_top_entry_as_the_baseline(runs, capfd, monkeypatch):
    pretend(runs, "NVIDIA H100", official_text=True)
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert "not a folder" in refused(capfd, "--into", "~/fork")
    Path("fork").mkdir()
    folder, claims = record(capfd, "--into", "~/fork")
    assert folder == Path.cwd() / "fork/records/track_10min_16mb/2026-04-30_Wider_MLP_2"
    assert claims["baseline"]["verdict"] == "worse" and "pull request 2135, at 1.05651" in readme_of(folder)
    assert "3 layers and width 32" in readme_of(folder) and "fused" not in readme_of(folder)


def test_the_baselines_p_value_is_welchs(dataset, runs, capfd):
    base = copy_of_runs(dataset, Path("base"))
    assert "being recorded" in refused(capfd, "--baseline", "runs")
    assert "not comparable" in refused(capfd, "--published", 3)
    (base / "tiny_seed3.txt").unlink()
    shutil.rmtree(base / "tiny_seed3")
    for path in base.glob("*.txt"):
        edit(path, '"matrix_lr": 0.025', '"matrix_lr": 0.03')
    folder, claims = record(capfd, "--baseline", base)
    scores = [read_result(runs / f"tiny_seed{seed}")["val_bpb"] for seed in (1, 2, 3)]
    p = stats.ttest_ind(scores, scores[:2], equal_var=False, alternative="less").pvalue
    assert claims["baseline"]["p"] == pytest.approx(p, abs=1e-4) and f"p = {p:.2g} for any gain" in readme_of(folder)
    assert "`MATRIX_LR`: `0.03` to `0.025`" in readme_of(folder)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    st.lists(st.sampled_from([*"\\`*_[]()<>#|~&!-+=.:1a \n", "&amp;", "<b>", "1. ", "---"]), min_size=1).map("".join)
)
def test_names_show_as_they_were_typed(typed):
    parser, shown = MarkdownIt().enable("strikethrough"), html.escape(" ".join(typed.split()), quote=False)
    assume(shown)
    assert parser.render(markdown.text(typed)) == f"<p>{shown}</p>\n"
    assert parser.render(f"# {markdown.text(typed)}") == f"<h1>{shown}</h1>\n"
    assert parser.render(f"a {markdown.code(typed)}") == f"<p>a <code>{shown}</code></p>\n"


def test_what_users_give_reaches_the_readme_as_text_and_hints_quoted(runs, capfd):
    hostile = "<img src=x> [a](b) *c*\n# d"
    folder, _ = record(capfd, "--name", hostile, "--author", hostile, "--github-id", hostile, "--blurb", hostile)
    assert MarkdownIt().render(readme_of(folder)).count(html.escape(" ".join(hostile.split()))) == 4
    unfinish(runs / "tiny_seed2")
    LOG.rename("runs/my run; ls.txt")
    assert "RESUME=1 RUN_ID='my run; ls' OUT_DIR=runs" in refusal(capfd, "record", "runs", *WHO)


def with_result(path, change):
    result = read_log(path).result
    edit(path, json.dumps(result), json.dumps(change(dict(result))))


def test_warnings_are_repeated_and_an_older_run_is_warned_of_from_its_resumes(runs, capfd):
    with_result(runs / "tiny_seed1.txt", lambda result: result | {"warnings": ["the loss blew up."]})
    with_result(LOG, lambda result: {key: result[key] for key in result if key != "warnings"} | {"resumes": 2})
    status, out, err = golf(capfd, "record", "runs", *WHO)
    for words in ("Seed 1: the loss blew up.", "Seed 2: the run was resumed 2 time(s)"):
        assert status == 0 and f"warning: {words}" in err and words in readme_of(Path(out.splitlines()[-1]))


def test_a_rescued_run_is_recorded_in_place_of_the_stump_that_it_left(dataset, runs, capfd):
    copy_of_runs(dataset, Path("rescue"))
    unfinish(runs / "tiny_seed2")
    assert record(capfd, "rescue/tiny_seed2")[1]["seeds"] == [1, 2, 3]
    (runs / "tiny_seed2/moved").symlink_to(Path("rescue/tiny_seed2").absolute())
    LOG.write_text("")
    assert record(capfd, "--out", "linked")[1]["seeds"] == [1, 2, 3]


def test_a_run_that_was_scored_again_is_recorded_at_its_last_finished_attempt(dataset, runs, capfd, monkeypatch):
    again = {"RESUME": 1, "SEED": 2, "RUN_ID": "tiny_seed2", "VAL_LOSS_EVERY": 6, "ITERATIONS": 20, "ADAM_WD": 0.01}
    first = read_result(runs / "tiny_seed2")["val_bpb"]
    second = train(dataset, runs, EVAL_STRIDE=16, **again)["val_bpb"]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("train_gpt.summarise", mock.Mock(side_effect=KeyboardInterrupt))
        train(dataset, runs, EVAL_MODE="plain", **again)

    groups = golf_json(capfd, "compare", runs)[1]["groups"]
    assert [(group["seeds"], group["settings"]) for group in groups] == [
        ([1, 3], {"EVAL_STRIDE": 32}),
        ([2], {"EVAL_STRIDE": 16}),
    ]
    report = golf_json(capfd, "record", runs / "tiny_seed2", *WHO)[1]
    folder, readme = Path(report["folder"]), readme_of(Path(report["folder"]))
    assert first != second and report["submission"]["val_bpb"] == pytest.approx(second, abs=1e-8)
    assert "Attempts: 3 for seed 2." in readme and f"| 2 | 1 | EVAL\\_STRIDE=32 | {first:.8f} |" in readme
    assert report["submission"]["warnings"] == [] and "3 attempts" in str(report["findings"])

    variables = dict(
        word.split("=", 1) for word in shlex.split(blocks_of(folder)[-1].replace("\\\n", "")) if "=" in word
    )
    assert main(variables | {"DATA_PATH": str(dataset), "TOKENIZER_PATH": "", "RUN_ID": "anew"}) == 0
    assert read_result(Path("logs/anew"))["val_bpb"] == second


def test_the_readmes_own_count_of_fused_tokens_and_bytes_is_the_runs(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents()))
    options = ["--caseops", "--vocab-size", 400, "--val-docs", 12, "--workers", 1]
    assert golf(capfd, "data", "build", "text.jsonl", "--out", "my data", *options)[0] == 0
    result = train("my data", "runs", ITERATIONS=2, EVAL_MODE="plain")
    folder, _ = record(capfd)
    recount, _, build, _ = blocks_of(folder)
    assert shell(recount, folder) == f"targets {result['val_tokens']} bytes {result['val_bytes']}\n"
    assert result["val_tokens"] < (Path("my data/fineweb_val_000000.bin").stat().st_size - 1024) // 2 - 1
    monkeypatch.chdir(folder)
    assert "up to date" in "".join(golf(capfd, *shlex.split(build.replace("TEXT", "../../../text.jsonl"))[1:])[1:])
