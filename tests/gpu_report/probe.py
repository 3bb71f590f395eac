"""Choose the attention back end and the kernels as a run does, and print what that finds."""

import dataclasses
import os
import sys

import train_gpt as gpt
from golf.bench.timing import local_job, usual_vocabulary
from golf.bench.workload import with_batch


def main():
    job = with_batch(local_job(os.environ), None)
    cfg = dataclasses.replace(job.cfg, vocab_size=usual_vocabulary(job.cfg))
    gpt.fit_machine(dataclasses.replace(job, cfg=cfg, log=gpt.Log()))


if __name__ == "__main__":
    try:
        main()
    except gpt.UserError as error:
        sys.exit(f"error: {error}")
