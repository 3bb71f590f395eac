"""A loopback server that answers as the Hugging Face hub does for data set files, with faults on request."""

import hashlib
import json
import re
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from data_support import encode, prose, shard_bytes

COMMIT = "c0ffee" * 6 + "1234"
MAIN = "willdepueoai/parameter-golf"
TRAIN = [f"fineweb_train_{index:06d}.bin" for index in range(3)]
VAL = "fineweb_val_000000.bin"


def listing(name):
    stats = {"files_train": 3, "files_val": 1, "docs_val": 5, "docs_train": 15}
    return {
        "tokenizers": [{"name": "sp", "model_path": "tokenizers/hosted.model"}],
        "datasets": [{"name": name, "tokenizer_name": "sp", "stats": stats}],
    }


def host(hub, repo, manifest, model):
    """Serve this manifest, with a few tokens in each shard that it promises."""
    files = {"manifest.json": json.dumps(manifest).encode()}
    files.update({tokenizer["model_path"]: model.read_bytes() for tokenizer in manifest["tokenizers"]})
    for dataset in manifest["datasets"]:
        folder, tokens = f"datasets/{dataset['name']}", encode(model, prose(1))
        files[f"{folder}/{VAL}"] = shard_bytes(encode(model, prose(5, seed=1)))
        files[f"{folder}/fineweb_val_bytes_000000.bin"] = shard_bytes([0, 1])
        for index in range(dataset["stats"]["files_train"]):
            files[f"{folder}/fineweb_train_{index:06d}.bin"] = shard_bytes([*tokens, 4 + index])
    hub.files.update({(repo, f"datasets/{path}"): content for path, content in files.items()})


def etag(name, content):
    """SHA-256 for large-file storage, and the git hash for the small files kept in git."""
    if name.endswith(".json"):
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
    return hashlib.sha256(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        match = re.fullmatch(f"/datasets/([^/]+/[^/]+)/resolve/(?:main|{COMMIT})/(.+)", self.path)
        name = self.path.rpartition("/")[2]
        self.server.requests.append((self.command, name))
        content = self.server.files.get(match.groups()) if match else None
        faults = self.server.faults[self.command, name]
        fault = faults.pop(0) if faults else None
        if content is None:
            self.reply(404, {"X-Error-Code": "EntryNotFound"})
        elif isinstance(fault, int):
            self.reply(fault, {"Retry-After": "0"})
        elif fault == "redirected":
            self.reply(302, {"Location": self.server.url + self.path})
        else:
            self.send_file(name, content, fault)

    do_HEAD = do_GET

    def send_file(self, name, content, fault):
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")[0])
        start = 0 if fault == "whole" else start
        body = content[start:]
        headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{self.server.etag(name, content)}"', "Content-Length": len(body)}
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        self.reply(206 if start else 200, headers)
        if callable(fault):
            fault()
        if self.command == "GET":
            self.server.starts.append(start)
            self.wfile.write({"cut": body[: len(body) // 2], "garbled": body[:-1] + b"\xff"}.get(fault, body))

    def reply(self, status, headers):
        self.send_response(status)
        for key, value in {"Content-Length": 0, **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()

    def log_message(self, *_):
        """Tests read `requests` instead."""


class Hub(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}  # (repository, path) -> content
        # (method, file name) -> for each request a status, a function, "cut", "garbled", "whole" or "redirected"
        self.faults = defaultdict(list)
        self.etag = etag  # A mirror may tag its files otherwise.
        self.requests = []
        self.starts = []  # The first byte of each body that was sent.

    def downloads(self):
        return sorted(name for method, name in self.requests if method == "GET")
