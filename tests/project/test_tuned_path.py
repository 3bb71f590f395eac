"""The path that a GPU run takes, on the CPU: Inductor, bfloat16, the packed script and the trellis export."""

import os

import pytest
from support import FRONTIER, SCRIPT, read_result, run_script, tiny_env, train

from golf import cli

SMALL = {"NUM_LAYERS": 2, "NUM_LOOPS": 1, "LOOP_END": 0, "PARALLEL_START_LAYER": 1, "ENABLE_LOOPING_AT": 0}


@pytest.mark.skipif(not os.environ.get("GOLF_TEST_INDUCTOR"), reason="takes minutes; set GOLF_TEST_INDUCTOR=1")
def test_a_tuned_run_scores_as_the_eager_one_with_no_recompile(dataset, tmp_path):
    settings = FRONTIER | SMALL | {"TTT_ENABLED": 1, "COMPUTE_DTYPE": "bfloat16", "MICRO_BATCH_TOKENS": 512}
    assert cli.main(["pack", str(SCRIPT), "--out", str(tmp_path / "packed.py")]) == 0
    done = run_script(
        tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, COMPILE=1, **settings), script=tmp_path / "packed.py"
    )
    assert done.returncode == 0, done.stderr
    tuned, eager = read_result(tmp_path / "run"), train(dataset, tmp_path / "eager", **settings)
    assert tuned["recompiles"] == 0 and all(tuned["probes"].values())
    assert tuned["val_bpb"] == pytest.approx(eager["val_bpb"], abs=0.01)
