"""What a reviewer should read in the entry's script: its edits, and the lines that keep the challenge's rules."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from golf.files import read_text
from golf.submit.edits import find_edits
from golf.submit.markdown import code, table
from golf.submit.outline import Definition, definitions

MOST_NAMED = 40
SCORE_FIRST = "# Score first"  # The script marks each place where the order of two statements keeps that rule.
LEARNERS = {"sgd": "Sgd", "lora": "Lora"}  # By TTT_MODE, a word in the name of the definition that has its mark.


class Listing:
    """The readable script, as it is named in the entry."""

    def __init__(self, path: Path) -> None:
        source = read_text(path)
        self.file = path.name
        self.outline = definitions(source)
        self.edits = find_edits(source, self.outline)

    def _link(self, definition: Definition, line: int = 0) -> str:
        return f"[{code(definition.name)}]({self.file}#L{line or definition.line})"

    def _named(self, *names: str) -> list[str]:
        """A fork may lack any of them."""
        return [self._link(self.outline[name]) for name in names if name in self.outline]

    def _marked(self, word: str) -> list[str]:
        definitions = [each for each in self.outline.values() if word.lower() in each.name.lower()]
        marks = [(each, number) for each in definitions for number, line in each.lines.items() if SCORE_FIRST in line]
        return [self._link(*mark) for mark in marks] or self._named(word)

    def _learning(self, knobs: Mapping[str, Any]) -> list[str]:
        links = self._marked(LEARNERS.get(knobs["ttt_mode"], knobs["ttt_mode"])) if knobs.get("ttt_enabled") else []
        return links + (self._named("Mixer.learn") if knobs.get("mixer_enabled") else [])

    def edits_in_words(self) -> Iterator[str]:
        changed, removed = self.edits
        if not changed and not removed:
            yield "The script is golf-trainer's own, with no edit to its code."
            return
        yield "**The script was edited.** It differs from golf-trainer's own as follows."
        for verb, names in (("Changed or added", map(self._link, changed)), ("Removed", map(code, removed))):
            if listed := list(names):
                more = f" and {len(listed) - MOST_NAMED} more" if len(listed) > MOST_NAMED else ""
                yield f"{verb}: {', '.join(listed[:MOST_NAMED])}{more}."

    def rules(self, knobs: Mapping[str, Any]) -> str:
        learns = knobs.get("ttt_enabled") or knobs.get("mixer_enabled")
        mixing = ["corrected_tiles", "Mixer.score_tile", "Mixer.observe"] if knobs.get("mixer_enabled") else []
        rows = {
            "Causal: a prediction depends only on the artifact and earlier tokens": self._named(
                "forward_pass", "GPT.hidden", *mixing[2:]
            ),
            "Normalised: a whole distribution exists before its target is seen": self._named(
                "token_losses", *mixing[:2]
            ),
            "Score, then update: a loss is final before anything learns from its target": (
                self._learning(knobs) if learns else ["No setting learns from the validation text"]
            ),
            "One pass: each target is scored once": self._named("Scorecard.close") or self._named("Scorecard"),
            "The clock on training": self._named("Clock", "out_of_time"),
            "The count of bytes": self._named("Tokenizer.target_bytes", "Dataset._count_bytes", "bits_per_byte"),
        }
        return table(
            ["rule", "where"], ([rule, ", ".join(links) or "Not found by name"] for rule, links in rows.items())
        )
