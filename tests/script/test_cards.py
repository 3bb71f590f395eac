"""Cards other than the H100, and several unlike ones, as far as their descriptions and meta tensors can show."""

import gc
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import tiny_config, train

import train_gpt as gpt

GPU = torch.device("cuda", 0)


@pytest.fixture
def cards(monkeypatch):
    """Describe this machine's GPUs, as (capability, gigabytes). No back end is tried: it is only noted."""
    tried = []

    def describe(*specs, hip=None):
        def spec(device):
            return specs[getattr(device, "index", device) or 0]

        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(specs))
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: spec(device)[0])
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda d: types.SimpleNamespace(total_memory=spec(d)[1] * 1e9)
        )
        return tried

    monkeypatch.setattr(gpt, "BACKENDS", {name: lambda name=name: tried.append(name) for name in gpt.BACKENDS})
    monkeypatch.setattr(gpt, "mismatch", lambda *_: 0.0)
    monkeypatch.setattr(gpt, "document_bounds", lambda *_: None)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_: tensor)
    monkeypatch.setattr(torch, "arange", lambda count, **_: torch.zeros(count))
    return describe


def job_on(device, **settings):
    return gpt.Job(tiny_config(**{"ATTENTION": "auto"} | settings), gpt.World(device), gpt.Log())


@pytest.mark.parametrize(
    ("capability", "hip", "chosen"),
    [
        ((9, 0), None, "fa3"),
        ((10, 0), None, "fa2"),
        ((12, 0), None, "fa2"),
        ((8, 9), None, "fa2"),
        ((9, 4), "6.4", "fa2"),
    ],
    ids=["H100", "B200", "5090", "4090", "MI300"],
)
def test_flash_attention_3_is_launched_only_on_a_hopper(cards, capsys, capability, hip, chosen):
    tried = cards((capability, 80), hip=hip)
    assert gpt.choose_backend(job_on(GPU)) == chosen and tried == [chosen]
    assert "LOSES STEPS" not in capsys.readouterr().out


def test_asking_for_it_on_a_blackwell_is_an_error_and_no_launch(cards):
    tried = cards(((10, 0), 180))
    with pytest.raises(gpt.UserError, match=r"ATTENTION=fa3.*needs a Hopper"):
        gpt.choose_backend(job_on(GPU, ATTENTION="fa3"))
    assert not tried


def test_the_oldest_card_of_a_machine_sets_the_precision(cards):
    cards(((8, 0), 40), ((8, 6), 24))
    assert gpt.native_dtype() == "bfloat16"
    cards(((8, 0), 40), ((7, 5), 16))
    assert gpt.native_dtype() == "float32"


def test_ranks_with_unlike_cards_settle_on_what_suits_the_least(cards, monkeypatch):
    cards(((9, 0), 80), ((7, 5), 16))
    env = {"RECIPE": "baseline", "VOCAB_SIZE": "1024", "COMPILE": "0", "ATTENTION": "chunked"}

    def fitted(index, dtype, gather):
        monkeypatch.setattr(gpt.World, "gather_objects", lambda _, value: gather(value))
        cfg = gpt.Config.from_env(env | {"COMPUTE_DTYPE": dtype})
        return gpt.fit_machine(gpt.Job(cfg, gpt.World(torch.device("cuda", index)), gpt.Log(silent=True))).cfg

    sent = []
    small = fitted(1, "float32", lambda value: sent.append(value) or [value])
    assert fitted(0, "bfloat16", lambda value: [value]).micro_batch_tokens > 4 * small.micro_batch_tokens
    assert fitted(0, "bfloat16", lambda value: [value, sent.pop(0)]) == small


@pytest.mark.parametrize(
    ("tokens", "recompute", "rows"), [(98304, 0, 64), (98304, 1, 32), (30720, 0, 10)], ids=["roomy", "tight", "small"]
)
def test_lora_takes_more_rows_than_training_only_on_a_card_with_room(tokens, recompute, rows):
    env = {"RECIPE": "contender", "VOCAB_SIZE": "8192", "MICRO_BATCH_TOKENS": str(tokens), "RECOMPUTE": str(recompute)}
    cfg = gpt.Config.from_env(env)
    assert gpt.Lora(gpt.Job(cfg, gpt.World(GPU), gpt.Log()), gpt.outline(cfg)).rows == rows


def lean_kernel(q, k, v, attn_mask=None, is_causal=False, enable_gqa=False):
    """torch's memory-efficient kernel, as its dispatcher calls it. Grouped heads would get the other one."""
    assert q.size(1) == k.size(1) == v.size(1) and not enable_gqa
    bias = None if attn_mask is None else torch.where(attn_mask, 0.0, -torch.inf).expand(*q.shape[:3], k.size(2))
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, is_causal=is_causal)[0]


@pytest.mark.parametrize("recipe", ["baseline", "window", "frontier"])
def test_a_full_size_microbatch_keeps_less_than_a_t4_holds(recipe, monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", lean_kernel)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(total_memory=15.8e9))
    env = {
        "RECIPE": recipe,
        "VOCAB_SIZE": "8192" if recipe == "frontier" else "1024",
        "COMPILE": "0",
        "ATTENTION": "chunked",
        "COMPUTE_DTYPE": "float32",
    }

    def fitted(**more):
        return gpt.fit_microbatch(gpt.Job(gpt.Config.from_env(env | more), gpt.World(GPU), gpt.Log(silent=True))).cfg

    assert fitted().recompute == (recipe == "frontier")  # One of its own rows is more than fits.
    cfg = fitted(TRAIN_ROW_LEN="0")
    shape = max((at.shape for at in gpt.plan_microbatches(cfg, 0, 1)), key=np.prod)
    tokens = np.zeros(shape, int)
    model = gpt.outline(cfg)
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        gpt.token_losses(model, gpt.make_batch(tokens, tokens, model.mask_id, torch.device("meta")), gpt.Pass())
    assert not cfg.recompute and 3e9 < sum(kept.values()) < 0.75 * 15.8e9


def test_a_card_that_cannot_hold_one_row_runs_its_blocks_again(cards, capsys):
    cards(((7, 5), 15.8))
    cfg = gpt.Config.from_env({"RECIPE": "contender", "VOCAB_SIZE": "8192", "ATTENTION": "chunked"})
    cfg = gpt.fit_microbatch(gpt.Job(cfg, gpt.World(GPU), gpt.Log())).cfg
    assert cfg.recompute and cfg.micro_batch_tokens >= 12288 and "RECOMPUTE=1" in capsys.readouterr().out


def test_the_collector_leaves_old_objects_alone_during_the_steps(dataset, tmp_path, monkeypatch):
    step, frozen = gpt.Loop.step, []
    monkeypatch.setattr(gpt.Loop, "step", lambda *args: (frozen.append(gc.get_freeze_count()), step(*args)))
    train(dataset, tmp_path, ITERATIONS=1)
    assert frozen[0] > 100_000 and gc.get_freeze_count() == 0


def test_a_recompile_in_another_ranks_evaluation_is_reported(dataset, tmp_path, monkeypatch, capsys):
    score_modes = gpt.score_modes

    def beside_a_rank_that_compiles(*args):
        monkeypatch.setattr(gpt.World, "largest", lambda _, number: max(number, 1))
        return score_modes(*args)

    monkeypatch.setattr(gpt, "score_modes", beside_a_rank_that_compiles)
    train(dataset, tmp_path, ITERATIONS=1)
    assert "the evaluation's time includes a recompile" in capsys.readouterr().out
