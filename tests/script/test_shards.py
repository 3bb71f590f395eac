"""The Data section: checks at launch, bytes per target, the loader and the batch plan."""

import hashlib
import io
import itertools
import json
import shutil

import numpy as np
import pytest
import sentencepiece
from support import VOCAB, documents, tiny_config, write_shard

import train_gpt as gpt


def open_data(folder, log=None, **settings):
    return gpt.Dataset(tiny_config(DATA_PATH=folder, **settings), log or gpt.Log(silent=True))


@pytest.fixture
def folder(dataset, tmp_path):
    return shutil.copytree(dataset, tmp_path / "data")


def test_bytes_are_the_length_of_the_text(dataset):
    assert open_data(dataset).val_bytes == sum(len(text.encode()) for text in documents()[:12])


@pytest.mark.parametrize("text", ["a b", "the  word", "naïve 中文 😀 x"])
def test_spaces_and_fallback_bytes_count_once(dataset, text):
    model = sentencepiece.SentencePieceProcessor(model_file=str(dataset / "tokenizer.model"))
    ids = model.encode(text, add_bos=True)
    counted = gpt.load_tokenizer(dataset / "tokenizer.model").target_bytes(np.array(ids)).sum()
    assert counted == len(model.decode(ids).encode())


def test_a_vocabulary_that_spells_a_space_in_bytes_is_refused(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["abc", "bca"] * 9), model_writer=model, vocab_size=264, model_type="bpe",
        byte_fallback=True, add_dummy_prefix=False, hard_vocab_limit=False, minloglevel=2,
    )  # fmt: skip
    (tmp_path / "t.model").write_bytes(model.getvalue())
    with pytest.raises(gpt.UserError, match="lone space"):
        gpt.load_tokenizer(tmp_path / "t.model")


@pytest.mark.parametrize(
    ("pieces", "text"),
    [
        ([b"C hello", b"W world"], " Hello WORLD"),
        ([b" a", b"D", b" b"], " ab"),  # The delete marker takes the next token's space.
        ([b" x", b"DC y", b".D", b"C z"], " xY.Z"),
        ([b" a", b"D", b"C", b" b"], " aB"),
    ],
)
def test_tokenmonster_markers_are_not_bytes(pieces, text):
    base, space, boundary = np.array([gpt.tokenmonster_row(piece, 2) for piece in [b".", *pieces]]).T
    tokenizer = gpt.Tokenizer("", "", base, space > 0, boundary > 0)
    assert tokenizer.target_bytes(np.arange(len(pieces) + 1)).sum() == len(text)


def test_tokenmonster_bytes_match_the_real_decoder(reference_data):
    lines = (reference_data / "scylla/vectors.jsonl").read_text().split("\n")
    tokenizers = {
        name: gpt.load_tokenizer(reference_data / "scylla" / name) for name in ("candidate.vocab", "scylla.vocab")
    }
    vectors = [json.loads(line) for line in lines if line]
    assert len(vectors) == 120
    for vector in vectors:
        marked = tokenizers[vector["vocab"]].with_marker()
        assert marked.target_bytes(np.array([marked.bos_id, *vector["ids"]])).sum() == len(vector["decoded_hex"]) // 2


def test_the_overcounting_scylla_table_is_not_used(reference_data, capsys):
    vocab, meta = (reference_data / "scylla" / name for name in ("candidate.vocab", "candidate.meta.npz"))
    data = open_data(
        reference_data / "shards/scylla", gpt.Log(), TOKENIZER_PATH=vocab, TOKENIZER_META_PATH=meta, VOCAB_SIZE=998
    )
    assert data.val_bytes == 569_752
    assert "TOKENIZER_META_PATH is not used" in capsys.readouterr().out


def test_the_marker_past_a_tokenmonster_vocabulary_is_recognised(reference_data, tmp_path):
    write_shard(tmp_path / "fineweb_val_000000.bin", [1253, 1024 + ord("a"), 1253, 1024 + ord("b")])
    data = open_data(tmp_path, gpt.Log(), TOKENIZER_PATH=reference_data / "scylla/scylla.vocab", VOCAB_SIZE=1254)
    assert (data.tokenizer.bos_id, data.val_bytes) == (1253, 2)


def test_a_cut_tokenmonster_vocabulary_is_refused(reference_data, tmp_path):
    raw = (reference_data / "scylla/candidate.vocab").read_bytes()
    for size in [0, *np.random.default_rng(0).integers(len(raw), size=30)]:
        (tmp_path / "cut.vocab").write_bytes(raw[:size])
        with pytest.raises(gpt.UserError, match=r"cut\.vocab"):
            gpt.load_tokenizer(tmp_path / "cut.vocab")


def shard_of(folder):
    return folder / "fineweb_train_000001.bin"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: shard_of(d).write_bytes(b""), "000001.bin is empty"),
        (lambda d: shard_of(d).write_bytes(shard_of(d).read_bytes()[:-1]), "000001.bin is cut"),
        (lambda d: shard_of(d).write_bytes(b"<html>" * 500), "000001.bin does not have a shard's header"),
        (lambda d: write_shard(shard_of(d), []), "000001.bin holds no tokens"),
        (lambda d: write_shard(shard_of(d), [5] * 9000 + [VOCAB]), f"000001.bin holds token id {VOCAB}"),
        (lambda d: (d / "fineweb_val_000000.bin").unlink(), "no fineweb_val"),
        (lambda d: (d / "tokenizer.model").unlink(), "TOKENIZER_PATH"),
        (lambda d: (d / "tokenizer.model").write_text("junk"), "tokenizer.model is damaged"),
        (lambda d: (d / "INCOMPLETE").touch(), "unfinished"),
        (lambda d: (d / "manifest.json").write_text("{"), "manifest.json is damaged"),
        (lambda d: write_shard(d / "fineweb_val_bytes_000000.bin", [1, 2]), "does not match the validation"),
        (shutil.rmtree, "no data at"),
    ],
)
def test_bad_data_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(gpt.UserError, match=message):
        open_data(folder)


def test_shards_of_a_smaller_vocabulary_are_refused(folder):
    write_shard(folder / "fineweb_val_000000.bin", np.arange(200_000) % (VOCAB // 4))
    with pytest.raises(gpt.UserError, match="never uses the upper half"):
        open_data(folder)


def test_the_wrong_vocab_size_is_named(dataset):
    with pytest.raises(gpt.UserError, match="VOCAB_SIZE=1024"):
        open_data(dataset, VOCAB_SIZE=1024)


def test_an_id_that_the_sample_missed_is_caught_on_reading(folder):
    write_shard(shard_of(folder), [5] * 3000 + [VOCAB] + [5] * 20000)
    loader = gpt.Loader(tiny_config(), open_data(folder))
    with pytest.raises(gpt.UserError, match="token id"):
        loader.take((0, 0), 1)


def test_a_sidecar_gives_the_bytes_and_is_not_read_as_tokens(folder):
    count = len(open_data(folder).val)
    write_shard(folder / "fineweb_val_bytes_000000.bin", np.ones(count))
    data = open_data(folder)
    assert (len(data.val), data.val_bytes) == (count, count - 1)


def manifest_of(folder):
    def entry(path):
        return {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}

    return {
        "format": "golf-dataset",
        "version": 1,
        "tokenizer": {"file": "tokenizer.model"} | entry(folder / "tokenizer.model"),
        "splits": {
            "val": {"documents": [0, 12], "source_bytes": open_data(folder).val_bytes},
            "train": {"documents": [12, 99]},
        },
        "shards": {path.name: entry(path) | {"tokens": gpt.shard_length(path)} for path in folder.glob("*.bin")},
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(version=2), "format version 2"),
        (lambda m: m["tokenizer"].update(sha256="0"), "was not built with"),
        (lambda m: m["splits"]["train"].update(documents=[11, 99]), "validation documents are in the training set"),
        (
            lambda m: m["splits"]["val"].update(source_bytes=int(m["splits"]["val"]["source_bytes"] / 1.002)),
            "bytes of text",
        ),
        (lambda m: m["shards"].pop("fineweb_train_000000.bin"), "000000.bin is missing, or is not what"),
        (lambda m: m["shards"].update(gone={"tokens": 5}), "gone is missing"),
        (lambda m: m["shards"]["fineweb_val_000000.bin"].update(sha256="0"), "differs from its manifest"),
    ],
)
def test_a_manifest_binds_the_data(folder, change, message):
    manifest = manifest_of(folder)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    assert open_data(folder).manifest
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(gpt.UserError, match=message):
        open_data(folder)


@pytest.mark.parametrize("seed", range(10))
def test_fusing_matches_a_scan_and_keeps_the_bytes(seed):
    rng = np.random.default_rng(seed)
    tokens, sizes, expected = rng.choice([4, 5, 6, 7, 20, 20, 30], 60), rng.integers(5, size=60), []
    for token in tokens:
        if expected and expected[-1] == 20 and token in (4, 5, 6):
            expected[-1] = token + 4
        else:
            expected.append(token)
    fused, fused_sizes = gpt.fuse_case_tokens(tokens, 20, sizes)
    assert fused.tolist() == expected == gpt.fuse_case_tokens(fused, 20)[0].tolist()
    assert (len(fused_sizes), fused_sizes.sum()) == (len(fused), sizes.sum())


def test_training_and_validation_tokens_are_fused_alike(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents()), model_writer=model, vocab_size=VOCAB, model_type="bpe", byte_fallback=True,
        pad_id=0, bos_id=1, eos_id=2, unk_id=3, user_defined_symbols=list(gpt.CASE_MARKERS), minloglevel=2,
    )  # fmt: skip
    (tmp_path / "t.model").write_bytes(model.getvalue())
    space = gpt.load_tokenizer(tmp_path / "t.model").space_id
    for split in ("train", "val"):
        write_shard(tmp_path / f"fineweb_{split}_000000.bin", [1, space, 4, 300, space, 6, 301, space, 302])
    write_shard(tmp_path / "fineweb_val_bytes_000000.bin", [0, 1, 0, 1, 1, 0, 1, 1, 1])
    data = open_data(tmp_path)
    assert data.training_tokens(data.train[0]).tolist() == data.val.tolist() == [1, 8, 300, 10, 301, space, 302]


def test_the_loader_fuses_caseops_data_unless_told_not_to(reference_data, tmp_path):
    tokenizer = next((reference_data / "tokenizers").glob("*caseops*"))
    ids = sentencepiece.SentencePieceProcessor(model_file=str(tokenizer)).encode("in \ue001paris", add_bos=True)
    for kind, values in (("train", ids), ("val", ids), ("val_bytes", [0, 2, 1, 0] + [1] * (len(ids) - 4))):
        write_shard(tmp_path / f"fineweb_{kind}_000000.bin", values)
    on, off = (open_data(tmp_path, TOKENIZER_PATH=tokenizer, VOCAB_SIZE=0, FUSE_CASE_TOKENS=x) for x in (1, 0))
    assert off.val.tolist() == ids and on.val_bytes == off.val_bytes
    assert on.val.tolist() == on.training_tokens(on.train[0]).tolist() == [*ids[:2], 8, *ids[4:]]


@pytest.fixture
def numbered(folder):
    """Five shards of 10 blocks of 64, each block naming itself in its first two tokens."""
    for shard in range(5):
        tokens = np.zeros(641, int)
        tokens[:-1:64], tokens[1::64] = shard, np.arange(10)
        write_shard(folder / f"fineweb_train_{shard:06d}.bin", tokens)
    return open_data(folder)


@pytest.mark.parametrize("together", [1, 2, 4, 9])
def test_no_block_repeats_before_all_were_used(numbered, together):
    blocks, _ = gpt.Loader(tiny_config(SHUFFLE_SHARDS=together), numbered).take((0, 0), 150)
    epochs = [[tuple(block[:2]) for block in epoch] for epoch in blocks.reshape(3, 50, 65)]
    assert all(sorted(epoch) == list(itertools.product(range(5), range(10))) for epoch in epochs)
    assert epochs[0] != epochs[1] != sorted(epochs[1])


def test_the_stream_depends_on_the_seed_alone_and_resumes_anywhere(numbered):
    whole, cursor = gpt.Loader(tiny_config(), numbered).take((0, 0), 120)[0], (0, 0)
    for at in range(0, 120, 10):
        blocks, cursor = gpt.Loader(tiny_config(), numbered).take(cursor, 10)
        assert (blocks == whole[at : at + 10]).all()
    assert (gpt.Loader(tiny_config(SEED=2), numbered).take((0, 0), 120)[0] != whole).any()


@pytest.mark.parametrize("layout", ["ranks", "balanced"])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 8, 16, 50])
def test_any_number_of_ranks_covers_the_same_sequences(layout, ranks):
    cfg = tiny_config(TRAIN_BATCH_TOKENS=2048, MIX_LAYOUT=layout, MICRO_BATCH_TOKENS=100)
    passes = [at for rank in range(ranks) for at in gpt.plan_microbatches(cfg, rank, ranks)]
    assert max(at.size for at in passes) <= 100
    expected = [(start, 32) for start in range(0, 1280, 32)] + [(start, 64) for start in range(1280, 2048, 64)]
    assert sorted((row[0], len(row)) for at in passes for row in at) == expected


def test_the_layouts_on_eight_gpus():
    def shapes(layout, attention="fa3"):
        env = {"MIX_LAYOUT": layout, "ATTENTION": attention, "MICRO_BATCH_TOKENS": "98304", "VOCAB_SIZE": "1024"}
        cfg = gpt.Config.from_env(env)
        return [[at.shape for at in gpt.plan_microbatches(cfg, rank, 8)] for rank in range(8)]

    assert shapes("ranks") == [[(48, 2048)]] * 5 + [[(16, 6144)]] * 3
    assert shapes("balanced") == [[(16, 6144)]] * 8
    assert shapes("balanced", "chunked") == [[(30, 2048), (6, 6144)]] * 8
