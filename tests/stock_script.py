"""Writes golf/submit/stock.json, by which `golf record` tells an edited script. Run it after changing train_gpt.py."""

import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from golf.submit.edits import STOCK  # noqa: E402
from golf.submit.outline import definitions  # noqa: E402


def table():
    sections = {}
    for name, definition in definitions((ROOT / "train_gpt.py").read_text(encoding="utf-8")).items():
        sections.setdefault(definition.section, {})[name] = definition.digest
    return json.dumps(sections, indent=1) + "\n"


if __name__ == "__main__":
    STOCK.write_text(table())
