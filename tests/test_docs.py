"""The Python in the README and the manual runs, each page from top to bottom."""

import re
from pathlib import Path

import pytest

import probekit as pk

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore::probekit.errors.ProbekitWarning")
@pytest.mark.parametrize("page", list(filter(code_of, PAGES)), ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in code_of(page):
        exec(compile(block, str(page), "exec"), names)
    assert names["pk"] is pk


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "tutorials" / "README.md"]:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"^::: \S+\.(\w+)$", (ROOT / "docs" / "api.md").read_text(), re.M))
    public = {*pk.__all__, *pk.similarity.__all__, *pk.plots.__all__} - {"plots", "similarity"}
    assert public <= listed
