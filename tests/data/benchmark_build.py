"""Time `golf data build` and `golf data audit` on a corpus and on ten times as much, beside SentencePiece alone.

    python tests/data/benchmark_build.py TRAIN.jsonl[.xz] VAL.jsonl[.xz] TOKENIZER.model

The commands are timed whole, from the start of Python to the last file. SentencePiece is timed only while it encodes
text that is already in memory, on as many threads as the build has workers. Needs Linux, for the memory figures.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import sentencepiece

from golf.console import format_table
from golf.data.build.documents import Reader
from golf.data.build.inputs import Input
from golf.data.workers import usable_cores

LIBRARY_BATCH = 1024  # Documents.


def peaks_of_family(pid):
    """Peak resident bytes of a process and of each of its children."""
    peaks = {}
    for path in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError, KeyError):
            status = dict(line.split(":", 1) for line in path.read_text().splitlines())
            if pid in (int(status["Pid"]), int(status["PPid"])):
                peaks[status["Pid"]] = 1024 * int(status["VmHWM"].split()[0])
    return peaks


def time_command(*words):
    start, next_look, peaks = time.perf_counter(), 0, {}
    command = [sys.executable, "-m", "golf", "data", *map(str, words)]
    pid = (process := subprocess.Popen(command, stdout=subprocess.DEVNULL)).pid
    while not (ended := os.wait4(pid, os.WNOHANG))[0]:
        if time.perf_counter() > next_look:  # Seldom, since looking takes CPU time from the command.
            peaks |= peaks_of_family(pid)
            next_look = time.perf_counter() + 0.5
        time.sleep(0.02)
    process.returncode, usage = os.waitstatus_to_exitcode(ended[1]), ended[2]
    if process.returncode:
        sys.exit(f"{command} exited with {process.returncode}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, sum(peaks.values())


def time_library(model, texts, threads):
    processor = sentencepiece.SentencePieceProcessor(model_file=str(model))
    start, cpu_start = time.perf_counter(), time.process_time()
    for at in range(0, len(texts), LIBRARY_BATCH):
        processor.encode(texts[at : at + LIBRARY_BATCH], add_bos=True, num_threads=threads)
    return time.perf_counter() - start, time.process_time() - cpu_start, 0


def measure(args, texts, times, folder):
    """Each task's (seconds, CPU seconds, peak bytes) per round. The sides take turns, so that noise hits both."""
    source, out, results = folder / "train.jsonl", folder / "out", defaultdict(list)
    with source.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in texts * times)
    options = ["--tokenizer", args.tokenizer, "--workers", args.workers]
    for _ in range(args.rounds):
        results["sentencepiece"].append(time_library(args.tokenizer, texts * times, args.workers))
        results["build"].append(time_command("build", source, "--val", args.val, "--out", out, "--overwrite", *options))
        results["audit"].append(time_command("audit", out, *options))
    return {task: [statistics.median(column) for column in zip(*rounds)] for task, rounds in results.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("train", "val", "tokenizer"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="copies of the training text")
    parser.add_argument("--rounds", type=int, default=3, help="the table gives medians")
    parser.add_argument("--workers", type=int, default=usable_cores())
    args = parser.parse_args()
    texts = [document.decode() for document in Reader().read([Input(args.train, "json")])]
    megabytes, rows = sum(len(text.encode()) for text in texts) / 1e6, []
    for times in args.times:
        with tempfile.TemporaryDirectory() as folder:
            results = measure(args, texts, times, Path(folder))
        wall, cpu, _ = results["sentencepiece"]
        for task, (seconds, cpu_seconds, peak) in results.items():
            share = f"{wall / seconds:.0%} ({cpu / cpu_seconds:.0%} by CPU)" if task == "build" else None
            figures = [f"{seconds:.1f}", f"{cpu_seconds:.1f}", round(peak / 1e6) or None, share]
            rows.append([round(megabytes * times), task, *figures])
    print(format_table(["text MB", "task", "seconds", "CPU seconds", "peak MB", "of SentencePiece's speed"], rows))


if __name__ == "__main__":
    main()
