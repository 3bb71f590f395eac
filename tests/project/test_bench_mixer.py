"""`golf bench mixer` measures what a run scores, and a Hugging Face model as its own library does."""

import json
import math

import numpy as np
import pytest
import torch
from support import FRONTIER, documents, train

from golf import cli
from golf.bench.mixer import ratio_and_error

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


def test_on_a_model_of_ours_it_gives_the_two_scores_of_a_run(bench, dataset, tmp_path):
    lora = {"TTT_ENABLED": 1, "TTT_LORA_RANK": 4, "TTT_CHUNK_SIZE": 32, "COMPUTE_DTYPE": "float32"}
    result = train(dataset, tmp_path, **FRONTIER | KNOBS | lora, MIXER_ENABLED=1, ITERATIONS=4, EXPORT="int6")
    report = bench(tmp_path / "run", "--data", dataset, **lora)
    model, _, mixer = report["rows"]
    assert (model["bpb"], mixer["bpb"]) == pytest.approx((result["unmixed_bpb"], result["val_bpb"]), abs=1e-4)
    assert (report["targets"], report["bytes"]) == (result["val_tokens"], result["val_bytes"])
    assert "would never learn" in bench(tmp_path / "run/model.bin", "--data", dataset, "--documents", 1, status=2)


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


def test_the_standard_error_is_that_of_resampling_documents():
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(7, 0.7, 400)
    nats = sizes * rng.normal(1, 0.2, 400)
    draws = rng.integers(400, size=(2000, 400))
    resampled = nats[draws].sum(1) / sizes[draws].sum(1) / math.log(2)
    assert ratio_and_error(nats, sizes) == pytest.approx((resampled.mean(), resampled.std()), rel=0.06)
