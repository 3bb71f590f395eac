"""Shards and a tokenizer that do not belong together are refused before the clock, by the trainer and by the audit."""

import io
import itertools
import json
import lzma
import shutil

import numpy as np
import pytest
import sentencepiece
from support import VOCAB, documents, tiny_config, tiny_env, write_shard

import train_gpt as gpt
from golf import cli


def write_tokenizer(path, texts, model_type="bpe"):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, vocab_size=VOCAB + 100, model_type=model_type,
        byte_fallback=True, add_dummy_prefix=False, pad_id=0, bos_id=1, eos_id=2, unk_id=3, minloglevel=2,
        num_threads=1,
    )  # fmt: skip
    path.write_bytes(model.getvalue())
    return path


def encode(tokenizer, texts):
    return np.concatenate(sentencepiece.SentencePieceProcessor(model_file=str(tokenizer)).encode(texts, add_bos=True))


def write_set(folder, val, train):
    folder.mkdir()
    write_shard(folder / "fineweb_val_000000.bin", val)
    write_shard(folder / "fineweb_train_000000.bin", train)
    return folder


def outcome(folder, tokenizer, **settings):
    """What the trainer makes of a pair."""
    log = gpt.Log(silent=True)
    try:
        gpt.Dataset(tiny_config(DATA_PATH=folder, TOKENIZER_PATH=tokenizer, VOCAB_SIZE=0, **settings), log)
    except gpt.UserError:
        return "refused"
    return "warned" if log.cautions else "passed"


def audit(folder, tokenizer, *options):
    return cli.main(["data", "audit", str(folder), "--tokenizer", str(tokenizer), "--workers", "1", *options])


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """Of one size, and the first two from nearly the same text."""
    folder = tmp_path_factory.mktemp("tokenizers")
    texts = documents()
    return [
        write_tokenizer(folder / "a.model", texts[:300]),
        write_tokenizer(folder / "b.model", texts[30:330]),
        write_tokenizer(folder / "c.model", texts[:300], "unigram"),
    ]


@pytest.mark.parametrize(("writer", "reader"), list(itertools.product(range(3), repeat=2)))
def test_only_the_tokenizer_that_wrote_the_shards_passes(tokenizers, tmp_path, capsys, writer, reader):
    parts = (encode(tokenizers[writer], texts) for texts in (documents()[:100], documents()[100:]))
    folder = write_set(tmp_path / "set", *parts)
    assert outcome(folder, tokenizers[reader]) == ("passed" if writer == reader else "refused")
    audit(folder, tokenizers[reader], "--json")  # Some Pythons' docstrings repeat, which is a leak and so a fault.
    status = json.loads(capsys.readouterr().out)["checks"]["tokenizer"]["status"]
    assert status == ("ok" if writer == reader else "FAULT")


def test_training_shards_of_another_tokenizer_are_refused_unless_trusted(tokenizers, tmp_path, capsys):
    ours, theirs, _ = tokenizers
    folder = write_set(tmp_path / "set", encode(ours, documents()[:100]), encode(theirs, documents()[100:]))
    assert gpt.main(tiny_env(DATA_PATH=folder, TOKENIZER_PATH=ours, OUT_DIR=tmp_path / "logs")) == 2
    assert "did not write the shards" in (error := capsys.readouterr().err) and "in the training shards" in error
    assert outcome(folder, ours, TRUST_TOKENIZER=1) == "warned"


def test_too_little_text_or_random_ids_get_a_warning(tokenizers, tmp_path):
    short = encode(tokenizers[0], documents()[:1])[:40]
    noise = np.random.default_rng(0).integers(VOCAB + 100, size=50_000)
    for name, tokens in (("short", short), ("noise", noise)):
        assert outcome(write_set(tmp_path / name, tokens, tokens), tokenizers[0]) == "warned"


def test_a_hosted_set_must_give_its_known_bytes_and_have_its_own_tokenizer(tokenizers, monkeypatch):
    ours, theirs, unknown = map(gpt.load_tokenizer, tokenizers)
    val = encode(tokenizers[0], documents()[:100])
    hosted = {len(val): ("a.model", ours.sha256[:16]), 5: ("b.model", theirs.sha256[:16])}
    monkeypatch.setattr(gpt, "HOSTED_VALIDATION", hosted)
    monkeypatch.setattr(gpt, "HOSTED_BYTES", sum(map(len, documents()[:100])))
    assert [gpt.judge_hosted(tokenizer, val).verdict for tokenizer in (ours, theirs, unknown)] == ["ok", *["wrong"] * 2]
    assert gpt.judge_hosted(gpt.replace(ours, sha256="saved again"), val) is None  # The sample decides.
    assert gpt.judge_hosted(ours, val[:-1]) is None


def test_a_tokenizer_json_is_named_as_unsupported(dataset, tmp_path, capsys):
    (path := tmp_path / "tokenizer.json").write_text('{"version": "1.0", "model": {"type": "BPE"}}')
    assert gpt.main(tiny_env(DATA_PATH=dataset, TOKENIZER_PATH=path, OUT_DIR=tmp_path)) == 2
    assert "not supported" in (error := capsys.readouterr().err) and "damaged" not in error


def real_shards(reference_data, folder):
    """By the tokenizer that wrote them, plain shards with no manifest."""
    found = {}
    for name, source in (("fineweb_1024_bpe.model", "sp1024"), ("candidate.vocab", "scylla")):
        found[name] = shutil.copytree(reference_data / "shards" / source, folder / source)
    with lzma.open(reference_data / "corpus/train.jsonl.xz") as lines:
        (corpus := folder / "corpus.jsonl").write_bytes(b"".join(itertools.islice(lines, 300)))
    for path in reference_data.glob("tokenizers/*8192*"):
        found[path.name] = out = folder / path.stem
        options = ["--out", out, "--tokenizer", path, "--val", reference_data / "corpus/val.jsonl.xz", "--workers", 1]
        assert cli.main(["data", "build", str(corpus), *map(str, options)]) == 0
        (out / "manifest.json").unlink()
    vectors = map(json.loads, (reference_data / "scylla/vectors.jsonl").read_text().splitlines())
    ids = [[1253, *vector["ids"]] for vector in vectors if vector["vocab"] == "scylla.vocab"]
    found["scylla.vocab"] = write_set(folder / "vectors", np.concatenate(ids), [1253, 1121, 1122])
    return found


def test_every_pairing_of_the_real_shards_and_tokenizers(reference_data, tmp_path):
    tokenizers = [*reference_data.glob("tokenizers/*.model"), *reference_data.glob("scylla/*.vocab")]
    shards = real_shards(reference_data, tmp_path)
    assert len(tokenizers) == len(shards) == 5
    for (writer, folder), tokenizer in itertools.product(shards.items(), tokenizers):
        sound = writer == tokenizer.name
        assert outcome(folder, tokenizer) == ("passed" if sound else "refused"), (writer, tokenizer.name)
        assert audit(folder, tokenizer) == (not sound), (writer, tokenizer.name)
    known = {sha256 for _, sha256 in gpt.HOSTED_VALIDATION.values()} - {""}
    assert known == {gpt.load_tokenizer(path).sha256[:16] for path in tokenizers if path.suffix == ".model"}
