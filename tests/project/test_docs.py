import re

import knob_docs
import pytest
from support import ROOT

from golf import cli

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "data/README.md", ROOT / "records/README.md"]


def test_the_knob_page_is_current():
    assert knob_docs.PAGE.read_text() == knob_docs.page(), "run tests/knob_docs.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_command_is_in_the_manual_and_every_page_in_the_readme():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in cli.COMMANDS if f"golf {name}" not in manual] == []
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_requirements_are_the_projects():
    requirements = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert [line for line in requirements if f'"{line}"' not in (ROOT / "pyproject.toml").read_text()] == []
