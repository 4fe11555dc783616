"""The manual's links, and the pages that other files name, exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = "benchmarks deploy examples fuzz native probe_agent probe_server proto scripts tests"


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text(encoding="utf-8"))


def anchors(page):
    """Return the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"(?m)^#+ (.+)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors(target))


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_lead_somewhere(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_the_readme_links_every_page():
    readme, *pages = PAGES
    assert set(pages) <= {ROOT / link.partition("#")[0] for link in links(readme)}


def test_pages_named_in_the_source_exist():
    files = [file for folder in FOLDERS.split() for file in (ROOT / folder).rglob("*")]
    named = [
        (file, link.decode())
        for file in [ROOT / "pyproject.toml", *files]
        if file.is_file() and file.suffix != ".pyc"
        for link in re.findall(rb"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_bytes())
    ]
    assert named
    assert [(file, link) for file, link in named if not leads_somewhere(link, PAGES[0])] == []


def test_the_files_that_the_architecture_names_exist():
    files = [str(file) for folder in FOLDERS.split() for file in (ROOT / folder).rglob("*")]
    named = re.findall(r"`([\w/]+\.(?:py|txt))`", prose(ROOT / "docs/architecture.md"))
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
