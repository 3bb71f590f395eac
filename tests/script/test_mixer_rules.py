"""The mixer keeps the challenge's rules, with the store on, on one process and on several."""

import functools
import math
import subprocess

import mixer_support
import pytest
import torch
from mixer_support import ALONE, CHANGES, MODES, measure_all, scorecard, text
from support import launcher, process_env

CASES = [(1, "plain"), (1, "sliding"), *((processes, mode) for processes in (1, 2, 3) for mode in ("stream", "lora"))]
every_case = pytest.mark.parametrize(("processes", "mode"), CASES)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    @functools.cache
    def on(processes):
        if processes == 1:
            return measure_all(ALONE, MODES)
        out = tmp_path_factory.mktemp("ranks")
        subprocess.run(
            [*launcher(processes), mixer_support.__file__, out], env=process_env({}), check=True, timeout=600
        )
        return torch.load(out / f"{processes - 1}.pt")

    return on


def assert_same(a, b, tolerance=2e-5):
    torch.testing.assert_close(a, b, atol=tolerance, rtol=0)


@every_case
def test_changing_a_token_or_a_later_document_leaves_every_earlier_loss_as_it_was(measured, processes, mode):
    results = measured(processes)[mode]
    before = results["losses"]
    assert (before - results["unmixed"])[25:].abs().median() > 0.01  # The mixer is at work.
    for (position, _), after in zip(CHANGES, results["changed"], strict=True):
        assert_same(before[: position - 1], after[: position - 1])
        assert before[position - 1] != after[position - 1]
    assert_same(before[:118], results["other_end"][:118])


@every_case
def test_the_probabilities_of_all_next_tokens_sum_to_one(measured, processes, mode):
    losses = torch.stack(measured(processes)[mode]["each_next"])
    assert losses.neg().exp().sum().item() == pytest.approx(1, abs=1e-5)


@every_case
def test_each_target_is_mixed_once_and_as_on_one_process(measured, processes, mode):
    results = measured(processes)[mode]
    assert results["mixed"] == len(text()) - 1
    assert_same(results["losses"], measured(1)[mode]["losses"], 2e-3)


@every_case
def test_the_unmixed_losses_are_those_of_a_run_with_no_mixer(measured, processes, mode):
    assert_same(measured(processes)[mode]["unmixed"], scorecard(mode, text(), MIXER_ENABLED=0).nats, 2e-4)


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_on_random_tokens_it_does_not_beat_chance(measured, processes):
    gains = math.log(32) - measured(processes)["random"]
    assert gains.abs().max() > 1e-3 and gains.mean() < 2 * gains.std() / math.sqrt(len(gains))
