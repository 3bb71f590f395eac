"""torch reads some variables once, on import, so its settings are checked as they stand in a real process."""

import json
import platform

import pytest
import torch
from support import run_script, tiny_env

SPY = """
import json, os, sys
import train_gpt as gpt

def report(*_, **__):
    from torch._inductor import config
    from torch._inductor.runtime.cache_dir_utils import cache_dir
    mixed = getattr(config.triton, "mix_order_reduction", None)
    variables = {"allocator": os.environ.get("PYTORCH_CUDA_ALLOC_CONF"), "triton": os.environ.get("TRITON_CACHE_DIR")}
    print(json.dumps({"cache": cache_dir(), "mixed": mixed, **variables}))
    sys.exit()

gpt.rehearse = report
gpt.main()
"""


@pytest.fixture
def settings_of(dataset, tmp_path, monkeypatch):
    def run(**variables):
        monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
        monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
        monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
        (tmp_path / "spy.py").write_text(SPY)
        env = tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, COMPILE=1, **variables)
        done = run_script(env, script=tmp_path / "spy.py")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


def test_the_compiler_and_the_allocator_get_our_settings(settings_of, tmp_path):
    found = settings_of()
    assert found["cache"] == str(tmp_path / ".compile_cache") and not found["mixed"]
    assert found["allocator"] == "expandable_segments:True"
    assert found["triton"] == str(tmp_path / ".compile_cache/triton" / platform.node())


def test_the_users_own_settings_win(settings_of, tmp_path):
    found = settings_of(
        TORCHINDUCTOR_CACHE_DIR=tmp_path / "mine",
        TORCHINDUCTOR_MIX_ORDER_REDUCTION=1,
        PYTORCH_CUDA_ALLOC_CONF="expandable_segments:False",
    )
    assert found["cache"] == str(tmp_path / "mine") and found["allocator"] == "expandable_segments:False"
    assert found["mixed"] or torch.__version__ < "2.10"  # The fusion came with 2.10.
