"""Where a run's script differs from the one that golf-trainer ships.

The installed train_gpt.py is no guide, since that is the file which people edit. So stock.json keeps a digest of each
definition, and tests/stock_script.py writes it.
"""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from golf.submit.outline import Definition

STOCK = Path(__file__).with_name("stock.json")
EARLIER_RELEASES = {  # By SHA-256.
    "7263b9b973eddc3234d42b6e05015c258b7395d1e1dd6532f79027c0a89b2592",
    "6f5e6b1a6e38414800f8ca8f68dfb683805f7e4a27266c7030d035ef3c45114c",
}


class Edits(NamedTuple):
    changed: list[Definition]  # Or added.
    removed: dict[str, str]  # The section of each.

    @property
    def sections(self) -> set[str]:
        return {definition.section for definition in self.changed} | set(self.removed.values())


def find_edits(source: str, outline: dict[str, Definition]) -> Edits:
    if hashlib.sha256(source.encode()).hexdigest() in EARLIER_RELEASES:
        return Edits([], {})
    sections = json.loads(STOCK.read_bytes())
    digests = {name: digest for section in sections.values() for name, digest in section.items()}
    changed = [definition for name, definition in outline.items() if digests.get(name) != definition.digest]
    removed = {name: title for title, section in sections.items() for name in section if name not in outline}
    return Edits(changed, removed)
