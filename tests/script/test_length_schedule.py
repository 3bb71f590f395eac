"""TRAIN_SEQ_SCHEDULE under a clock, as a record attempt has it."""

import pytest

import train_gpt as gpt

LENGTHS = {0.09: 1024, 0.11: 2048, 0.69: 2048, 0.71: 3072}  # By the share of the run: contender's schedule.
VARIABLES = {"RECIPE": "contender", "MAX_WALLCLOCK_SECONDS": "600", "ITERATIONS": "10000", "USE_GPTQ": "0"}


@pytest.mark.parametrize(("share", "length"), LENGTHS.items())
def test_the_length_follows_whichever_of_the_clock_and_the_steps_is_ahead(share, length):
    cfg = gpt.Config.from_env(VARIABLES)
    assert gpt.plan_step(cfg, step=100, seconds=600 * share).seq_len == length
    assert gpt.plan_step(cfg, step=round(10000 * share), seconds=6).seq_len == length
