import lzma
import statistics
from pathlib import Path

import pytest
from entries import OFFICIAL_BYTES, golf, golf_json, log_text, refusal, write_entry
from hypothesis import given, settings
from hypothesis import strategies as st

from golf.submit.verify import as_rows, verify


def verdict(capfd, folder):
    status, report = golf_json(capfd, "verify", folder)
    assert status == (1 if report["faults"] else 0) and report["passed"] == (status == 0)
    return report["faults"], report["warnings"]


def test_an_honest_entry_passes_and_says_what_was_not_checked(tmp_path, capfd):
    status, out, _ = golf(capfd, "verify", write_entry(tmp_path / "e"))
    assert status == 0 and out.endswith("\nPasses\n")
    assert "unchecked  the GPU's name is not in the logs" in out


@pytest.mark.parametrize(
    ("change", "faults", "warnings"),
    [
        ({"size": 16_000_000, "train_ms": 600_000, "eval_ms": 600_000}, [], []),
        ({"size": 16_000_001}, ["size"], []),
        ({"train_ms": 600_090}, [], ["train_time"]),
        ({"train_ms": 601_153}, ["train_time"], []),
        ({"eval_ms": 600_001}, ["eval_time"], []),
        ({"claims": {"artifact_bytes": 16_000_001}}, ["size"], []),
        ({"gpus": 16}, ["hardware"], []),
        ({"scores": [1.2, 1.21]}, [], ["seeds"]),
        ({"val_bytes": OFFICIAL_BYTES * 0.9998}, [], []),
        ({"val_bytes": OFFICIAL_BYTES * 1.002}, ["bytes"], []),
        ({"val_bytes": OFFICIAL_BYTES * 0.2, "claims": {"val_bytes": OFFICIAL_BYTES * 0.2}}, ["bytes"], []),
        ({"val_bytes": 5000, "tokens": 2000, "claims": {"val_bytes": 5000, "track": "non-record"}}, [], ["bytes"]),
        (
            {"val_bytes": 5200, "tokens": 2000, "claims": {"val_bytes": 5000, "track": "non-record"}},
            ["bytes"],
            ["bytes"],
        ),
        ({"train_ms": 14_400_000, "claims": {"track": "non_record_16mb"}}, [], ["train_time"]),
        ({"size": 16_000_001, "claims": {"track": "non_record_16mb"}}, ["size"], []),
    ],
)
def test_each_limit(tmp_path, capfd, change, faults, warnings):
    assert verdict(capfd, write_entry(tmp_path / "e", **change)) == (faults, warnings)


@pytest.mark.parametrize(
    ("claims", "status"),
    [
        ({"val_bpb": "1.2005", "bytes_total": "15,900,000", "val_bpb_std": 0.00046, "seeds": 3}, "ok"),
        ({"seed_results": [{"seed": 2, "val_bpb": 1.2004}], "seeds": {"seed_1": {"steps": 7000}}}, "ok"),
        ({"val_bpb": 1.2001}, "warning"),  # The best seed, not the mean.
        ({"val_bpb": 1.2003}, "warning"),  # A slip in the last digit.
        ({"val_bpb": 1.1995}, "fault"),
        ({"val_bpb": 1.1}, "fault"),
        ({"val_bpb": 1.19}, "fault"),  # The score at the last step, before the export.
        ({"val_bpb": 1.3}, "fault"),
        ({"val_bpb": None, "results": {"mean_bpb": 1.2005}, "baseline_bpb": 1.1}, "ok"),
        ({"val_bpb": None, "mean_bpb": 1.1, "baseline_bpb": 1.2005}, "fault"),
        ({"val_bpb": None, "val_loss": 1.2005}, "warning"),
        ({"mean_val_bpb": 1.19}, "fault"),
        ({"val_bpb": None}, "fault"),
        ({"val_loss": 1.9}, "warning"),
        ({"bytes_total": 15_899_999}, "warning"),
        ({"seeds": [1, 2, 3, 4]}, "warning"),
        ({"seed_results": {"2": {"val_bpb": 1.2001}}}, "fault"),
        ({"seed_results": {"2": {"artifact_bytes": 15_899_999}}}, "warning"),
        ({"val_bpb_std": 0.0001}, "warning"),
        ({"bytes_code": 8}, "warning"),
        ({"author": ""}, "warning"),
    ],
)
def test_submission_json_against_the_logs(tmp_path, claims, status):
    findings = verify(write_entry(tmp_path / "e", claims=claims))
    assert {row["status"] for row in as_rows(findings) if row["check"] == "submission"} - {"ok"} == {status} - {"ok"}


@pytest.mark.parametrize(
    ("name", "text", "faults", "warnings"),
    [
        ("train_seed3.log", log_text(2, 1.2010), [], ["seeds"]),
        ("train_seed3.log", log_text(3, 1.2010, lr=0.05), ["seeds"], []),
        ("train_seed4.log", log_text(4).partition("Code size")[0], [], ["logs"]),
        ("train_seed4.log", "", [], ["logs"]),
        ("train_gpt.py", "print(1)\r\n", [], []),
        ("train_gpt.py", "print(12)\n", [], ["script"]),
        ("train_gpt.py", "#" * 100_010, ["script"], []),
        ("train_gpt.py", "print(1(\n", [], ["script"]),
        ("helper.py", "", [], ["script"]),
        ("README.md", "Scores 1.1950.", [], ["readme"]),
        ("submission.json", '{"val_bpb": 1.2005,}', ["submission"], []),
        ("submission.json", "[]", ["submission"], []),
    ],
    ids=lambda value: str(value)[:16],
)
def test_one_changed_file(tmp_path, capfd, name, text, faults, warnings):
    folder = write_entry(tmp_path / "e")
    (folder / name).write_bytes(text.encode())
    assert verdict(capfd, folder) == (faults, warnings)


PROBES = "probes: causality:ok determinism:ok gradients:ok export:ok\n"


@pytest.mark.parametrize(
    ("openings", "status", "words"),
    [
        ([PROBES] * 3, "ok", "(causality:ok determinism:ok gradients:ok export:ok)"),
        ([PROBES, PROBES, PROBES.replace("gradients:ok", "gradients:dead")], "ok", "gradients:dead"),
        (["probes: causality:ok determinism:ok\n"] * 3, "ok", "(causality:ok determinism:ok)"),
        ([""] * 3, "unchecked", "in the logs"),
        ([PROBES, "", PROBES], "unchecked", "in train_seed2.log"),
        (["probes: determinism:ok\n"] * 3, "unchecked", "not checked"),
        ([f'import os\n"""\n{PROBES}"""\n{"=" * 100}\n'] * 3, "unchecked", "not checked"),  # Only its source says so.
    ],
)
def test_causality_passes_when_each_log_has_the_probe(tmp_path, capfd, openings, status, words):
    folder = write_entry(tmp_path / "e")
    for path, opening in zip(sorted(folder.glob("*.log")), openings):
        path.write_text(opening + path.read_text())
    [row] = [row for row in as_rows(verify(folder)) if row["check"] == "causality"]
    assert row["status"] == status and words in row["message"]
    assert verdict(capfd, folder) == ([], [])


def test_the_script_is_not_run(tmp_path, capfd):
    folder = write_entry(tmp_path / "e")
    (folder / "train_gpt.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    verdict(capfd, folder)
    assert not (tmp_path / "ran").exists()


def test_missing_parts(tmp_path, capfd):
    folder = write_entry(tmp_path / "e", scores=[1.2])
    assert "not a folder" in refusal(capfd, "verify", folder / "README.md")
    assert "one entry's folder" in refusal(capfd, "verify", tmp_path)
    (folder / "train_seed1.log").unlink()
    assert verdict(capfd, folder) == (["logs"], [])


@pytest.mark.parametrize(
    ("parent", "missing", "faults"),
    [
        ("mine", ["README.md"], ["readme"]),
        ("mine", ["train_gpt.py"], ["script"]),
        ("mine", ["submission.json"], ["submission"]),
        ("mine", ["README.md", "train_gpt.py"], []),  # Somebody's logs and figures, copied out to be checked.
        ("track_10min_16mb", ["README.md", "train_gpt.py"], ["script", "readme"]),
    ],
)
def test_a_required_file_is_missing(tmp_path, capfd, parent, missing, faults):
    folder = write_entry(tmp_path / parent / "e")
    for name in missing:
        (folder / name).unlink()
    assert verdict(capfd, folder) == (faults, [])


def test_files_under_other_names_are_warnings(tmp_path, capfd):
    folder = write_entry(tmp_path / "e")
    (folder / "train_gpt.py").rename(folder / "train_ternary.py")
    (folder / "submission.json").rename(folder / "submission_ternary.json")
    assert verdict(capfd, folder) == ([], ["submission", "script"])


def test_readable_source_may_stand_for_the_packed_size_that_was_counted(tmp_path, capfd):
    folder, source = write_entry(tmp_path / "e", size=15_999_000), Path(statistics.__file__).read_bytes()
    (folder / "train_gpt.py").write_bytes(source)
    for counted, expected in ((len(lzma.compress(source)), ([], ["script"])), (len(source) - 2000, (["script"], []))):
        for seed, score in enumerate((1.2001, 1.2004, 1.2010), 1):
            text = log_text(seed, score, size=15_999_000).replace("Code size: 9", f"Code size: {counted}")
            (folder / f"train_seed{seed}.log").write_text(text)
        assert verdict(capfd, folder) == expected


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["1", "seed", "val_bpb", "steps"]), inner),
    max_leaves=4,
)
KEYS = st.sampled_from(["track", "val_bpb", "val_bpb_std", "val_bytes", "bytes_total", "seeds", "seed_results"])


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.dictionaries(KEYS, JSON))
def test_no_claim_hides_a_broken_limit(tmp_path_factory, claims):
    findings = verify(write_entry(tmp_path_factory.mktemp("claims") / "e", claims=claims, size=16_000_001))
    assert ("size", "fault") in {(row["check"], row["status"]) for row in as_rows(findings)}


@pytest.mark.parametrize(
    ("name", "faults", "warnings", "words"),
    [
        ("pr1212", [], [], ["5 seeds, mean 1.1108", "586.1", "15,726,762"]),
        ("pr2135", [], ["size", "train_time"], ["1.05651", "6.9 s of calibration", "37,155", "191,274"]),
        ("pr1809", ["size"], ["train_time"], ["16,024,793"]),
        ("pr1143", ["bytes"], ["train_time"], ["157,3", "+4.1", "1.0806 is 1.125"]),
        ("starter", ["bytes"], ["train_time", "seeds"], ["155,7", "15,863,489"]),
    ],
)
def test_real_entries(reference_data, capfd, name, faults, warnings, words):
    folder = reference_data / "records" / name
    assert verdict(capfd, folder) == (faults, warnings)
    out = golf(capfd, "verify", folder)[1]
    assert all(word in out for word in [*words, "its size could not be checked"])
