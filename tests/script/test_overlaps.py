"""The quick check for validation text that comes twice, or lies in the training shards."""

import shutil

import numpy as np
import pytest
from support import VOCAB, read_result, run_script, tiny_config, tiny_env, tokenizer_model, train, write_shard

import train_gpt as gpt

RNG = np.random.default_rng(0)
DOCUMENTS = [np.r_[1, RNG.integers(4, VOCAB, length)] for length in RNG.integers(100, 900, 2200)]
VAL, TRAIN = DOCUMENTS[:200], DOCUMENTS[200:]
NOTICE = RNG.integers(4, VOCAB, 600)


def findings(folder, val, *shards, marked=True, **settings):
    if "TOKENIZER_PATH" not in settings:
        (folder / "tokenizer.model").write_bytes(tokenizer_model())
    for name, documents in {"val_000000": val, **{f"train_{i:06d}": shard for i, shard in enumerate(shards)}}.items():
        write_shard(folder / f"fineweb_{name}.bin", np.concatenate([d if marked else d[1:] for d in documents]))
    data = gpt.Dataset(tiny_config(DATA_PATH=folder, VOCAB_SIZE=0, TRUST_TOKENIZER=1, **settings), gpt.Log(silent=True))
    return list(gpt.Overlaps(data).findings())


def with_notices(documents):
    return [np.r_[1, NOTICE[:300], document[1:], NOTICE[300:]] for document in documents]


@pytest.mark.parametrize(
    ("val", "shards", "found"),
    [
        (VAL, [TRAIN], ""),
        (with_notices(VAL), [with_notices(TRAIN)], ""),
        ([*VAL, VAL[7], VAL[50]], [[*TRAIN[:9], VAL[3], *TRAIN[9:], VAL[90], VAL[20]]], ""),
        (VAL, [TRAIN, VAL], "fineweb_train_000001.bin holds a run"),
        (VAL, [[*TRAIN[:700], *VAL[60:64], *TRAIN[700:]]], "fineweb_train_000000.bin holds a run"),
        (VAL, [[*TRAIN, *VAL[::-2]]], "the training shards hold 4"),
        ([*VAL, *VAL[10:14]], [TRAIN], "the validation text repeats a run"),
        ([*VAL, *VAL[::-1]], [TRAIN], "the validation text repeats 8"),
    ],
    ids=["clean", "boilerplate", "lone documents", "a shard", "a run", "shuffled", "a repeat", "a shuffled repeat"],
)
def test_copies_are_found_and_boilerplate_is_not(tmp_path, val, shards, found):
    assert [text[: len(found)] for text in findings(tmp_path, val, *shards)] == ([found] if found else [])


def test_a_sample_finds_a_run_that_is_longer_than_its_gaps(tmp_path, monkeypatch):
    monkeypatch.setattr(gpt.Overlaps, "SAMPLES", 64)
    assert findings(tmp_path, VAL, [*TRAIN[:777], *VAL[100:150], *TRAIN[777:]])


def test_text_without_markers_needs_a_longer_run(tmp_path):
    assert not findings(tmp_path, VAL, [*TRAIN, *VAL[:10]], marked=False)
    assert findings(tmp_path, VAL, [*TRAIN, *VAL[:70]], marked=False)


@pytest.mark.parametrize(
    ("shards", "tokenizer"), [("sp1024", "tokenizers/fineweb_1024_bpe.model"), ("scylla", "scylla/candidate.vocab")]
)
def test_real_shards_raise_no_alarm_until_their_validation_text_is_copied(reference_data, tmp_path, shards, tokenizer):
    val, text = (
        gpt.read_shard(reference_data / f"shards/{shards}/fineweb_{kind}_000000.bin") for kind in ("val", "train")
    )
    settings = {"TOKENIZER_PATH": reference_data / tokenizer}
    assert not findings(tmp_path, [val], [text], **settings)
    assert findings(tmp_path, [val], [text[:5000], val[: len(val) // 3], text[5000:]], **settings)


@pytest.mark.parametrize("processes", [1, 2])
def test_what_is_found_stays_in_the_result(dataset, tmp_path, processes):
    data = shutil.copytree(dataset, tmp_path / "data")
    shutil.copy(data / "fineweb_val_000000.bin", data / "fineweb_train_000003.bin")
    if processes == 1:
        assert train(dataset, tmp_path, RUN_ID="clean", ITERATIONS=1)["overlaps"] == []
        train(data, tmp_path, ITERATIONS=1)
    else:
        assert run_script(tiny_env(DATA_PATH=data, OUT_DIR=tmp_path, ITERATIONS=1), processes).returncode == 0
    result = read_result(tmp_path / "run")
    assert (
        result["overlaps"][0].startswith("fineweb_train_000003.bin holds") and "is no record" in result["warnings"][0]
    )


@pytest.mark.parametrize(("name", "processes"), [("fineweb_val_000000 (1).bin", 1), ("fineweb_val_000001.bin", 2)])
def test_a_copy_of_a_validation_shard_is_refused(dataset, tmp_path, name, processes):
    data = shutil.copytree(dataset, tmp_path / "data")
    shutil.copy(data / "fineweb_val_000000.bin", data / name)
    done = run_script(tiny_env(DATA_PATH=data, OUT_DIR=tmp_path), processes)
    assert done.returncode and "is a copy of fineweb_val_000000" in done.stderr and not (tmp_path / "run").exists()
