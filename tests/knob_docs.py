"""Write docs/knobs.md from the declarations in Config:  .venv/bin/python tests/knob_docs.py"""

import dataclasses
import inspect
import re
import statistics
from pathlib import Path

import train_gpt as gpt

PAGE = Path(__file__).resolve().parent.parent / "docs/knobs.md"
INTRODUCTION = """# Knobs

A knob is a setting of the script, given as an environment variable. A size, count or threshold of 0, or an empty list
of layers, turns its feature off. A run warns of misspelt knobs, and of those that other settings leave without effect.

The first default is that of the `window` [recipe](recipes.md) on a GPU, and other recipes follow where they differ.
`contender` has `frontier`'s value unless it is named. A table's heading gives its knobs' scope, and
exceptions are marked.

| Scope | Meaning |
|---|---|
| model | Defines the network. Saved models carry it, and under `START_FROM` the file's value wins |
| maths | Changes the result. `RESUME=1` refuses a change, as it does for the model |
| evaluation | Changes only the score. `RESUME=1` with another value scores the same model again |
| local | Suits the run to a machine and changes rounding at most |
"""
PARENTS = {"contender": "frontier"}  # The other recipes are shown against `window`.


def shown(value):
    if value is None or value == "":
        return "unset"
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or "none"
    return f"{value:g}" if isinstance(value, float) else str(int(value) if isinstance(value, bool) else value)


def defaults(spec):
    values = {name: recipe.get(spec.name, spec.metadata["base"]) for name, recipe in gpt.RECIPES.items()}
    if spec.name == "embed_wd":  # It follows ADAM_WD.
        values = {name: gpt.Config.from_env({"RECIPE": name}).embed_wd for name in gpt.RECIPES}
    differing = [name for name, value in values.items() if value != values[PARENTS.get(name, "window")]]
    return "; ".join([shown(spec.default), *(f"{name} {shown(values[name])}" for name in differing)])


def sections():
    """By each heading in Config, its knobs and their comments."""
    specs, found = {spec.name: spec for spec in dataclasses.fields(gpt.Config)}, {}
    source = re.sub(r"^    (# .*\.)\n(.*_knob\(.*)", r"\2  \1", inspect.getsource(gpt.Config), flags=re.MULTILINE)
    for line in source.splitlines():
        if heading := re.fullmatch(r"    # ([\w ]+)", line):
            knobs = found[heading[1]] = []
        elif declared := re.fullmatch(r"    (\w+): .*_knob\(.*\)  # (.*)", line):
            knobs.append((specs.pop(declared[1]), declared[2]))
    assert not specs, f"no comment says what these do: {list(specs)}"
    return found


def row(spec, comment, usual_scope):
    scope = spec.metadata["scope"]
    name = f"`{spec.name.upper()}`" + ("" if scope == usual_scope else f" ({scope})")
    choices = ", ".join(f"`{choice}`" for choice in spec.metadata["choices"])
    meaning = comment.replace("<", "&lt;") + (f" One of {choices}." if choices else "")
    return f"| {name} | {defaults(spec)} | {meaning} |"


def page():
    lines = [INTRODUCTION.rstrip()]
    for heading, knobs in sections().items():
        usual_scope = statistics.mode(spec.metadata["scope"] for spec, _ in knobs)
        lines += ["", f"## {heading}", "", f"| Variable (scope: {usual_scope}) | Default | Meaning |", "|---|---|---|"]
        lines += [row(spec, comment, usual_scope) for spec, comment in knobs]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
