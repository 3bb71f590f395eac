"""`golf bench mixer` measures what a run scores, and a Hugging Face model as its own library does."""

import json
import math

import numpy as np
import pytest
import torch
from support import FRONTIER, documents, local_job, tiny_config, train

import train_gpt as gpt
from golf import cli
from golf.bench import mixer_recording
from golf.bench.mixer import ratio_and_error
from golf.bench.mixer_evidence import Recorder

KNOBS = {"MIXER_CANDIDATES": "16", "MIXER_WIDTH": "8", "MIXER_LEARN_AT": "100,400", "MIXER_STORE": "1"}


@pytest.fixture
def bench(monkeypatch, capsys):
    def call(*words, status=0, **settings):
        for name, value in (KNOBS | settings).items():
            monkeypatch.setenv(name, str(value))
        capsys.readouterr()
        assert cli.main(["bench", "mixer", *map(str, words), "--json"]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return call


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A random GPT-2 that reads bytes, in the folder that Hugging Face's library writes."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    folder = tmp_path_factory.mktemp("gpt2")
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|end|>"]
    reader = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    reader.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    reader.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=reader, eos_token="<|end|>")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"vocab_size": 257, "n_positions": 64, "n_embd": 8, "n_layer": 1, "n_head": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape, bos_token_id=256, eos_token_id=256)).eval()
    model.save_pretrained(folder)
    (folder / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents()[:30]))
    return folder, tokenizer, model


@pytest.mark.slow
def test_on_a_model_of_ours_it_gives_the_two_scores_of_a_run(bench, dataset, tmp_path):
    lora = {"TTT_ENABLED": 1, "TTT_LORA_RANK": 4, "TTT_CHUNK_SIZE": 32, "COMPUTE_DTYPE": "float32"}
    result = train(dataset, tmp_path, **FRONTIER | KNOBS | lora, MIXER_ENABLED=1, ITERATIONS=4, EXPORT="int6")
    report = bench(tmp_path / "run", "--data", dataset, **lora)
    model, _, mixer = report["rows"]
    assert (model["bpb"], mixer["bpb"]) == pytest.approx((result["unmixed_bpb"], result["val_bpb"]), abs=1e-4)
    assert (report["targets"], report["bytes"]) == (result["val_tokens"], result["val_bytes"])
    assert "would never learn" in bench(tmp_path / "run/model.bin", "--data", dataset, "--documents", 1, status=2)
    few = tmp_path / "run", "--data", dataset, "--documents", 3
    control = bench(*few, "--store", dataset / "fineweb_train_000000.bin", "--store-tokens", 500, **lora)["rows"][0]
    alone = bench(*few, **lora, MIXER_LEARN_AT=1)["rows"][0]
    assert control["bpb"] + control["gain_over_model"] == pytest.approx(alone["bpb"], abs=1e-4)


def test_on_a_hugging_face_model_counts_gain_what_calibration_cannot(bench, pretrained):
    folder, tokenizer, model = pretrained
    report = bench(folder, "--text", folder / "text.jsonl", "--length", 60, "--documents", 20)
    ids = torch.tensor([[256, *tokenizer(text[:60])["input_ids"]] for text in documents()[:20]])
    frozen, control, mixer = report["rows"]
    assert frozen["bpb"] == pytest.approx(model(ids, labels=ids).loss.item() / math.log(2), abs=1e-4)
    assert (report["documents"], report["targets"], report["bytes"]) == (20, 1200, 1200)
    assert mixer["gain_over_control"] == pytest.approx(control["bpb"] - mixer["bpb"], abs=1e-4)
    assert mixer["gain_over_control"] > 3 * mixer["error_over_control"] > 0


def test_bad_input_names_the_cause(bench, pretrained, tmp_path):
    folder, _, _ = pretrained
    text = folder / "text.jsonl"
    (tmp_path / "empty.txt").write_text("\n")
    assert "give --text FILE" in bench(folder, status=2)
    assert "Give --length 63" in bench(folder, "--text", text, status=2)
    assert "holds no text" in bench(folder, "--text", tmp_path / "empty.txt", status=2)
    assert "does not exist" in bench(folder, "--text", tmp_path / "absent.jsonl", status=2)
    assert "neither a model.bin nor" in bench(tmp_path, "--text", text, status=2)
    assert "is not a file" in bench(tmp_path / "model.bin", status=2)
    assert "reads shards" in bench(tmp_path / "model.bin", "--text", text, status=2)
    assert "Give --store" in bench(folder, "--text", text, "--cache", tmp_path, status=2)
    stored = folder, "--text", text, "--length", 9, "--store", text
    assert "Give two or more" in bench(*stored, "--documents", 1, status=2)
    assert "has only 300 tokens" in bench(*stored, "--store-tokens", 301, status=2)


def test_the_standard_error_is_that_of_resampling_documents():
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(7, 0.7, 400)
    nats = sizes * rng.normal(1, 0.2, 400)
    draws = rng.integers(400, size=(2000, 400))
    resampled = nats[draws].sum(1) / sizes[draws].sum(1) / math.log(2)
    assert ratio_and_error(nats, sizes) == pytest.approx((resampled.mean(), resampled.std()), rel=0.06)


def test_the_recorded_evidence_is_what_a_mixer_sees_at_the_end_of_the_whole_stream():
    rng = np.random.default_rng(0)
    stream = rng.choice(np.arange(2, 400), 1500, p=(zipf := 1 / np.arange(1, 399)) / zipf.sum())
    stream[[0, 300, 800, 1400, 1430, 1499]] = 1
    job = local_job(tiny_config(VOCAB_SIZE=400, MIXER_ENABLED=1, MIXER_STORE=1, MIXER_CANDIDATES=12))
    log_p = torch.from_numpy(rng.normal(size=(99, 400))).float().log_softmax(1)
    tokens = stream[1400:]
    recorder = Recorder(job, tokens, gpt.document_edges(tokens, 1), {300: stream[:300], 1400: stream[:1400]})
    for positions in np.split(np.arange(99), [20, 57]):
        recorder.correct(log_p[positions], positions)
    for size, tables in recorder.observed.items():
        whole = np.r_[stream[:size], tokens]
        alike = gpt.with_knobs(job, mixer_store=size > 0)
        mixer = gpt.Mixer(alike, whole[:-1], gpt.document_edges(whole, 1))
        candidates, evidence = mixer.observe(log_p, size + np.arange(99))
        ours, theirs = ((torch.arange(99)[:, None], ids.argsort()) for ids in (tables.candidates, candidates))
        assert tables.candidates[ours].tolist() == candidates[theirs].tolist()
        assert torch.equal(tables.log_p, log_p.gather(1, tables.candidates.long()))
        torch.testing.assert_close(tables.features[ours].float(), evidence.features[theirs], atol=1e-3, rtol=1e-3)
        torch.testing.assert_close(tables.context.float(), evidence.context, atol=1e-3, rtol=1e-3)


def write_texts(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_only_a_store_that_reaches_the_text_gains_and_the_cache_spares_the_model(
    bench, pretrained, tmp_path, monkeypatch
):
    """Random letters: 10 texts, whose copies are at the end of the store."""
    folder, tokenizer, model = pretrained
    texts = ["".join(row) for row in np.random.default_rng(0).choice(list("abcdefghijklmnop"), (30, 39))]
    store = write_texts(tmp_path / "store.jsonl", texts[10:] + texts[:10])
    text = write_texts(tmp_path / "text.jsonl", texts[:10])
    words = folder, "--text", text, "--store", store, "--length", 60, "--store-tokens", 790, 1200
    words += "--cache", tmp_path / "cache"
    report = bench(*words, MIXER_LR=0.2)
    control, small, stale, fresh = report["rows"]
    sizes = [(row["store"], row["learned_at"]) for row in report["rows"]]
    assert sizes == [(0, 0), (800, 800), (1200, 800), (1200, 1200)]
    ids = torch.tensor([[256, *tokenizer(text)["input_ids"]] for text in texts[:10]])
    plain = model(ids, labels=ids).loss.item() / math.log(2)
    assert control["bpb"] + control["gain_over_model"] == pytest.approx(plain, abs=1e-4)
    assert min(control["bpb"], small["bpb"]) > 4 > 2 + fresh["bpb"]  # A letter has 4 bits.
    assert fresh["gain_over_stopping"] == pytest.approx(stale["bpb"] - fresh["bpb"], abs=1e-4)
    assert (report["documents"], report["targets"], report["bytes"]) == (10, 390, 390)

    with monkeypatch.context() as patch:
        patch.delattr(mixer_recording, "load_subject")
        assert bench(*words, MIXER_LR=0.2)["rows"] == report["rows"]
        assert bench(*words, MIXER_LR=0.01)["rows"] != report["rows"]
    (kept,) = (tmp_path / "cache").iterdir()
    kept.write_bytes(kept.read_bytes()[:100])
    assert "Delete it" in bench(*words, status=2)
    write_texts(text, texts[10:13])
    assert bench(*words)["documents"] == 3
