import shutil
import subprocess
from argparse import Namespace
from itertools import takewhile
from pathlib import Path

import pytest
import sentencepiece
import torch
from entries import golf, refusal
from real_runs import copy_of_runs, edit
from support import process_env, random_model, tiny_config

import train_gpt as gpt
from golf.data.tokenizers.decode import decoder_for
from golf.sample import choose, generate, opening_ids


@pytest.fixture
def run(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_of_runs(dataset, tmp_path / "runs") / "tiny_seed1"


def sample(capfd, *words):
    status, out, _ = golf(capfd, "sample", "--tokens", 12, *words)
    assert status == 0
    return out


def test_greedy_text_is_the_models_likeliest_continuation(run, dataset, capfd):
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=str(dataset / "tokenizer.model"))
    model, ids = gpt.load_model(run / "model.bin")[0], tokenizer.encode("The café returns", add_bos=True)
    for _ in range(12):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    document = tokenizer.decode(list(takewhile(lambda token: token != tokenizer.bos_id(), ids[1:])))
    shown = "".join(letter if letter.isprintable() or letter in "\t\n" else "\ufffd" for letter in document)
    assert sample(capfd, run, "--prompt", "The café returns", "--temperature", 0) == shown + "\n"


def test_each_switch_changes_the_text(run, capfd):
    plain = sample(capfd, run)
    assert sample(capfd, run / "model.bin") == plain and plain.startswith(sample(capfd, run, "--tokens", 4)[:-1])
    switches = [["--seed", 1], ["--temperature", 0.1], ["--top-k", 2], ["--tokens", 4], ["--prompt", "A"]]
    assert all(sample(capfd, run, *switch) != plain for switch in switches)
    assert sample(capfd, run / "weights.pt", "--top-k", 1) == sample(capfd, run / "weights.pt", "--temperature", 0)


def test_draws_follow_the_tempered_distribution_of_the_top_k():
    logits, generator = torch.tensor([1.0, 4.0, 2.0, 0.5]).log(), torch.Generator().manual_seed(0)
    draws = torch.tensor([choose(logits, 0.5, 3, generator) for _ in range(3000)])
    assert (draws.bincount(minlength=4) / 3000).tolist() == pytest.approx([1 / 21, 16 / 21, 4 / 21, 0], abs=0.02)


def test_text_can_outgrow_the_context_and_ends_at_a_document_marker():
    model, args = (
        random_model(tiny_config(EVAL_SEQ_LEN=4, EVAL_STRIDE=4)),
        Namespace(seed=0, tokens=6, temperature=0, top_k=0),
    )
    ids = generate(model, gpt.softcap, [5] * 100, args)  # Longer than the rotary table.
    assert len(ids) == 106
    model.bos_id = ids[100]
    assert generate(model, gpt.softcap, [5] * 100, args) == [5] * 100


def test_the_tokenizer_is_found_by_its_hash(run, dataset, capfd):
    text, alone = sample(capfd, run), shutil.copy(run / "model.bin", "alone.bin")
    assert "could not find the tokenizer" in refusal(capfd, "sample", alone)
    assert "is not the tokenizer" in refusal(capfd, "sample", alone, "--tokenizer", alone)
    assert sample(capfd, alone, "--tokenizer", dataset / "tokenizer.model") == text
    shutil.copytree(dataset, Path("data/datasets/any"))
    assert sample(capfd, alone) == text


# A fork whose model has one more tensor.
FORK = """
_init = GPT.__init__


def _init_with_gain(self, *args, **options):
    _init(self, *args, **options)
    self.fork_gain = torch.nn.Parameter(torch.ones(3))


GPT.__init__ = _init_with_gain
"""
# A fork that prefers the least likely tokens. It has only the two public names, so it is quick to pack.
SMALL_FORK = """
import train_gpt

__all__ = ["load_model", "softcap"]


def load_model(path):
    return train_gpt.load_model(path)


def softcap(logits, cap):
    return -logits
"""


def test_a_forks_model_opens_with_the_command_that_the_error_gives(run, capfd):
    text = sample(capfd, run / "weights.pt", "--prompt", "It's a")
    saved = gpt.load_state(run / "weights.pt", "golf-weights")
    saved["weights"]["fork_gain"] = torch.ones(3)
    gpt.save_state(run / "weights.pt", "golf-weights", saved)
    edit(run / "train_gpt.py", '\nif __name__ == "__main__":', f'{FORK}\nif __name__ == "__main__":')
    error = refusal(capfd, "sample", run / "weights.pt", "--tokens", 12, "--prompt", "It's a")
    command = error.partition("run: ")[2]
    assert command.endswith(f"--script {run / 'train_gpt.py'}\n") and "damaged" not in error
    done = subprocess.run(command, shell=True, env=process_env({}), capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, text, "")


def test_a_script_that_was_not_named_is_warned_of_and_never_run(run, capfd):
    status, text, warning = golf(capfd, "sample", run, "--tokens", 12)
    assert (status, warning) == (0, "")
    (run / "train_gpt.py").write_text("open('ran', 'w')\n")
    status, again, warning = golf(capfd, "sample", run, "--tokens", 12)
    assert (status, again) == (0, text) and not Path("ran").exists()
    assert warning.startswith("warning: ") and warning.endswith(f"--script {run / 'train_gpt.py'}\n")


@pytest.mark.parametrize("keeps_its_source", [True, False])
def test_a_packed_script_differs_only_if_its_program_does(run, capfd, monkeypatch, keeps_its_source):
    own = Path("own.py")  # A small one, which is quick to pack.
    own.write_text(SMALL_FORK)
    monkeypatch.setattr(gpt, "__file__", str(own))
    assert golf(capfd, "pack", own, "--out", run / "train_gpt.py")[0] == 0
    if not keeps_its_source:
        (run / "train_gpt.source.py").unlink()
    assert golf(capfd, "sample", run, "--tokens", 1)[::2] == (0, "")
    edit(own, "-logits", "logits")
    assert "differs from golf's train_gpt.py" in golf(capfd, "sample", run, "--tokens", 1)[2]


def test_the_named_scripts_softcap_is_used_whether_readable_or_packed(run, capfd):
    Path("fork.py").write_text(SMALL_FORK)
    assert golf(capfd, "pack", "fork.py", "--out", "packed.py")[0] == 0
    assert (
        sample(capfd, run, "--script", "fork.py") == sample(capfd, run, "--script", "packed.py") != sample(capfd, run)
    )


def test_bad_input(run, capfd):
    assert "not a model.bin" in refusal(capfd, "sample", run / "result.json")
    assert "--temperature is nan" in refusal(capfd, "sample", run, "--temperature", "nan")
    assert "nowhere.py: No such file" in refusal(capfd, "sample", run, "--script", "nowhere.py")
    Path("empty.py").touch()
    assert "has no load_model and softcap" in refusal(capfd, "sample", run, "--script", "empty.py")
    assert "not a model.bin" in refusal(capfd, "sample", run / "result.json", "--script", run / "train_gpt.py")
    assert "--top-k is -1" in refusal(capfd, "sample", run, "--top-k", -1)


@pytest.mark.parametrize("fuse", [0, 1])
def test_a_caseops_prompt_is_spelt_as_the_model_was_trained(reference_data, fuse):
    path = next((reference_data / "tokenizers").glob("*caseops*.model"))
    decoder, model = decoder_for(path), gpt.GPT(tiny_config(VOCAB_SIZE=8192, FUSE_CASE_TOKENS=fuse), bos_id=1)
    ids = opening_ids("We met NASA in Paris", path, decoder, model)
    assert decoder(ids) == b"We met NASA in Paris" and sum(8 <= token <= 10 for token in ids) == 2 * fuse


def test_a_vocabulary_without_a_marker_starts_from_a_line_end(reference_data):
    path = reference_data / "scylla" / "candidate.vocab"
    decoder = decoder_for(path)
    assert decoder(opening_ids("", path, decoder, gpt.GPT(tiny_config(VOCAB_SIZE=998)))) == b"\n"
