import dataclasses
import sys

import pytest
import stand_ins
import torch
from support import FRONTIER, local_job, tiny_config, train

import train_gpt as gpt

CPU = torch.device("cpu")


@pytest.fixture
def kernels(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_ins.flash_attention_3())
    monkeypatch.setitem(sys.modules, "flash_attn", stand_ins.flash_attention_2())
    with stand_ins.torch_flash_kernel():
        yield


def visible_keys(attend, length, window, bounds=None, device=CPU):
    """With equal scores and one-hot values, the output shows which keys each query saw."""
    q = torch.zeros(1, length, 2, length, dtype=torch.bfloat16, device=device)
    v = torch.eye(length, dtype=torch.bfloat16, device=device).view(1, length, 1, length)
    seen = attend(q, torch.zeros_like(v), v, window, bounds)[0, :, 0] > 0
    return [row.nonzero()[:, 0].tolist() for row in seen]


def check_contract(name, window, device):
    attend, starts = gpt.BACKENDS[name](), [0, 1, 70, 71]
    tokens = torch.zeros(1, 128, dtype=torch.int64)
    tokens[0, starts] = 1
    earliest = [max(0, i - window) if window else 0 for i in range(128)]
    assert visible_keys(attend, 128, window, None, device) == [list(range(earliest[i], i + 1)) for i in range(128)]
    own = [max(earliest[i], *(start for start in starts if start <= i)) for i in range(128)]
    bounds = gpt.document_bounds(tokens, 1).to(device)
    assert visible_keys(attend, 128, window, bounds, device) == [list(range(own[i], i + 1)) for i in range(128)]


@pytest.mark.parametrize("name", gpt.BACKENDS)
@pytest.mark.parametrize("window", [0, 2, 64, 126, 127, 500])
def test_a_query_sees_exactly_its_window_and_its_document(kernels, name, window):
    check_contract(name, window, CPU)


@pytest.mark.parametrize(("length", "window"), [(1, 3), (63, 5), (200, 64), (700, 300), (600, 0)])
@pytest.mark.parametrize("attend", [gpt.attend_chunked, gpt.attend_dense])
def test_outputs_and_gradients_match_a_naive_version(attend, length, window):
    torch.manual_seed(length)
    inputs = [torch.randn(2, length, heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    bounds = gpt.document_bounds(torch.randint(90, (2, length)), 1)
    got = attend(*inputs, window, bounds).flatten(0, 1)
    wanted = stand_ins.naive(*(x.flatten(0, 1) for x in inputs), True, window or -1, -1, bounds.unique().tolist())
    direction = torch.randn_like(got)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, direction) for out in (got, wanted)))


def test_the_fastest_back_end_that_is_right_is_chosen(kernels, monkeypatch):
    cfg = tiny_config(ATTENTION="auto", COMPUTE_DTYPE="bfloat16", DOC_MASK=1)
    assert gpt.choose_backend(local_job(cfg)) == "fa3"
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_ins.flash_attention_3(returns_pair=True))
    assert gpt.choose_backend(local_job(cfg)) == "fa3"
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_ins.flash_attention_3(has_window=False))
    assert gpt.choose_backend(local_job(cfg)) == "fa2"
    with pytest.raises(gpt.UserError, match=r"ATTENTION=fa3.*off the reference"):
        gpt.choose_backend(local_job(dataclasses.replace(cfg, attention="fa3")))
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    assert gpt.choose_backend(local_job(cfg)) == "torch"
    assert gpt.choose_backend(local_job(dataclasses.replace(cfg, compute_dtype="float32"))) == "chunked"


def test_a_hopper_without_flash_attention_3_is_told_how_to_get_it(monkeypatch, capsys):
    monkeypatch.setattr(gpt, "probe_backend", lambda name, *_: "missing" if name == "fa3" else "")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    job = gpt.Job(tiny_config(ATTENTION="auto"), gpt.World(torch.device("cuda")), gpt.Log())
    assert gpt.choose_backend(job) == "fa2"
    assert "LOSES STEPS. ./run.sh installs it" in capsys.readouterr().out


SMALL = {
    "NUM_LAYERS": 2,
    "VE_LAYERS": 1,
    "COMPUTE_DTYPE": "bfloat16",
    "EXPORT": "int6",
    "ITERATIONS": 8,
    "VAL_MAX_TOKENS": 700,
    "MICRO_BATCH_TOKENS": 512,
    "WARMDOWN_ITERS": 8,
}
LOOPED = FRONTIER | SMALL | {"LOOP_END": 0, "PARALLEL_START_LAYER": 1, "NUM_GPUS_LONG": 0}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("fa3", SMALL), ("fa3", LOOPED | {"TTT_ENABLED": 1}), ("fa2", LOOPED | {"EVAL_MODE": "plain"}), ("torch", LOOPED)],
    ids=["fa3-window", "fa3-frontier-lora", "fa2-frontier", "torch-frontier"],
)
@pytest.mark.slow
def test_a_compiled_run_on_each_back_end_matches_the_eager_cpu_path(
    kernels, traced, dataset, tmp_path, monkeypatch, name, settings
):
    warm_up, graphs = gpt.warm_up, []
    monkeypatch.setattr(gpt, "warm_up", lambda trainer: (warm_up(trainer), graphs.append(gpt.graphs_compiled()))[0])
    result = train(dataset, tmp_path, ATTENTION=name, COMPILE=1, VAL_LOSS_EVERY=3, **settings)
    assert result["config"]["attention"] == name
    assert result["recompiles"] == 0 and graphs == [gpt.graphs_compiled()], "something compiled after the warm-up"
    eager = train(dataset, tmp_path, RUN_ID="eager", ATTENTION="chunked", **settings)
    assert result["val_bpb"] == pytest.approx(eager["val_bpb"], abs=0.02)


def test_the_number_of_documents_needs_no_new_graph(kernels, traced):
    cfg = tiny_config(**LOOPED)
    model, losses = gpt.GPT(cfg, 1, gpt.BACKENDS["fa3"]()), gpt.compiled(gpt.token_losses, True)
    for documents in (3, 100, 200):
        tokens = gpt.random_tokens(cfg, 1, 513, documents)[None]
        with torch.no_grad(), torch.compiler.set_stance("default" if documents == 3 else "fail_on_recompile"):
            assert losses(model, gpt.make_batch(*gpt.cut_sequences(tokens, 64), 1, CPU), gpt.Pass()).isfinite().all()


@pytest.mark.parametrize("name", ["fa3", "fa2"])
def test_flash_attention_survives_tracing_with_document_bounds(kernels, name):
    torch.compiler.reset()
    assert gpt.probe_backend(name, tiny_config(COMPILE=1, COMPUTE_DTYPE="bfloat16", DOC_MASK=1), CPU) == ""


def test_packed_rows_need_a_back_end_that_keeps_their_bounds(kernels, monkeypatch):
    broken = stand_ins.flash_attention_3()
    broken.flash_attn_varlen_func = lambda q, *_, **__: 1 / 0
    monkeypatch.setitem(sys.modules, "flash_attn_interface", broken)
    cfg = tiny_config(ATTENTION="auto", COMPUTE_DTYPE="bfloat16")
    assert gpt.choose_backend(local_job(cfg)) == "fa2"
    assert gpt.choose_backend(local_job(dataclasses.replace(cfg, mix_layout="ranks"))) == "fa3"


@pytest.mark.slow
def test_lora_needs_one_graph_for_all_lengths_and_numbers_of_documents(kernels, traced):
    cfg = tiny_config(**LOOPED, ATTENTION="fa3", COMPILE=1, TTT_BATCH_SIZE=4)
    job, model = local_job(cfg), gpt.GPT(cfg, 1, gpt.BACKENDS["fa3"]())
    tokens = gpt.random_tokens(cfg, 1, 400, 0)
    tokens[[0, 150, 200, 270, 330, 390]] = 1
    before = gpt.graphs_compiled()
    gpt.target_losses(job, model, tokens, "lora")
    assert gpt.graphs_compiled() - before == 2  # The other scores frozen, should time run out.


@pytest.mark.gpu
@pytest.mark.parametrize("name", gpt.BACKENDS)
def test_the_real_kernels_keep_the_contract(name):
    if name in ("fa3", "fa2"):
        pytest.importorskip({"fa3": "flash_attn_interface", "fa2": "flash_attn"}[name])
    device = torch.device("cuda")
    for window in (0, 2, 64):
        check_contract(name, window, device)
    torch.compiler.reset()
    assert gpt.probe_backend(name, gpt.Config.from_env({"DOC_MASK": "1"}), device) == ""
