"""The files that an entry must have, and whether its script is the one that ran."""

import ast
import hashlib
import lzma
import warnings
from pathlib import Path

from golf.console import FAULT, OK, UNCHECKED, WARNING
from golf.errors import UserError
from golf.runs import rules
from golf.runs.entry import Entry
from golf.script.source import is_packed, source_beside
from golf.submit.checks.figures import check_readme_figures
from golf.submit.checks.outcomes import Outcomes


def _script(entry: Entry) -> Path | None:
    """train_gpt.py, or else the likeliest script of another name."""
    sizes = {size for log in entry.logs for size in (log.bytes_code, log.bytes_source)}
    scripts = [path for path in sorted(entry.folder.glob("*.py")) if path.is_file()]
    scripts = [path for path in scripts if not path.name.endswith(".source.py")]
    ranked = [path for path in scripts if path.name == "train_gpt.py"]
    ranked += [path for path in scripts if path.stat().st_size in sizes]
    ranked += [path for path in scripts if "train" in path.name]
    return next(iter(ranked), None)


def _readme(entry: Entry) -> Path | None:
    found = [path for path in entry.folder.glob("*") if path.name.lower().startswith("readme") and path.is_file()]
    return min(found, key=lambda path: (path.name != "README.md", path.name), default=None)


def is_excerpt(entry: Entry) -> bool:
    """Logs and figures alone, copied out for checking. Under a track's folder, or written by us, it is an entry."""
    filed = entry.folder.resolve().parent.name.endswith("_16mb") or "format_version" in entry.claims
    return not (filed or _script(entry) or _readme(entry))


def _is_packed_size(source: bytes, counted: int) -> bool:
    """Late records ship readable source, and count what it would weigh minified, compressed and in base85."""
    return counted < len(source) / 2 and 0.8 < 1.25 * len(lzma.compress(source)) / counted < 2.5


def _other_size(entry: Entry, name: str, source: bytes, counted: int) -> Outcomes:
    models = [log.bytes_total - log.bytes_code for log in entry.logs if log.bytes_total and log.bytes_code]
    total = max(models, default=0) + len(source)
    declared = any(log.bytes_source and len(source) < 1.1 * log.bytes_source for log in entry.logs)
    breaks = (
        total > rules.ARTIFACT_BYTES and counted < len(source) and not (declared or _is_packed_size(source, counted))
    )
    yield (
        FAULT if breaks else WARNING,
        f"{name} has {len(source):,} bytes, not the logs' {counted:,}: that makes {total:,}",
    )


def _script_against_logs(entry: Entry, script: Path) -> Outcomes:
    source = script.read_bytes()
    forms = [source, source.replace(b"\r\n", b"\n")]  # A checkout on Windows may have changed the line ends.
    hashes = {str(launch["code_sha256"]) for log in entry.logs for launch in log.launches}
    sizes = {log.bytes_code for log in entry.logs if log.bytes_code}
    if hashes and not hashes <= {hashlib.sha256(form).hexdigest() for form in forms}:
        yield FAULT, f"{script.name} is not the file that ran, or not the only one: the logs give another SHA-256"
    elif not sizes:
        yield UNCHECKED, "no log gives the size of the code"
        worst = entry.worst("bytes_total")
        if worst and worst[0] <= rules.ARTIFACT_BYTES < (total := worst[0] + len(forms[1])):
            yield WARNING, f"if the logs' {worst[0]:,} bytes leave out {script.name}, the total is {total:,}"
    elif sizes <= set(map(len, forms)):
        yield OK, f"{script.name} has the {'SHA-256 and the ' if hashes else ''}size that the logs give"
    else:
        yield from _other_size(entry, script.name, forms[1], max(sizes - set(map(len, forms))))


def _syntax(script: Path) -> Outcomes:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(script.read_bytes(), feature_version=(3, 10))
    except (SyntaxError, ValueError) as error:
        yield WARNING, f"{script.name} does not parse as Python 3.10, which import checks use: {error}"


def _readable_source(script: Path | None) -> Path | None:
    """A packed script's source is there to be read. Nothing runs it, so it is no code that goes uncounted."""
    source = script and source_beside(script)
    return source if script and source and source.is_file() and is_packed(script.read_bytes()) else None


def check_script(entry: Entry) -> Outcomes:
    if not (script := _script(entry)):
        yield UNCHECKED if is_excerpt(entry) else FAULT, "there is no train_gpt.py, so its size could not be checked"
        return
    if script.name != "train_gpt.py":
        yield WARNING, f"there is no train_gpt.py; {script.name} is taken for it"
    yield from _script_against_logs(entry, script)
    yield from _syntax(script)
    others = [path.name for path in sorted(entry.folder.glob("*.py")) if path not in (script, _readable_source(script))]
    if others:
        yield WARNING, f"code outside {script.name} is not counted: {', '.join(others)}"


def check_source(entry: Entry) -> Outcomes:
    script = _script(entry)
    if not (script and (source := _readable_source(script))):
        return
    try:
        from golf.script.match import packs_to  # It needs python-minifier, which the other checks do without.

        same = packs_to(source, script)
    except (ImportError, UserError) as error:
        yield UNCHECKED, f"{source.name} could not be matched to {script.name}: {error}"
        return
    if same is None:
        yield UNCHECKED, f"{source.name} minifies to other code here, but another minifier packed {script.name}"
    elif same:
        yield OK, f"{source.name} is the program that {script.name} unpacks to; it does not run and is not counted"
    else:
        yield FAULT, f"{source.name} is not the program that {script.name} unpacks to"


def check_readme(entry: Entry) -> Outcomes:
    if not (readme := _readme(entry)):
        yield UNCHECKED if is_excerpt(entry) else FAULT, "there is no README.md"
    elif entry.logs:
        yield from check_readme_figures(entry, readme)
