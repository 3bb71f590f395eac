"""Apple's GPU, as far as torch's own table of operators can show. The meta device stands in for it."""

import functools
import re
import sys
import types
from pathlib import Path

import pytest
import torch
import torchgen
from support import CONTENDER, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import train_gpt as gpt

TABLE = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"


@functools.cache
def entries():
    texts = re.sub(r"#.*", "", TABLE.read_text()).split("\n- func: ")[1:]
    return {text.partition("(")[0]: text for text in texts}


def runs_on_mps(name):
    """It has a kernel there, or is made of other operators, or hands over to one that does."""
    entry = entries()[name]
    if re.search(r"^ +(\w+, )*(MPS|Composite\w+)(, \w+)*:", entry, re.MULTILINE):
        return True
    delegate = re.search(r"structured_delegate: (\S+)", entry)
    return runs_on_mps(delegate[1]) if delegate else "dispatch:" not in entry


class OnDevice(TorchDispatchMode):
    """Notes each operator that the device is given. Its values are read as ones."""

    def __init__(self):
        super().__init__()
        self.names, self.wide = set(), set()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if inputs and inputs[0].is_meta and operator is torch.ops.aten._local_scalar_dense.default:
            return torch.ones((), dtype=inputs[0].dtype).item()
        if operator is torch.ops.aten._to_copy.default and inputs[0].is_meta and str(kwargs.get("device")) == "cpu":
            return torch.ones(inputs[0].shape, dtype=kwargs.get("dtype") or inputs[0].dtype)
        result = None if "_fused_adamw" in str(operator) else operator(*args, **kwargs)
        if there := [x for x in tree_leaves((inputs, result)) if isinstance(x, torch.Tensor) and x.is_meta]:
            self.names.add(operator.name().removeprefix("aten::"))
            self.wide |= {operator.name() for x in there if x.dtype == torch.float64}
        return result


def test_the_table_is_read_rightly():
    assert runs_on_mps("mm") and runs_on_mps("add.Tensor") and not runs_on_mps("_flash_attention_forward")


@pytest.mark.parametrize(
    "settings",
    [{"TTT_ENABLED": 1, "TTT_CHUNK_TOKENS": 64}, CONTENDER | {"MIXER_LEARN_AT": 1, "TTT_CHUNK_SIZE": 64}],
    ids=["window", "contender"],
)
def test_a_run_gives_the_device_only_operators_that_mps_has_and_no_float64(dataset, monkeypatch, settings):
    monkeypatch.setattr(gpt.World, "exact_device", torch.device("cpu"))
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x, tolist=torch.Tensor.tolist: tolist(x.cpu()))
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", lambda *_, **__: None)
    cfg = tiny_config(DATA_PATH=dataset, **settings, MAX_EVAL_SECONDS=0, VAL_MAX_TOKENS=150, GPTQ_CALIBRATION_BATCHES=1)
    job = gpt.Job(cfg, gpt.World(torch.device("meta")), gpt.Log(silent=True))
    data = gpt.Dataset(cfg, job.log)
    with OnDevice() as device:
        trainer, scorer = gpt.Trainer(job, gpt.build_model(job, 1)), gpt.build_model(job, 1)
        gpt.warm_up(trainer)
        curvature, _ = gpt.calibrate(job, scorer, gpt.Loader(cfg, data), (0, 0), float("inf"), 0)
        gpt.Exporter(job, gpt.host_copy(gpt.saved_weights(scorer)), gpt.export_levels(scorer), curvature, {})
        text = types.SimpleNamespace(val=gpt.random_tokens(cfg, 1, 150, 3), val_bytes=1)
        gpt.evaluate(job, scorer, text, gpt.final_mode(cfg))
    assert len(device.names) > 80 and "_fused_adamw_" in device.names
    assert not device.wide and sorted(name for name in device.names if not runs_on_mps(name)) == []


def test_a_lone_process_on_a_mac_takes_its_gpu_unless_told_not_to(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    world = gpt.World.join({}, 1, use_mps=True)
    assert (world.device.type, world.exact_device.type) == ("mps", "cpu")
    assert gpt.World.join({}, 1, use_mps=False).device.type == "cpu"
