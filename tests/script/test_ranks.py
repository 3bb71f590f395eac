"""The batch and the score do not depend on the hardware."""

import socket
import subprocess
import sys

import pytest
import rank_worker
import torch
from support import SCRIPT, launcher, process_env, read_result, run_script, tiny_env, train

import train_gpt as gpt

ALONE = gpt.World(torch.device("cpu"))
WEIGHT_TOLERANCE = 2e-3


@pytest.fixture(scope="module")
def alone(dataset):
    return rank_worker.measure(ALONE, dataset)


@pytest.mark.parametrize("processes", [2, 3, 8])
@pytest.mark.slow
def test_any_number_of_processes_takes_the_same_steps_and_scores_each_target_once(dataset, alone, tmp_path, processes):
    command = [*launcher(processes), rank_worker.__file__, dataset, tmp_path]
    subprocess.run(command, env=process_env({}), check=True, timeout=600)
    first, last = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, processes - 1))
    torch.testing.assert_close(first, last, atol=0, rtol=0)
    for name, wanted in alone.items():
        if isinstance(wanted, dict):
            assert (first[name]["gradient"] - wanted["gradient"]).norm() < 1e-5 * wanted["gradient"].norm()
            assert (first[name]["weights"] - wanted["weights"]).norm() < WEIGHT_TOLERANCE
        else:
            torch.testing.assert_close(first[name], wanted, atol=1e-3, rtol=0)


def test_layout_and_microbatches_change_nothing_but_a_dropped_share_would_show(dataset, alone):
    assert (alone["balanced"]["weights"] - alone["ranks"]["weights"]).norm() < WEIGHT_TOLERANCE
    dropped = rank_worker.training(ALONE, dataset, drop_share=True)
    assert (dropped["weights"] - alone["ranks"]["weights"]).norm() > 100 * WEIGHT_TOLERANCE


@pytest.mark.slow
def test_two_agents_train_as_two_nodes_with_no_shared_folder(dataset, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    agents = []
    for node in (0, 1):
        meeting = {"NNODES": 2, "NODE_RANK": node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "RECIPE": "window"}
        env = process_env(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path / f"node{node}", EXPORT="trellis", **meeting))
        command = [sys.executable, "-m", "golf.launch"]
        agents.append(subprocess.Popen(command, env=env, cwd=SCRIPT.parent))
    assert [agent.wait(timeout=300) for agent in agents] == [0, 0]
    two, one = read_result(tmp_path / "node0/run"), train(dataset, tmp_path / "one", EXPORT="trellis")
    assert two["environment"]["processes"] == 2 and not (tmp_path / "node1").exists()
    assert (two["val_tokens"], two["val_bytes"]) == (one["val_tokens"], one["val_bytes"])
    assert two["val_bpb"] == pytest.approx(one["val_bpb"], abs=2e-3)


@pytest.mark.slow
def test_a_loss_that_is_not_finite_stops_every_rank_and_names_the_step(dataset, tmp_path):
    done = run_script(tiny_env(DATA_PATH=dataset, OUT_DIR=tmp_path, SCALAR_LR=1e18), processes=2)
    assert done.returncode == 1 and "error: the loss or its gradient is not finite at step" in done.stderr
    assert not (tmp_path / "run/weights.pt").exists()
