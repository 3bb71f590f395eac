"""A clock for the script on which only a model's forward passes take time."""

import train_gpt as gpt

HIDDEN = gpt.GPT.hidden


class PassClock:
    def __init__(self, monkeypatch, seconds):
        """`seconds` gives a pass's duration from the number of passes before it."""
        self.now = 0.0
        self.passes = 0

        def hidden(*args):
            self.now += seconds(self.passes)
            self.passes += 1
            return HIDDEN(*args)

        monkeypatch.setattr(gpt.GPT, "hidden", hidden)
        monkeypatch.setattr(gpt.time, "perf_counter", lambda: self.now)
