"""No edit goes wrong in silence: each stops the run before its clock, warns, or does what it says."""

import json
import subprocess
from pathlib import Path

import pitfalls
import pytest
import torch
from forks import Fork
from pitfalls import FINISHED, RECURRENT_LAYER, SMALL, STOPPED
from support import launcher, process_env, read_result

import train_gpt as gpt

USUAL_WARNINGS = ("no effect", "the data repeats", "adapting scored", "VAL_MAX_TOKENS")
PACE_WARNINGS = ("is slow", "stall at step")  # These tell of the machine's load, and not of an edit.


def check_stopped(name, outcome):
    assert STOPPED[name][2] in outcome["error"], name
    assert "train_loss" not in outcome["printed"], name


def check_finished(name, outcome):
    assert not outcome["error"], name
    result, wanted = read_result(Path(outcome["folder"])), FINISHED[name][2]
    warnings = [line for line in outcome["printed"].splitlines() if line.startswith("WARNING")]
    warnings = [line for line in warnings if not any(usual in line for usual in USUAL_WARNINGS + PACE_WARNINGS)]
    assert any(wanted in line for line in warnings) if wanted else not warnings, (name, warnings)
    assert result["val_loss"] < 5.9 and abs(result["artifact_plain_bpb"] - result["float_plain_bpb"]) < 0.02, name
    weights = gpt.load_state(Path(outcome["folder"], "weights.pt"), "golf-weights")["weights"]
    if "experts" in name:
        (tensor,) = (row for row in result["tensors"] if row["name"] == "blocks.0.mlp.experts")
        assert tensor["bytes"] < 1.3 * tensor["weights"]  # Floats would take two.
    if name == "learned parameter":
        assert weights["blocks.0.mlp.balance"].abs().max() > 0.05


@pytest.mark.parametrize("name", STOPPED)
def test_an_edit_that_would_make_the_score_or_the_model_false_stops_the_run(name, dataset, tmp_path):
    check_stopped(name, pitfalls.outcome(name, dataset, tmp_path))


@pytest.mark.parametrize("name", FINISHED)
@pytest.mark.slow
def test_any_other_edit_reaches_a_score_with_the_warning_that_it_calls_for(name, dataset, tmp_path):
    check_finished(name, pitfalls.outcome(name, dataset, tmp_path))


@pytest.mark.slow
def test_two_ranks_give_each_edit_the_same_verdict(dataset, tmp_path):
    subprocess.run([*launcher(2), pitfalls.__file__, dataset, tmp_path], env=process_env({}), check=True, timeout=900)
    first, second = (json.loads((tmp_path / f"{rank}/outcomes.json").read_text()) for rank in range(2))
    for name in STOPPED:
        check_stopped(name, first[name])
        check_stopped(name, second[name])
    for name in FINISHED.keys() - pitfalls.ONE_RANK_ONLY:
        check_finished(name, first[name])
    whole, paused = (Path(first[name]["folder"], "model.bin").read_bytes() for name in ("dropout", "paused dropout"))
    assert "resumed step:1" in first["paused dropout"]["printed"] and whole == paused


def forked(name, tmp_path):
    edits, settings, _ = FINISHED[name]
    fork = Fork(tmp_path, None, edits)
    cfg = fork.gpt.Config.from_env(fork.env(**SMALL | settings, VOCAB_SIZE=64, ATTENTION="chunked"))
    return fork.gpt, fork.gpt.Job(cfg, fork.gpt.World(torch.device("cpu")), fork.gpt.Log(silent=True))


@pytest.mark.parametrize("name", ["stacked experts", "declared experts"])
def test_each_matrix_of_a_stack_gets_the_update_of_torchs_own_muon(name, tmp_path):
    edited, job = forked(name, tmp_path)
    model = edited.GPT(job.cfg)
    experts = model.blocks[1].mlp.experts
    experts.grad = torch.randn(experts.shape, generator=torch.Generator().manual_seed(0))
    apart = [matrix.clone().requires_grad_() for matrix in experts.detach()]
    for matrix, gradient in zip(apart, experts.grad):
        matrix.grad = gradient.clone()
    start = experts.detach().clone()
    plain = edited.with_knobs(job, muon_row_normalize=False, muon_polar_express=False)
    edited.Optimizer(model, plain).step(edited.plan_step(job.cfg, 0, 0))
    torch.optim.Muon(apart, lr=job.cfg.matrix_lr, weight_decay=job.cfg.muon_wd).step()
    assert (experts - torch.stack(apart)).norm() < 0.05 * (experts - start).norm()


def test_another_softcap_gets_the_gradient_of_finite_differences(tmp_path):
    edited, job = forked("other softcap", tmp_path)
    loss = edited.chosen_operations(edited.with_kernels(job, edited.choose_kernels(job)).cfg).loss
    logits, targets = torch.linspace(-20, 20, 5).view(1, 1, 5).requires_grad_(), torch.tensor([[1]])
    loss(logits, targets, 30).backward()
    steps = 0.05 * torch.eye(5)
    wanted = [(loss(logits + step, targets, 30) - loss(logits - step, targets, 30)).item() / 0.1 for step in steps]
    assert logits.grad.flatten().tolist() == pytest.approx(wanted, abs=1e-3)


def test_a_recurrent_layer_is_told_of_graph_breaks_and_then_compiles(dataset, tmp_path, traced, capsys):
    fork = Fork(tmp_path, dataset, RECURRENT_LAYER)
    settings = SMALL | {"COMPILE": 1, "DOC_MASK": 0, "NUM_LAYERS": 1, "EVAL_MODE": "plain"}
    assert fork.status(**settings) == 2
    assert capsys.readouterr().err.endswith("Set GRAPH_BREAKS=1.\n")
    result = fork.train(**settings, GRAPH_BREAKS=1, RUN_ID="broken")
    assert result["config"]["compile"] and all(result["probes"].values())
