import io
import os
import re
import shlex
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from other_scripts import CHECKPOINTS, OWN_LOSSES, RECORD, STARTER, checkpoint, record_log, their_losses
from support import ROOT, VOCAB, read_result

import train_gpt as gpt
from golf import cli
from golf.importer import logged

RELEASED = ROOT / "tests/script/golden/released/frontier"
TOKENS = torch.randint(4, VOCAB, (41,), generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor(17), 1)


@pytest.fixture(autouse=True)
def elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(dataset, capsys):
    """Import what is saved. Returns the exit status and all that was printed."""

    def run(saved, *words, log=None):
        if isinstance(saved, bytes):
            Path("final_model.pt").write_bytes(saved)
        else:
            torch.save(saved, "final_model.pt")
        if log is not None:
            Path("train.log").write_text(log)
            words = (*words, "--log", "train.log")
        status = cli.main(["import", "final_model.pt", "--out", "weights.pt", f"DATA_PATH={dataset}", *words])
        return status, "".join(capsys.readouterr())

    return run


def our_losses(tokens=TOKENS, path="weights.pt"):
    model, _ = gpt.load_model(path)
    with torch.no_grad():
        return gpt.cross_entropy(model(tokens[None, :-1]), tokens[None, 1:], model.cfg.logit_softcap)[0].double()


def assert_same_model(state, how):
    torch.testing.assert_close(our_losses(), their_losses(state, TOKENS, how), atol=2e-5, rtol=0)


def listed_as(source, printed):
    return next(line.split()[len(source.split()) :] for line in printed.splitlines() if line.startswith(source + ":"))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) / 4


def caps(positive, negative):
    return {"softcap_pos": torch.tensor(positive), "softcap_neg": torch.tensor(negative)}


def without(state, *parts):
    return {name: tensor for name, tensor in state.items() if not any(part in name for part in parts)}


@pytest.mark.parametrize("name", OWN_LOSSES)
def test_the_loss_is_the_scripts_own(name, reference_data):
    words, nats = OWN_LOSSES[name]
    tokenizer = f"TOKENIZER_PATH={reference_data / 'tokenizers/fineweb_1024_bpe.model'}"
    assert cli.main(["import", str(CHECKPOINTS / f"{name}.pt"), "--out", "weights.pt", tokenizer, *words]) == 0
    shard = np.fromfile(reference_data / "shards/sp1024/fineweb_val_000000.bin", "<u2", count=129, offset=1024)
    tokens = torch.from_numpy(shard.astype(np.int64))
    assert our_losses(tokens).mean().item() == pytest.approx(nats, abs=1e-5)
    state = torch.load(CHECKPOINTS / f"{name}.pt", weights_only=True)
    how = STARTER if name == "starter" else RECORD | {"rotated": 8}
    assert their_losses(state, tokens, how).mean().item() == pytest.approx(nats, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "added", "words", "how"),
    [
        ("starter", {}, "RECIPE=baseline NUM_LAYERS=3 MLP_MULT=2", STARTER),
        ("starter", {"lm_head.weight": noise(VOCAB, 32)}, "LEAKY_SLOPE=0.3", STARTER | {"slope": 0.3}),
        ("record", caps(30.0, 30.0), "", RECORD),
        ("record", caps(4.00001, 3.99999), "", RECORD | {"cap": 4}),
        ("record", {}, "PARALLEL_START_LAYER=0", RECORD | {"parallel_from": None}),
        ("record", {}, "PARALLEL_START_LAYER=11", RECORD | {"parallel_from": None}),
        ("record", {"skip_weights": noise(5, 32), "skip_gates": noise(5, 32)}, "", RECORD | {"route": range(11)}),
    ],
)
def test_each_target_has_the_loss_that_its_script_gives(name, added, words, how, run):
    state = checkpoint(name) | added
    assert run(state, *words.split())[0] == 0
    assert_same_model(state, how)


def test_the_dense_gate_of_the_records_forerunners_is_a_wide_sparse_one(run):
    state = without(checkpoint("record"), "smear") | {f"blocks.{i}.attn.attn_gate_w": noise(2, 32) for i in range(11)}
    log = record_log(gated_attn_enabled=True, sparse_attn_gate_enabled=False, sparse_attn_gate_scale=3, gate_window=12)
    for text in (None, log):
        status, printed = run(state, "--overwrite", log=text)
        assert status == 0 and "warning" not in printed
        assert_same_model(state, RECORD | {"gate_scale": 1})


def test_an_mlp_keeps_a_width_that_is_no_round_multiple(run):
    sizes = {32: 22, 16: 22, 64: 30}  # 30 / 22 * 22 is just under 30.
    state = {name: noise(*(sizes.get(n, n) for n in tensor.shape)) for name, tensor in checkpoint("starter").items()}
    state |= {f"blocks.{i}.attn.q_gain": noise(1) for i in range(3)}
    assert run(state)[0] == 0
    assert_same_model(state, STARTER | {"rotated": 22})


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {f"module._orig_mod.{name}": tensor for name, tensor in state.items()},
        lambda state: {name.replace(".attn", "._orig_mod.attn"): tensor.half() for name, tensor in state.items()},
        lambda state: {"step": 9, "model": state, "optimizer": {"state": {0: torch.zeros(1)}}},
        lambda state: state | {"lm_head.weight": state["tok_emb.weight"]},
    ],
)
def test_wrappers_make_no_difference(wrap, run):
    state = {name: tensor.half().float() for name, tensor in checkpoint("starter").items()}
    status, printed = run(wrap(state))
    assert status == 0 and "TIE_EMBEDDINGS=1" in listed_as("from the tensors", printed)
    assert_same_model(state, STARTER)


def test_the_log_supplies_settings_and_a_word_outranks_the_environment_and_the_log(run, monkeypatch):
    monkeypatch.setenv("ROPE_DIMS", "2")
    monkeypatch.setenv("XSA_LAST_N", "3")
    loop = {"num_loops": 3, "loop_start": 1, "loop_end": 2, "parallel_start_layer": 7}
    log = record_log(**loop, rope_dims=8, rope_base=500.0, ln_scale=False, sparse_attn_gate_scale=1.0, eval_seq_len=96)
    status, printed = run(checkpoint("record"), "ROPE_DIMS=4", log=log)
    assert status == 0 and "warning" not in printed and "1.0611 bits per byte" in printed
    assert sorted(listed_as("given", printed)) == ["ROPE_DIMS=4", "XSA_LAST_N=3"]
    assert {"EVAL_SEQ_LEN=96", "LOOP_END=2"} < set(listed_as("from the log", printed))
    assert listed_as("assumed", printed) == [
        "NEGATIVE_SLOPE=0.5",
        "LOGIT_SOFTCAP=30.0",
        "DOC_MASK=1",
        "TRAIN_SEQ_LEN=2048",
    ]
    how = {"route": [0, *[1, 2] * 4, *range(3, 11)], "parallel_from": 7, "rotated": 4, "base": 500, "xsa_from": 8}
    assert_same_model(checkpoint("record"), RECORD | how | {"depth_scaled": False, "gate_scale": 1})


def test_what_is_saved_does_not_follow_our_recipes(run, monkeypatch):
    run(checkpoint("record"))
    before = gpt.read_model(Path("weights.pt"))["config"]
    monkeypatch.setitem(gpt.RECIPES, "frontier", gpt.RECIPES["contender"])
    assert run(checkpoint("record"), "--overwrite")[0] == 0
    assert gpt.read_model(Path("weights.pt"))["config"] == before
    assert not before["fuse_case_tokens"]


def test_an_import_gets_the_export_of_todays_recipe(run):
    run(checkpoint("record"))
    cfg = gpt.load_model("weights.pt")[0].cfg
    assert cfg.table_extra_bits == gpt.Config.from_env({"RECIPE": "frontier"}).table_extra_bits > 0


@pytest.mark.parametrize(
    ("added", "words", "log", "warning"),
    [
        ({}, [], record_log(model_dim=512), "MODEL_DIM=512 (it has 32)"),
        ({}, [], record_log(model_params=5), "5 parameters (it has"),
        ({}, [], record_log(key_offset=True, paired_heads=False), "may change the model: KEY_OFFSET=1\n"),
        (caps(30.0, 20.0), ["LOGIT_SOFTCAP=30"], None, "the losses are not its script's"),
    ],
)
def test_a_doubt_is_a_warning(added, words, log, warning, run):
    status, printed = run(checkpoint("record") | added, *words, log=log)
    assert status == 0 and warning in printed.partition("warning: ")[2]
    assert_same_model(checkpoint("record"), RECORD)


def artifact():
    buffer = io.BytesIO()
    torch.save({"__quant_format__": "int8_clean_per_row_v1", "quantized": {}}, buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s | {"blocks.3.attn.xsa_alpha": noise(2)}, "holds blocks.3.attn.xsa_alpha, for which there is no"),
        (lambda s: without(s, "blocks.0.attn.q_gain"), "lacks blocks.0.attn.q_gain."),
        (lambda s: without(s, "kv_bank"), "lacks kv_bank."),
        (lambda s: without(s, "smear_lambda"), "lacks smear_lambda."),
        (lambda s: s | {"blocks.0.attn_scale": noise(31)}, "model: blocks.0.attn_scale is [31], not [32]."),
        (lambda s: s | {"qo_bank": s["qo_bank"][1:]}, "qo_bank is [21, 32, 32], not [22, 32, 32]"),
        (lambda s: s | {"tok_emb.weight": noise(32)}, "tok_emb.weight has the shape [32]"),
        (lambda s: s | {"kv_bank": noise(22, 12, 32)}, "do not fit queries of 32 dims and keys of 12"),
        (lambda s: s | {"skip_gates": s["skip_gates"] / 0}, "NaN or infinity in skip_gates."),
        (lambda s: s | {"kv_bank": s["kv_bank"].to(torch.int8)}, "kv_bank is not a tensor of floats"),
        (lambda s: s | {"module.kv_bank": s["kv_bank"]}, "holds kv_bank twice"),
        (lambda s: s | caps(30.0, 20.0), "softcap_pos 30 and softcap_neg 20"),
        (lambda s: s | {"tok_emb.weight": noise(1024, 32)}, "the model has 1024 ids"),
        (lambda s: {"model": s, "ema": s}, "several models: model, ema."),
        (lambda s: {"wte.weight": noise(2)}, "It holds wte.weight."),
        (lambda s: [s], "holds a list"),
        (lambda s: b"", "is damaged or compressed"),
        (lambda s: (CHECKPOINTS / "record.pt").read_bytes()[:-100], "is damaged or compressed"),
        (lambda s: zlib.compress(artifact()), "before it quantises"),
        (lambda s: artifact(), "holds quantised weights"),
        (lambda s: (RELEASED / "weights.pt").read_bytes(), "needs no import. Give it as START_FROM."),
        (lambda s: (RELEASED / "model.bin").read_bytes(), "needs no import. Give it as START_FROM."),
    ],
)
def test_a_bad_checkpoint_is_refused_with_its_fault(damage, message, run):
    status, printed = run(damage(checkpoint("record")))
    assert status == 2 and message in printed and len(printed.splitlines()) == 1
    assert not Path("weights.pt").exists()


@pytest.mark.parametrize(
    ("words", "log", "message"),
    [
        ("NUM_HEADS=4", None, "does not have NUM_HEADS=4 (it has 2)"),
        ("NUM_LOOPS=1", None, "skip_weights has 8 rows"),
        ("ROPE_DIMS=18", None, "ROPE_DIMS (18) must be even and at most"),
        ("ROPE_DIM=8", None, "Did you mean ROPE_DIMS?"),
        ("PARALLEL_START_LAYER=4", None, "treat the lanes differently"),
        ("SMEAR_ENABLED=1", None, "nothing that fits embed.smear "),
        ("RECIPE=contender", None, "Give baseline (the starter) or frontier"),
        ("TTT_MODE=sgd", None, "the mixer needs each document on one rank"),
        ("DATA_PATH=nowhere", None, "found no tokenizer for nowhere"),
        ("", record_log(rope_yarn=True), "Add ROPE_YARN=0"),
        ("", record_log(parallel_final_lane="mlp"), "Add PARALLEL_FINAL_LANE=mean"),
        ("", record_log(parallel_residual_start=7), "on a single lane"),
        ("", record_log(caseops_enabled=True), "trained on CaseOps tokens"),
        ("", record_log(rope_dims="all"), "in the log, ROPE_DIMS=all must be a whole number"),
        ("", "Dear diary,\n", "names none of a model's settings"),
    ],
)
def test_a_bad_setting_is_refused_with_its_fix(words, log, message, run):
    status, printed = run(checkpoint("record"), *words.split(), log=log)
    assert status == 2 and message in printed and len(printed.splitlines()) == 1
    assert not Path("weights.pt").exists()


def test_a_word_lifts_a_refusal_of_the_log(run):
    assert run(checkpoint("record"), "ROPE_YARN=false", log=record_log(rope_yarn=True))[0] == 0


def test_pickled_code_is_not_run(run):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, ("made",)

    for saved in (checkpoint("starter") | {"extra": MakesFolder()}, torch.nn.Linear(1, 1)):
        status, printed = run(saved)
        assert status == 2 and "runs no pickled code" in printed and not Path("made").exists()


def test_a_file_is_replaced_only_when_asked_and_an_input_never(run):
    Path("weights.pt").write_text("mine")
    assert run(checkpoint("starter"))[0] == 2 and Path("weights.pt").read_text() == "mine"
    for source in ("final_model.pt", "train.log"):
        status, printed = run(checkpoint("starter"), "--out", source, "--overwrite", log=record_log())
        assert status == 2 and "being imported" in printed
    assert run(checkpoint("starter"), "--overwrite")[0] == 0
    assert_same_model(checkpoint("starter"), STARTER)


@pytest.mark.parametrize(("log", "float_bpb"), [("starter/train.log", 1.2172), ("pr2135/train_seed0.log", 1.06105556)])
def test_the_real_logs_hold_nothing_unknown(log, float_bpb, reference_data):
    run = logged.open_log(reference_data / "records" / log)
    logged.refuse_unsupported(logged.logged_variables(run))
    assert logged.unknown_settings(logged.logged_variables(run)) == []
    assert logged.float_score(run) == float_bpb


@pytest.mark.parametrize(
    ("log", "tokenizer"),
    [
        (None, "fineweb_8192_bpe_lossless_caps_caseops_v1_reserved.model"),
        (record_log(tokenizer_path="/gone/fineweb_8192_bpe.model"), "fineweb_8192_bpe.model"),
    ],
)
def test_the_log_tells_caseops_from_plain_tokens(log, tokenizer, reference_data, run):
    shutil.copytree(reference_data / "tokenizers", "data/tokenizers")
    status, printed = run(checkpoint("record") | {"tok_emb.weight": noise(8192, 32)}, "DATA_PATH=", log=log)
    assert status == 0 and gpt.load_model("weights.pt")[1]["name"] == tokenizer
    assumed = listed_as("assumed", printed)
    assert ("FUSE_CASE_TOKENS=0" in assumed) == assumed[-1].endswith(tokenizer) == (not log)


@pytest.mark.slow
def test_the_printed_command_exports_adapts_and_mixes(run):
    small = "TRAIN_SEQ_LEN=64 VAL_MAX_TOKENS=400 GPTQ_CALIBRATION_BATCHES=1 COMPUTE_DTYPE=float32 RUN_ID=run"
    small += " TTT_LORA_RANK=2 MIXER_LEARN_AT=16 MIXER_STEPS=2 MIXER_CANDIDATES=8"
    *words, _, script = shlex.split(run(checkpoint("starter"), *small.split())[1].splitlines()[-1])
    assert script == gpt.__file__ and gpt.main(dict(word.split("=", 1) for word in words)) == 0
    assert read_result(Path("logs/run"))["steps"] == 0
    scores = dict(re.findall(r"^final_trellis_(\w+)_exact val_loss:(\S+)", Path("logs/run.txt").read_text(), re.M))
    assert list(scores) == ["roundtrip", "ttt_lora", "mixer"] and len(set(scores.values())) == 3
    theirs = their_losses(checkpoint("starter"), TOKENS, STARTER)
    assert (our_losses(path="logs/run/model.bin") - theirs).abs().mean() < 0.02 * theirs.std()
