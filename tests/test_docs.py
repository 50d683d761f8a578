"""The code blocks of the README and the docs run, and their links lead somewhere."""

import re

import pytest

import shmvec
from tests.support import ROOT, run_script

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    assert run_script(code_of(page) + "\nprint('reached the end')", tmp_path).endswith("reached the end\n")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_every_example_is_listed():
    page = (ROOT / "docs/examples.md").read_text()
    assert [path.name for path in (ROOT / "examples").glob("*.py") if f"/{path.name})" not in page] == []


def test_the_members_that_pages_name_exist():
    """An attribute that is set on instances is found by its entry in the class's docstring."""
    named = {found for page in PAGES for found in re.findall(r"`([A-Z]\w+)\.(\w+)`", prose_of(page))}
    ours = [(getattr(shmvec, name), member) for name, member in named if name in shmvec.__all__]
    assert ours
    for cls, member in ours:
        assert hasattr(cls, member) or re.search(rf"^ +(\w+, )*{member}[,:]", cls.__doc__, re.MULTILINE)
