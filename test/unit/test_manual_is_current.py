"""The manual's links lead somewhere, and its reference and architecture keep up with the code."""

import inspect
import re
from pathlib import Path

import pytest

from pulsar_like import htcondor
from pulsar_like.htcondor.core.attempt import TRANSITIONS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
REFERENCE, ARCHITECTURE = ((ROOT / f"docs/{name}.md").read_text() for name in ("reference", "architecture"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    """A comment in a block of code is no heading."""
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


@each_page
def test_every_relative_link_and_anchor_resolves(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", prose(path))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_links_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@each_page
def test_no_page_installs_the_package_from_an_index(page):
    assert not re.findall(
        r"pulsar[_-]like\[[\w,]+\](?! @)|pip install [^`\n]*(?<=[ '])pulsar[_-]like\b(?!\S* @)", page.read_text()
    )


def is_documented(name, function, text):
    """Whether the text has a call of this name with the function's parameters, in their order."""
    wanted = [parameter for parameter in inspect.signature(function).parameters if parameter != "self"]
    calls = re.findall(rf"`{name}\(([^`]*)\)`", text)
    return wanted in [re.findall(r"(?:^|, )\*{0,2}(\w+)", call) for call in calls]


@pytest.mark.parametrize("name", htcondor.__all__)
def test_the_reference_has_every_public_name_with_its_arguments(name):
    value = getattr(htcondor, name)
    if inspect.isfunction(value) or (inspect.isclass(value) and not issubclass(value, Exception)):
        assert is_documented(name, value, REFERENCE)
    else:
        assert f"`{name}`" in REFERENCE


@pytest.mark.parametrize("name", ["Engine", "ScriptEngine", "Clusters", "Observer", "Ledger", "Destination"])
def test_the_reference_has_every_method(name):
    kind = getattr(htcondor, name)
    methods = [key for key in vars(kind) if key[0] != "_" and inspect.isfunction(getattr(kind, key))]
    assert methods and [key for key in methods if not is_documented(key, getattr(kind, key), REFERENCE)] == []


def test_the_architecture_names_files_that_exist_and_every_transition():
    for path in re.findall(r"`(\w+/[\w/.]*)`", ARCHITECTURE):
        assert (ROOT / path).exists() or (ROOT / "pulsar_like/htcondor" / path).exists(), path
    for event, phases in TRANSITIONS.items():
        for phase in phases:
            assert re.search(rf"(?m)^\| `{phase}` \|.*\|.*{event}", ARCHITECTURE), (phase, event)
