"""Speaks tokenmonsterserver's pipe protocol and answers from a JSON file of recorded ids.

A text recorded as "die" or "hang" does that. It also fails unless an empty text follows each real one.
"""

import io
import json
import struct
import sys
from pathlib import Path

VERSION_JOB, TOKENIZE_JOB, LOAD_JOB = 0, 1, 10


def tokenize(payload, recorded):
    [count] = struct.unpack("<I", payload.read(4))
    texts = [payload.read(*struct.unpack("<Q", payload.read(8))).decode() for _ in range(count)]
    assert count and count % 2 == 0 and not any(texts[1::2])
    body = struct.pack("<I", count)
    for ids in (recorded[text] if text else [] for text in texts):
        if ids == "hang":
            sys.stdin.buffer.read()
        if ids in ("die", "hang"):
            sys.exit()
        body += struct.pack(f"<Q{len(ids)}H", 2 * len(ids), *ids)
    return struct.pack("<BQ", 0, len(body)) + body


def main():
    recorded = json.loads(Path(sys.argv[1]).read_text())
    while header := sys.stdin.buffer.read(12):
        job, _, length = struct.unpack("<BIQ", header + b"\0")
        payload = io.BytesIO(sys.stdin.buffer.read(length))
        replies = {VERSION_JOB: struct.pack("<BQ", 1, 5), LOAD_JOB: struct.pack("<BQ", 1, 0)}
        reply = tokenize(payload, recorded) if job == TOKENIZE_JOB else replies.get(job, struct.pack("<BQ", 2, 0))
        sys.stdout.buffer.write(reply)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
