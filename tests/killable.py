"""Run the script, but send this rank a signal at a chosen moment: the n-th time that some function returns.

usage: killable.py FUNCTION N SIGNAL [RANK [DELAY]]
A delay, in seconds, lets the run go on meanwhile, so that the signal lands anywhere in the work that follows.
"""

import functools
import itertools
import os
import signal
import sys
import threading

import train_gpt as gpt


def main(function, count, name, rank="0", delay="0"):
    *path, last = function.split(".")
    owner, calls = functools.reduce(getattr, path, gpt), itertools.count(1)
    real, send = getattr(owner, last), functools.partial(os.kill, os.getpid(), signal.Signals[name])

    def counted(*args, **kwargs):
        result = real(*args, **kwargs)
        if next(calls) == int(count) and os.environ.get("RANK", "0") == rank:
            threading.Timer(float(delay), send).start() if float(delay) else send()
        return result

    setattr(owner, last, counted)
    return gpt.main()


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
