"""`golf diff`, against sums taken one target at a time, and against scipy's intervals."""

import json
import math
import shlex
import shutil
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import sentencepiece
from entries import golf, golf_json, refusal
from real_runs import copy_of_runs, edit, unfinish
from support import documents, make_dataset, read_result, train, write_shard

import train_gpt as gpt
from golf.cli import main
from golf.runs.diff import parts, text

VAL = "fineweb_val_000000.bin"


@pytest.fixture
def pair(dataset, tmp_path):
    runs = copy_of_runs(dataset, tmp_path / "runs")
    return runs / "tiny_seed1", runs / "tiny_seed2"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """One text under a plain and a CaseOps tokenizer."""
    folder = tmp_path_factory.mktemp("built")
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": document}) + "\n" for document in documents()))
    for name, options in (("plain", []), ("caseops", ["--caseops"])):
        words = ["data", "build", folder / "text.jsonl", "--out", folder / name, "--vocab-size", 400, "--val-docs", 30]
        assert main([*map(str, words), "--workers", "1", *options]) == 0
    return folder


def made_up_run(folder, data, seed, mean=2.0, **knobs):
    """A run's two files, with random losses on real data."""
    cfg = gpt.Config(data_path=str(data), **knobs)
    opened = gpt.Dataset(cfg, gpt.Log(silent=True))
    nats = np.random.default_rng(seed).exponential(mean, len(opened.val) - 1).astype(np.float32)
    result = {
        "format_version": 1,
        "val_bpb": math.fsum(nats.tolist()) / math.log(2) / opened.val_bytes,
        "data": opened.describe(),
        "config": vars(cfg),
    }
    folder.mkdir()
    np.save(folder / "losses.npy", nats)
    (folder / "result.json").write_text(json.dumps(result))
    return folder


def gaps(first, second):
    """What each target adds to the difference of the scores."""
    nats = np.load(second / "losses.npy").astype(float) - np.load(first / "losses.npy")
    return nats / math.log(2) / read_result(first)["data"]["val_bytes"]


def by_name(table):
    return {part["name"]: part["difference_bpb"] for part in table}


def assert_parts_sum(report, first, second, tables):
    difference = pytest.approx(read_result(second)["val_bpb"] - read_result(first)["val_bpb"], abs=1e-12)
    assert report["difference_bpb"] == difference
    sums = {name: sum(by_name(table).values()) for name, table in report["parts"].items() if table}
    assert sums == dict.fromkeys(tables, difference)


def range_of(number, limits):
    low = max([0, *(limit for limit in limits if limit < number)])
    return next((f"{low + 1} to {limit}" for limit in limits if number <= limit), f"over {low}")


def kind_of(before, piece):
    """For ASCII text, from the decoded pieces."""
    if not piece:
        return "end of a document"
    if piece.isspace():
        return "white space"
    if piece.strip()[0].isalpha():
        return "rest of a word" if (before[-1:] + piece[0]).isalpha() and before else "start of a word"
    return "number" if piece.strip()[0].isdigit() else "punctuation"


def split_documents(data):
    """Each document's tokens, from its own marker to the next one's."""
    found = [[]]
    for token in gpt.read_shard(data / VAL).tolist():
        found[-1].append(token)
        if token == 1 and len(found[-1]) > 1:
            found.append([token])
    return found


def test_the_parts_of_real_runs_are_the_naive_sums_and_add_up_to_the_difference(pair, dataset, capfd, monkeypatch):
    monkeypatch.setattr(parts, "CHUNK_TARGETS", 97)
    model = sentencepiece.SentencePieceProcessor(model_file=str(dataset / "tokenizer.model"))
    pieces = [
        " " * model.id_to_piece(token).startswith("\u2581") + model.decode(token).removeprefix(" ")
        for token in range(len(model))
    ]
    naive, each = {"position": Counter(), "length": Counter(), "kind": Counter()}, iter(gaps(*pair))
    for tokens in split_documents(dataset):
        for position in range(1, len(tokens)):
            gap = next(each)
            naive["position"][range_of(position, parts.POSITION_LIMITS)] += gap
            naive["length"][range_of(len(tokens) - 1, parts.LENGTH_LIMITS)] += gap
            naive["kind"][kind_of(pieces[tokens[position - 1]], pieces[tokens[position]])] += gap
    status, report = golf_json(capfd, "diff", *pair)
    assert status == 0 and all(len(sums) > 1 for sums in naive.values())
    for name, sums in naive.items():
        assert by_name(report["parts"][name]) == pytest.approx(dict(sums), abs=1e-12)
    assert_parts_sum(report, *pair, naive)


def test_each_run_is_shown_with_the_documents_that_it_wins_most(built, tmp_path, capfd):
    dataset = built / "plain"
    first, second = made_up_run(tmp_path / "a", dataset, 0), made_up_run(tmp_path / "b", dataset, 1)
    ends = np.cumsum([len(tokens) - 1 for tokens in split_documents(dataset)])
    by_document = [part.sum() for part in np.split(gaps(first, second), ends[:-1])]
    report = golf_json(capfd, "diff", first, second, "--top", 2)[1]
    printed = golf(capfd, "diff", first, second, "--top", 2)[1]
    for sign, wins in zip((1, -1), report["wins"]):
        won = sorted((i for i in range(30) if sign * by_document[i] > 0), key=lambda i: -sign * by_document[i])
        assert wins["count"] == len(won) >= 2
        assert [document["document"] for document in wins["most"]] == won[:2]
        for document in wins["most"]:
            source = documents()[document["document"]]
            assert (document["bytes"], document["text"]) == (len(source), source[:60])
            assert source[:60].strip() in printed
    assert f"B - A  {report['difference_bpb']:+.5f}" in printed


def test_the_intervals_are_those_of_resampling_documents(tmp_path, capfd):
    data = make_dataset(tmp_path / "data", val_documents=200)
    first, second = made_up_run(tmp_path / "a", data, 0), made_up_run(tmp_path / "b", data, 1, mean=2.5)
    ends = np.cumsum([len(tokens) - 1 for tokens in split_documents(data)])
    pieces = np.split(gaps(first, second), ends[:-1])
    sizes = np.array([len(document) for document in documents()[:200]])
    report = golf_json(capfd, "diff", first, second)[1]
    for figures, last in ((report, None), (report["parts"]["position"][0], 8)):
        sums = np.array([piece[:last].sum() for piece in pieces])
        resampled = scipy.stats.bootstrap(
            (sums, sizes / sizes.sum()),
            lambda gap, share, axis: gap.sum(axis) / share.sum(axis),
            paired=True,
            method="percentile",
            random_state=0,
        )
        low, high = figures["interval"]
        assert (low + high) / 2 == pytest.approx(sums.sum())
        assert (high - low) / 2 == pytest.approx(1.96 * resampled.standard_error, rel=0.05)
    assert "A is better" in golf(capfd, "diff", first, second)[1]
    assert "B is better" in golf(capfd, "diff", second, first)[1]
    assert "no clear difference" in golf(capfd, "diff", first, first)[1]


def test_data_without_markers_is_cut_into_spans(dataset, tmp_path, capfd):
    """One-byte tokens make the spans equal in size, and the interval is then the paired t test's."""
    data = shutil.copytree(dataset, tmp_path / "data")
    write_shard(data / VAL, np.random.default_rng(0).integers(4 + 97, 4 + 123, 5 * text.SPAN_TARGETS + 1))
    first, second = made_up_run(tmp_path / "a", data, 0), made_up_run(tmp_path / "b", data, 1)
    report = golf_json(capfd, "diff", first, second)[1]
    scores = 5 * gaps(first, second).reshape(5, -1).sum(1)
    assert report["interval"] == pytest.approx(list(scipy.stats.ttest_1samp(scores, 0).confidence_interval()))
    assert_parts_sum(report, first, second, ["position", "kind"])
    assert "interval over 5 spans" in golf(capfd, "diff", first, second)[1]
    write_shard(data / VAL, [101, 102, 103])
    short = made_up_run(tmp_path / "c", data, 0), made_up_run(tmp_path / "d", data, 1)
    assert "One span is too few" in golf(capfd, "diff", *short)[1]


def test_other_tokens_for_the_same_text_are_compared_by_document(built, tmp_path, capfd):
    plain = made_up_run(tmp_path / "plain", built / "plain", 0)
    fused = made_up_run(tmp_path / "fused", built / "caseops", 1)
    unfused = made_up_run(tmp_path / "unfused", built / "caseops", 2, fuse_case_tokens=False)
    for first, second in ((plain, fused), (fused, unfused), (unfused, plain)):
        report = golf_json(capfd, "diff", first, second, "--top", 30)[1]
        assert_parts_sum(report, first, second, ["length"])
        shown = {each["document"]: (each["bytes"], each["text"]) for wins in report["wins"] for each in wins["most"]}
        assert shown == {index: (len(source), source[:60]) for index, source in enumerate(documents()[:30])}
    assert "only whole documents are compared" in golf(capfd, "diff", plain, fused)[1]
    kinds = golf_json(capfd, "diff", fused, fused)[1]["parts"]["kind"]
    stored = gpt.read_shard(built / "caseops" / VAL)
    assert {part["name"]: part["targets"][0] for part in kinds}["marker"] == np.isin(stored, [4, 5, 6, 7]).sum()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda found: found[:-1], "different texts"),
        (lambda found: found[::-1], "in another order"),
        (lambda found: [tokens[1:] for tokens in found], "without document markers"),
        (lambda found: [found[0] + found[1][1:], *found[2:]], "12 and 11 documents"),
    ],
)
def test_texts_that_cannot_be_lined_up_are_refused_with_the_reason(change, reason, dataset, tmp_path, capfd):
    data = shutil.copytree(dataset, tmp_path / "data")
    found = [[1, *filter(lambda token: token != 1, tokens)] for tokens in split_documents(dataset)]
    write_shard(data / VAL, np.concatenate(change(found)))
    runs = made_up_run(tmp_path / "a", dataset, 0), made_up_run(tmp_path / "b", data, 0)
    assert reason in refusal(capfd, "diff", *runs)


def test_data_is_found_from_another_folder_or_where_the_flags_say(dataset, built, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(dataset, tmp_path / "data")
    runs = made_up_run(tmp_path / "a", "data", 0), made_up_run(tmp_path / "b", "data", 1)
    expected = golf(capfd, "diff", *runs)
    monkeypatch.chdir(runs[0])
    assert golf(capfd, "diff", *runs) == expected
    moved = data.rename(tmp_path / "moved")
    assert "--data" in refusal(capfd, "diff", *runs)
    assert golf(capfd, "diff", *runs, "--data", built / "plain", "--data", moved) == expected
    tokenizer = (moved / "tokenizer.model").rename(tmp_path / "other_name.model")
    assert "--tokenizer" in refusal(capfd, "diff", *runs, "--data", moved)
    (moved / "fineweb_train_000001.bin").unlink()
    status, out, err = golf(capfd, "diff", *runs, "--data", moved, "--tokenizer", tokenizer)
    assert (status, out) == expected[:2] and "holds other shards" in err
    write_shard(moved / VAL, gpt.read_shard(moved / VAL)[:-1])
    assert "where the run had" in refusal(capfd, "diff", *runs, "--data", moved, "--tokenizer", tokenizer)
    assert "holds no fineweb_val" in refusal(capfd, "diff", *runs, "--data", tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # One of them is not this machine's default.
@pytest.mark.slow
def test_the_command_given_for_missing_losses_makes_the_same_ones(dataset, tmp_path, capfd, dtype):
    adapting = {"TTT_ENABLED": 1, "TTT_CHUNK_TOKENS": 512, "TTT_LR": 0.1, "TTT_EPOCHS": 1}
    train(dataset, tmp_path / "my runs", ITERATIONS=3, COMPUTE_DTYPE=dtype, **adapting)
    run = tmp_path / "my runs/run"
    lost = (run / "losses.npy").rename(tmp_path / "lost.npy")
    *variables, _, script = shlex.split(refusal(capfd, "diff", run, run).partition("making it with: ")[2])
    assert script.endswith("train_gpt.py")
    assert gpt.main(dict(word.split("=", 1) for word in variables)) == 0
    assert np.load(run.with_name("run_scored") / "losses.npy") == pytest.approx(np.load(lost), abs=1e-4)


def test_losses_that_are_damaged_or_not_the_scores_are_refused(pair, capfd):
    first, second = pair
    file = second / "losses.npy"
    whole, nats = file.read_bytes(), np.load(file)
    for length in (0, 5, 9, 60, 128, len(whole) - 1):
        file.write_bytes(whole[:length])
        assert "is damaged" in refusal(capfd, "diff", *pair)
    others = {"losses for": nats[1:], "sums to nan": nats * np.nan, "but the run scored": np.load(first / "losses.npy")}
    for reason, content in (others | {"is damaged": nats[None]}).items():
        np.save(file, content)
        assert reason in refusal(capfd, "diff", *pair)
    rng = np.random.default_rng(0)
    for _ in range(100):  # Within the header. Some changes there are harmless.
        at = rng.integers(70)
        file.write_bytes(whole[:at] + bytes([rng.integers(256)]) + whole[at + 1 :])
        assert golf(capfd, "diff", *pair)[0] in (0, 2)


def test_what_is_no_finished_run_is_refused(pair, capfd):
    first, second = pair
    assert golf(capfd, "diff", f"{first}.txt", second / "result.json") == golf(capfd, "diff", *pair)
    assert f"such as {first}" in refusal(capfd, "diff", first.parent, second)
    assert "does not exist" in refusal(capfd, "diff", first, second / "nothing")
    edit(first / "result.json", '"tokenizer_sha256"', '"hash"')
    assert "data.tokenizer_sha256" in refusal(capfd, "diff", *pair)
    (first / "result.json").write_text("[1")
    assert "is damaged" in refusal(capfd, "diff", *pair)
    unfinish(first)
    assert "no final score yet" in refusal(capfd, "diff", *pair)
    shutil.rmtree(first)
    assert "a log alone" in refusal(capfd, "diff", f"{first}.txt", second)


def test_scyllas_words_are_told_through_its_markers(reference_data, tmp_path, capfd):
    """TokenMonster goes on with a word by deleting a space, so a token's spelling alone does not tell."""
    vocab = reference_data / "scylla/candidate.vocab"
    tokens = gpt.read_shard(reference_data / "shards/scylla" / VAL)[:4000]
    write_shard(tmp_path / VAL, tokens)
    run = made_up_run(tmp_path / "a", tmp_path, 0, tokenizer_path=str(vocab))
    counts = {part["name"]: part["targets"][0] for part in golf_json(capfd, "diff", run, run)[1]["parts"]["kind"]}
    decode, naive = text.decoder_for(vocab), Counter()
    for end in range(1, len(tokens)):
        before, after = (decode(tokens[max(0, end - 6) : end + more]).decode(errors="replace") for more in (0, 1))
        naive[kind_of(before, after[len(before) :])] += 1
    for kind in ("start of a word", "rest of a word", "number"):
        assert counts[kind] == pytest.approx(naive[kind], rel=0.01)
