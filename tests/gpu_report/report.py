"""The two files that come home: the report, with what each process printed, and an archive of logs and traces."""

import collections
import io
import os
import shlex
import signal
import subprocess
import threading
import time
import zipfile
import zlib
from contextlib import suppress

from golf.files import write_whole

GRACE_SECONDS = 4  # Between asking a process to end and ending it.
HEAD_LINES, TAIL_LINES, LINE_CHARACTERS = 400, 100, 1000  # What is kept of a process's output.
ARCHIVE_BYTES = 15 * 2**20


class Failed(Exception):
    """A stage did not do what it should. The message is its outcome."""


def end_group(process):
    """End a process and all that it started. torchrun's workers are in groups of their own, so it is asked first."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class Report:
    def __init__(self, path, afresh=False):
        self.path = path
        self.archive = path.with_name(f"{path.stem}-files.zip")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("w" if afresh else "a").close()

    def say(self, line):
        print(line, flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def call(self, command, variables, env, deadline):
        """Run a command into the report, with `variables` shown and `env` not. Returns its lines, or raises Failed."""
        self.say("$ " + shlex.join([*(f"{name}={value}" for name, value in variables.items()), *map(str, command)]))
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, env=env | variables, errors="replace", start_new_session=True, **pipes)
        lines = []
        reader = threading.Thread(target=self._copy, args=(process.stdout, lines), daemon=True)
        reader.start()
        try:
            status = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            raise Failed("out of time; name it alone to run it again, with the graphs that it compiled") from None
        finally:
            end_group(process)
            reader.join(2)  # A process that left the group may hold the pipe open for ever.
        if status:
            cause = next((line for line in reversed(lines) if "error: " in line.lower()), "")
            raise Failed(f"exit status {status}. {cause[:200]}".strip())
        return lines

    def _copy(self, stream, lines):
        """The start of the output as it comes, and then only its end, so that no flood can swell the report."""
        tail = collections.deque(maxlen=TAIL_LINES)
        count = 0
        with stream:
            for count, line in enumerate(stream, 1):
                kept = line.rstrip()[:LINE_CHARACTERS]
                if count > HEAD_LINES:
                    tail.append(kept)
                else:
                    lines.append(kept)
                    self.say(kept)
        if left_out := max(0, count - HEAD_LINES - TAIL_LINES):
            self.say(f"({left_out} lines left out)")
        lines += tail
        for line in tail:
            self.say(line)

    def pack(self, folder, paths):
        """Write the archive, with as many of these files of `folder` as fit, the first ones first."""
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in paths:
                if content.tell() + len(zlib.compress(path.read_bytes())) < ARCHIVE_BYTES:
                    archive.write(path, path.relative_to(folder))
                else:
                    self.say(f"{path} does not fit into {self.archive.name}")
        write_whole(self.archive, content.getvalue())
