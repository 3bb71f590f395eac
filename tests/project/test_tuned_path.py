"""The main job's path on a GPU, on the CPU: packed `contender`, Inductor, and the kernels in Triton's interpreter."""

import os
import shutil
from pathlib import Path

import pytest
from forks import edited_source
from support import CONTENDER, FRONTIER, read_result, run_script, tiny_env, train, write_shard

import train_gpt as gpt
from golf import cli

pytestmark = pytest.mark.skipif(
    not os.environ.get("GOLF_TEST_INDUCTOR"), reason="takes minutes; set GOLF_TEST_INDUCTOR=1"
)

ONE_LOOP = {"NUM_LAYERS": 2, "NUM_LOOPS": 1, "LOOP_END": 0, "PARALLEL_START_LAYER": 1, "ENABLE_LOOPING_AT": 0}
SMALL = CONTENDER | ONE_LOOP | {
    "DENSE_SOURCES": 0, "MICRO_BATCH_TOKENS": 256, "TTT_CHUNK_SIZE": 64, "MIXER_LEARN_AT": "100,400",
    "NUM_HEADS": 2, "NUM_KV_HEADS": 1, "VIRTUAL_GPUS": 2, "TRAIN_BATCH_TOKENS": 256,
}  # fmt: skip


@pytest.fixture
def shards(dataset, tmp_path):
    """The start of the challenge's own, where the reference data has them."""
    reference = Path(os.environ.get("GOLF_REFERENCE_DATA") or os.devnull)
    if not reference.is_dir():
        return dataset
    folder = shutil.copytree(reference / "shards/sp1024", tmp_path / "shards", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    shutil.copyfile(reference / "tokenizers/fineweb_1024_bpe.model", folder / "tokenizer.model")
    val = folder / "fineweb_val_000000.bin"
    write_shard(val, gpt.read_shard(val)[:2000])
    return folder


def test_a_tuned_run_scores_as_the_eager_one_with_no_recompile(shards, tmp_path):
    """In float32, since the interpreter's bfloat16 is wrong."""
    script = tmp_path / "train_gpt.py"
    script.write_text(edited_source([('"BT": 16,', '"BT": 256,')]))  # The interpreter takes as long for any tile.
    assert cli.main(["pack", str(script), "--out", str(tmp_path / "packed.py")]) == 0
    env = tiny_env(DATA_PATH=shards, OUT_DIR=tmp_path, COMPILE=1, KERNELS="all", TRITON_INTERPRET=1, **SMALL)
    done = run_script(env, script=tmp_path / "packed.py")
    assert done.returncode == 0, done.stderr
    tuned, eager = read_result(tmp_path / "run"), train(shards, tmp_path / "eager", **SMALL)
    print(done.stdout)
    assert tuned["config"]["kernels"] == ",".join(gpt.KERNELS) and tuned["config"]["compile"]
    assert tuned["recompiles"] == 0 and all(tuned["probes"].values()) and "tuned_form" in tuned["probes"]
    assert tuned["val_bpb"] < tuned["unmixed_bpb"]
    for key in ("val_bpb", "unmixed_bpb", "artifact_plain_bpb"):
        assert tuned[key] == pytest.approx(eager[key], abs=0.002)


def test_in_bfloat16_a_compiled_run_passes_its_gradient_check_and_scores_as_the_eager_one(dataset, tmp_path):
    settings = FRONTIER | ONE_LOOP | {"COMPUTE_DTYPE": "bfloat16", "VAL_MAX_TOKENS": 1000, "EVAL_MODE": "plain"}
    done = run_script(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, COMPILE=1, **settings))
    assert done.returncode == 0, done.stderr
    tuned, eager = read_result(tmp_path / "run"), train(dataset, tmp_path / "eager", **settings)
    assert tuned["recompiles"] == 0 and all(tuned["probes"].values()) and tuned["config"]["compile"]
    assert tuned["val_bpb"] == pytest.approx(eager["val_bpb"], abs=0.01)
