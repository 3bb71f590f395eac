"""The layout of a kit: what `tests/gpu-report prepare` makes for a machine with no network."""

import hashlib
from pathlib import Path

from golf.data.layout import read_state, write_json
from golf.places import ROOT

DEFAULT_KIT = ROOT / "build/gpu-kit"
FORMAT = "golf-gpu-kit"


def script_version():
    return hashlib.sha256((ROOT / "train_gpt.py").read_bytes()).hexdigest()[:12]


class Kit:
    def __init__(self, folder):
        self.folder = Path(folder).absolute()
        self.wheels = self.folder / "wheels"
        self.data = self.folder / "data"
        self.prices = self.folder / "prices"
        self.fa3 = self.folder / "fa3"
        self.index = self.folder / "kit.json"

    def price_list(self, stage, attention):
        return self.prices / f"{stage}-{attention}.json"

    def sizes(self):
        files = [path for path in sorted(self.folder.glob("*/*")) if path.is_file()]
        return {str(path.relative_to(self.folder)): path.stat().st_size for path in files}

    def seal(self):
        write_json(self.index, FORMAT, {"sizes": self.sizes()})

    def is_whole(self):
        listed = read_state(self.index, FORMAT).get("sizes")
        return listed is not None and listed.items() <= self.sizes().items()
