"""What can be proved about the GPU path without a GPU, and the same checks on one."""

import collections
import types

import numpy as np
import pytest
import stand_ins
import torch
import torch.distributed as dist
from support import FRONTIER, random_model, tiny_config, train
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import train_gpt as gpt

COLLECTIVES = [
    "all_reduce",
    "reduce_scatter_tensor",
    "reduce_scatter_single",
    "all_gather_into_tensor",
    "all_gather_single",
]


@pytest.fixture
def group_of_eight(monkeypatch):
    """A fake group that records each collective, and refuses a tensor off the run's device, as NCCL would."""
    calls, world = [], {"device": None}

    def recording(name, real):
        def call(*tensors, async_op=False):
            assert async_op and all(x.device == world["device"] and x.is_contiguous() for x in tensors), name
            assert len(tensors) == 1 or max(map(len, tensors)) == 8 * min(map(len, tensors))
            calls.append(
                (name.removesuffix("_single").removesuffix("_tensor").removesuffix("_into"), tensors[-1].dtype)
            )
            has_values = not tensors[0].is_meta and not isinstance(tensors[0], FakeTensor)
            return real(*tensors, async_op=True) if has_values else types.SimpleNamespace(wait=lambda: None)

        return call

    def join(device):
        world["device"] = torch.device(device)
        return gpt.World(world["device"], 7, 8), calls

    for name in (name for name in COLLECTIVES if hasattr(dist, name)):
        monkeypatch.setattr(dist, name, recording(name, getattr(dist, name)))
    dist.init_process_group("fake", rank=7, world_size=8, store=FakeStore())
    yield join
    dist.destroy_process_group()


@pytest.mark.parametrize("recipe", ["window", "frontier"])
@pytest.mark.slow
def test_a_full_size_step_is_whole_graphs_with_ten_collectives_and_no_sync(recipe, group_of_eight, monkeypatch):
    """Fake tensors have no values, so any read of one by the host would raise."""
    graphs, (world, calls) = [], group_of_eight("cpu")
    monkeypatch.setattr(
        gpt,
        "compiled",
        lambda function, *_: torch.compile(
            function, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True, dynamic=False
        ),
    )
    torch.compiler.reset()
    settings = {"RECIPE": recipe, "VOCAB_SIZE": "8192", "COMPUTE_DTYPE": "bfloat16", "MICRO_BATCH_TOKENS": "98304"}
    cfg, attend = gpt.Config.from_env(settings), gpt.flash_backend(stand_ins.flash_attention_3())
    with FakeTensorMode(allow_non_fake_inputs=True):
        trainer = gpt.Trainer(
            gpt.Job(cfg, world, gpt.Log(silent=True)), gpt.GPT(cfg, 1, attend, gpt.Operations(**gpt.KERNELS))
        )
        (at,) = gpt.plan_microbatches(cfg, 7, 8)
        tokens, bounds = torch.zeros(at.shape, dtype=torch.int64), torch.zeros(192, dtype=torch.int32)
        plan = gpt.plan_step(cfg, 8000, 590)
        trainer.backward([gpt.Batch(tokens, tokens, bounds)], plan)
        unreached = {name.split(".")[-1] for name, weight in trainer.model.named_parameters() if weight.grad is None}
        trainer.optimizer.updaters[0].inner.step = lambda: None  # torch's fused AdamW has no fake kernel for the CPU.
        trainer.update(plan)
    assert unreached <= {"lanes"} and len(graphs) == 1 + 4  # The model, and Newton-Schulz for each shape.
    narrow = {
        ("reduce_scatter", torch.bfloat16): 4,
        ("all_gather", torch.bfloat16): 4,
        ("all_reduce", torch.bfloat16): 1,
    }
    assert collections.Counter(calls) == narrow | {("all_reduce", torch.float32): 1}


def test_the_loop_adds_one_collective_and_two_reads_for_the_clock(dataset, group_of_eight, monkeypatch, tmp_path):
    (world, calls), reads, tolist = group_of_eight("cpu"), [], torch.Tensor.tolist

    class CountReads(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, args=(), kwargs=None):
            reads.extend([function] * (function is torch.ops.aten._local_scalar_dense.default))
            return function(*args, **kwargs or {})

    cfg = tiny_config(DATA_PATH=dataset)
    job = gpt.Job(cfg, world, gpt.Log(silent=True))
    trainer, loader = gpt.Trainer(job, random_model(cfg)), gpt.Loader(cfg, gpt.Dataset(cfg, job.log))
    loop = gpt.Loop(trainer, loader, gpt.Checkpoints(job, tmp_path), gpt.Interrupts())
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append("tolist") or tolist(tensor))
    calls.clear()
    with CountReads():
        loop.step(loop.plan)
        loop.monitor.catch_up(wholly=True)
    assert len(calls) == 11 and reads == ["tolist", "tolist"]


@pytest.mark.parametrize("settings", [{}, FRONTIER | {"TTT_ENABLED": 1}, {"TTT_ENABLED": 1, "EXPORT": "trellis"}])
def test_no_collective_or_operator_gets_a_tensor_off_the_device(dataset, group_of_eight, monkeypatch, settings):
    """The meta device stands in for a GPU: mixing it with the CPU is an error too. Values are read as ones."""
    (world, calls), cfg = group_of_eight("meta"), tiny_config(DATA_PATH=dataset, **settings)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: np.ones(tensor.shape).tolist())
    monkeypatch.setattr(torch.Tensor, "__bool__", lambda tensor: tensor.is_meta or bool(tensor.item()))
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: None)
    job = gpt.Job(cfg, world, gpt.Log(silent=True))
    trainer, scorer = gpt.Trainer(job, gpt.build_model(job, 1)), gpt.build_model(job, 1)
    gpt.warm_up(trainer)
    gpt.checkpoint_state(trainer)
    gpt.calibrate(job, scorer, gpt.Loader(cfg, gpt.Dataset(cfg, job.log)), (0, 0), np.inf, 0)
    for mode in gpt.reported_modes(cfg):
        gpt.project_evaluation(job, scorer, gpt.random_tokens(cfg, 1, 600, 3), mode)
    assert {name for name, _ in calls} == {"all_reduce", "reduce_scatter", "all_gather"}
    with pytest.raises(AssertionError):
        world.sum(torch.zeros(1))


def test_the_default_microbatch_is_a_whole_share_on_an_h100_and_less_on_a_small_card(monkeypatch):
    def tokens(gigabytes, **settings):
        card = collections.namedtuple("Card", "total_memory")(gigabytes * 1e9)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        return gpt.fitting_microbatch(
            gpt.Config(**gpt.RECIPES["frontier"], num_gpus_long=0, vocab_size=8192, **settings), torch.device("cuda")
        )

    assert tokens(80) == 98304 > tokens(24) > 6144 and tokens(24, recompute=True) > 2 * tokens(24)


@pytest.mark.gpu
def test_a_step_and_its_report_never_wait_for_the_whole_queue(dataset, tmp_path):
    cfg = tiny_config(DATA_PATH=dataset, MODEL_DIM=256, COMPUTE_DTYPE="bfloat16", ATTENTION="torch", KERNELS="all")
    job = gpt.Job(cfg, gpt.World(torch.device("cuda", 0)), gpt.Log(silent=True))
    trainer, loader = gpt.Trainer(job, gpt.build_model(job, 1)), gpt.Loader(cfg, gpt.Dataset(cfg, job.log))
    gpt.set_weights(gpt.weights_of(trainer.model), gpt.initial_weights(cfg))
    loop = gpt.Loop(trainer, loader, gpt.Checkpoints(job, tmp_path), gpt.Interrupts())
    loop.step(loop.plan)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            loop.step(loop.plan)
            loop.monitor._settle(1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.step == 5 and len(loop.monitor.pace.steps) == 3


@pytest.mark.gpu
def test_nccl_takes_every_collective_of_a_run():
    """A group of one that claims no shortcut: the real library checks devices, types and streams."""
    device = torch.device("cuda", 0)
    dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore(), device_id=device)

    class Several(int):
        __gt__, __eq__, __hash__ = lambda *_: True, lambda *_: False, int.__hash__

    try:
        world, values = gpt.World(device, 0, Several(1)), torch.arange(6.0, device=device).bfloat16()
        part, whole = torch.zeros_like(values), torch.zeros_like(values)
        world.sum(values)
        world.start_scatter_sum(part, values)()
        world.gather(whole, part)
        assert whole.tolist() == list(range(6)) and world.gather_later(1.5, 2)().tolist() == [[1.5, 2]]
        assert world.gather_objects("x") == ["x"] and world.on_leader(lambda: 7) == 7
    finally:
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [{"TTT_ENABLED": 1}, FRONTIER | {"TTT_ENABLED": 1, "NUM_GPUS_LONG": 0}])
def test_a_whole_run_on_the_gpu(dataset, tmp_path, settings):
    """Eager, to be quick. The GPU report has the compiled runs."""
    result = train(dataset, tmp_path, MODEL_DIM=256, COMPUTE_DTYPE="bfloat16", COMPILE=0, KERNELS="all", **settings)
    assert result["environment"]["device_type"] == "cuda" and result["config"]["attention"] != "chunked"
    assert result["recompiles"] == 0 and result["val_loss"] < 5
    assert abs(result["artifact_plain_bpb"] - result["float_plain_bpb"]) < 0.02
