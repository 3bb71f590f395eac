import math
import statistics

import pytest
from entries import OFFICIAL_BYTES, TOKENS, golf, golf_json, log_text, refusal, write_entry
from scipy import stats

BASE = [1.2001, 1.2004, 1.2010]
BAR_BPB = 0.005 / math.log(2) * TOKENS / OFFICIAL_BYTES


def compare(capfd, tmp_path, scores, *words, **figures):
    base, new = write_entry(tmp_path / "base", BASE), write_entry(tmp_path / "new", scores, lr=0.05, **figures)
    status, report = golf_json(capfd, "compare", base, new, *words)
    assert status == 0
    return {group["name"]: group for group in report["groups"]}


def test_groups_show_what_differs_and_match_scipys_welch(tmp_path, capfd):
    scores = [1.1950, 1.1975, 1.1961, 1.1968]
    base, new = compare(capfd, tmp_path, scores).values()
    assert (base["settings"], new["settings"]) == ({"MATRIX_LR": 0.04}, {"MATRIX_LR": 0.05})
    assert (base["test"], new["seeds"]) == (None, [1, 2, 3, 4])
    assert (new["val_bpb"], new["val_bpb_std"]) == pytest.approx((statistics.mean(scores), statistics.stdev(scores)))
    for key, margin in (("p", 0), ("p_bar", BAR_BPB)):
        expected = stats.ttest_ind([score + margin for score in scores], BASE, equal_var=False, alternative="less")
        assert new["test"][key] == pytest.approx(expected.pvalue, rel=1e-5)


@pytest.mark.parametrize(
    ("scores", "verdict"),
    [
        ([1.1901, 1.1904, 1.1910], "bar met"),
        ([1.1971, 1.1974, 1.1980], "better, bar not met"),  # The mean clears the bar, but not by more than noise.
        ([1.2000, 1.2006, 1.2008], "no clear difference"),
        ([1.2101, 1.2104, 1.2110], "worse"),
        ([1.1000], "too few seeds to tell"),
        ([1.1850, 1.1990], "too few seeds to tell"),
    ],
)
def test_verdicts(tmp_path, capfd, scores, verdict):
    test = compare(capfd, tmp_path, scores)["new"]["test"]
    assert (test["verdict"], test["bar_met"]) == (verdict, verdict == "bar met")


def test_seeds_needed_is_the_least_that_would_clear_the_bar(tmp_path, capfd):
    scores = [1.1850, 1.1990]
    needed = compare(capfd, tmp_path, scores)["new"]["test"]["seeds_needed"]
    new, base = (
        (statistics.mean(scores) + BAR_BPB, statistics.stdev(scores)),
        (statistics.mean(BASE), statistics.stdev(BASE)),
    )
    p = [stats.ttest_ind_from_stats(*new, n, *base, n, False, alternative="less").pvalue for n in (needed - 1, needed)]
    assert p[0] >= 0.01 > p[1]


def test_baseline_flag_turns_the_test_round(tmp_path, capfd):
    groups = compare(capfd, tmp_path, [1.1901, 1.1904, 1.1910], "--baseline", "new")
    assert groups["new"]["test"] is None and groups["base"]["test"]["gain_bpb"] == pytest.approx(-0.01)


def test_a_published_score_is_exact_unless_its_deviation_is_given(tmp_path, capfd):
    folder = write_entry(tmp_path / "e", BASE)

    def p(*words):
        return golf_json(capfd, "compare", folder, "--published", 1.203, *words)[1]["groups"][0]["test"]["p"]

    assert p() == pytest.approx(stats.ttest_1samp(BASE, 1.203, alternative="less").pvalue)
    for count, words in ((3, []), (5, ["--published-seeds", 5])):
        ours = statistics.mean(BASE), statistics.stdev(BASE), 3
        expected = stats.ttest_ind_from_stats(*ours, 1.203, 0.002, count, equal_var=False, alternative="less")
        assert p("--published-std", 0.002, *words) == pytest.approx(expected.pvalue)


def test_a_finer_tokenizer_gains_nothing_from_its_lower_loss(tmp_path, capfd):
    test = compare(capfd, tmp_path, BASE, tokens=2 * TOKENS)["new"]["test"]
    assert test["gain_nats"] == 0 and not test["bar_met"]


def test_scores_on_another_text_are_not_tested(tmp_path, capfd):
    test = compare(capfd, tmp_path, [1.10, 1.1001, 1.1002], val_bytes=OFFICIAL_BYTES * 1.04)["new"]["test"]
    assert test["verdict"].startswith("not comparable") and test["p"] is None and not test["bar_met"]


def test_repeated_seeds_and_unfinished_runs_are_left_out_aloud(tmp_path, capfd):
    folder = write_entry(tmp_path / "e", BASE)
    (folder / "z_again.log").write_text(log_text(1, 1.0))
    (folder / "z_running.log").write_text(log_text(4).partition("Code size")[0])
    status, out, err = golf(capfd, "compare", folder)
    assert status == 0 and out.splitlines()[1].split()[:3] == ["e", "3", "1.20050"]
    assert "z_again.log repeats the seed" in err and "z_running.log has no final score" in err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--baseline", "x"], "--baseline takes: e"),
        (["--published", "nan"], "above 0"),
        (["--published-std", "0.1"], "give it with --published"),
        (["--published", "1.2", "--published-seeds", "3"], "needs --published-std"),
    ],
)
def test_bad_flags(tmp_path, capfd, words, cause):
    assert cause in refusal(capfd, "compare", write_entry(tmp_path / "e"), *words)


def test_the_top_record_against_its_own_published_gain(reference_data, capfd):
    """Its submission.json gives the gain over the record before it: 0.00456819 bits a byte, 0.00999689 nats."""
    report = golf_json(capfd, "compare", reference_data / "records" / "pr2135", "--published", 1.06107587)[1]
    test = report["groups"][0]["test"]
    assert (test["gain_bpb"], test["gain_nats"]) == pytest.approx((0.00456819, 0.00999689), abs=1e-7)


def test_a_published_score_is_of_the_challenges_text_unless_its_bytes_are_given(tmp_path, capfd):
    folder = write_entry(tmp_path / "e", BASE, val_bytes=1.2 * OFFICIAL_BYTES)
    for words, verdict in (([], "not comparable"), (["--published-bytes", round(1.2 * OFFICIAL_BYTES)], "bar met")):
        test = golf_json(capfd, "compare", folder, "--published", 1.3, *words)[1]["groups"][0]["test"]
        assert test["verdict"].startswith(verdict)
