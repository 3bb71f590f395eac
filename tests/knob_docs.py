"""Write docs/knobs.md from the declarations in Config:  .venv/bin/python tests/knob_docs.py"""

import dataclasses
import inspect
import re
from pathlib import Path

import train_gpt as gpt

PAGE = Path(__file__).resolve().parent.parent / "docs/knobs.md"
INTRODUCTION = """# Knobs

Every knob is an environment variable. `RECIPE` picks a set of defaults and any other variable overrides it. A size,
count or threshold of 0, or an empty list of layers, turns its feature off. A run's first line names the recipe and
every override. Warnings name each knob that the other settings leave without effect, each name that is close to a
knob's, and the variables of the leaderboard's scripts that this one does not read.

| Scope | Meaning |
|---|---|
| model | Defines the network. Saved models carry it, and under `START_FROM` the file's value wins |
| maths | Changes the result. `RESUME=1` refuses a change, as it does for the model |
| evaluation | Changes only the score. `RESUME=1` with another value scores the same model again |
| local | Suits the run to a machine and changes rounding at most |

The default is the `window` recipe's on a GPU. `tests/knob_docs.py` writes this page from `Config`.
"""


def shown(value):
    if value is None:
        return ""
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return f"{value:g}" if isinstance(value, float) else str(int(value) if isinstance(value, bool) else value)


def page():
    specs, lines = {spec.name: spec for spec in dataclasses.fields(gpt.Config)}, [INTRODUCTION.rstrip()]
    source = re.sub(r"^    (# .*\.)\n(.*_knob\(.*)", r"\2  \1", inspect.getsource(gpt.Config), flags=re.MULTILINE)
    for line in source.splitlines():
        if heading := re.fullmatch(r"    # ([\w ]+)", line):
            lines += [
                "",
                f"## {heading[1]}",
                "",
                "| Variable | Default | Other recipes | Scope | Meaning |",
                "|---" * 5 + "|",
            ]
        elif declared := re.fullmatch(r"    (\w+): .*_knob\(.*\)  # (.*)", line):
            spec = specs.pop(declared[1])
            values = {name: recipe.get(spec.name, spec.metadata["base"]) for name, recipe in gpt.RECIPES.items()}
            if spec.name == "embed_wd":  # It follows ADAM_WD.
                values = {name: gpt.Config.from_env({"RECIPE": name}).embed_wd for name in gpt.RECIPES}
            others = ", ".join(f"{name} {shown(value)}" for name, value in values.items() if value != spec.default)
            choices = ", ".join(f"`{choice}`" for choice in spec.metadata["choices"])
            meaning = declared[2].replace("<", "&lt;") + (f" One of {choices}." if choices else "")
            lines.append(
                f"| `{spec.name.upper()}` | {shown(spec.default)} | {others} | {spec.metadata['scope']} | {meaning} |"
            )
    assert not specs, f"no comment says what these do: {list(specs)}"
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
