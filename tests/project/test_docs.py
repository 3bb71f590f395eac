import re

import knob_docs
import pytest
from support import ROOT

from golf import cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "data/README.md", ROOT / "records/README.md"]


def test_the_knob_page_is_current():
    assert knob_docs.PAGE.read_text() == knob_docs.page(), "run tests/knob_docs.py"


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_command_is_in_the_manual_and_every_page_in_the_readme():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in cli.COMMANDS if f"golf {name}" not in manual] == []
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_requirements_are_the_projects():
    requirements = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert [line for line in requirements if f'"{line}"' not in (ROOT / "pyproject.toml").read_text()] == []
