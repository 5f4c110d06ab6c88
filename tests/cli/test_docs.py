"""The links in the Markdown, and the paths that the docs and the source name in each other."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE_FOLDERS = "actors", "api", "benchmarks", "kernels", "tests", "warmslot"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(path):
    return path.read_text(encoding="utf-8")


def prose_of(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Yields the file and the anchor of each relative link."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def broken_links(page):
    return [
        (path.name, anchor)
        for path, anchor in links_of(page)
        if not path.exists() or (anchor and anchor not in anchors_of(path))
    ]


def missing_sources(text):
    """Returns the named paths and `python -m` modules that do not exist. A path must start at the repository's root."""
    folders = "|".join(SOURCE_FOLDERS)
    paths = [path.rstrip(".") for path in re.findall(rf'(?<![\w/.~"-])(?:{folders})/[\w/.*-]*', text)]
    modules = [name.replace(".", "/") for name in re.findall(rf"python -m ((?:{folders})(?:\.\w+)*)", text)]
    return [path for path in paths if not any(ROOT.glob(path))] + [
        module for module in modules if not any(ROOT.glob(f"{module}.py")) and not (ROOT / module).is_dir()
    ]


@each_page
def test_every_link_and_anchor_resolves(page):
    assert broken_links(page) == []


@each_page
def test_every_source_path_that_a_page_names_exists(page):
    assert missing_sources(text_of(page)) == []


def test_every_page_that_the_source_names_exists():
    sources = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.py")]
    sources += [ROOT / "Makefile", *ROOT.glob("*.yaml"), *ROOT.glob("*.toml")]
    named = {
        (str(source.relative_to(ROOT)), page)
        for source in sources
        for page in re.findall(r"\bdocs/[\w/-]+\.md", text_of(source))
    }
    assert named
    assert [(source, page) for source, page in sorted(named) if not (ROOT / page).is_file()] == []


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in links_of(ROOT / "README.md")}
    assert [page.name for page in PAGES if page.name != "README.md" and page.resolve() not in linked] == []


def test_the_checks_notice_what_is_broken(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# The `-c` flag\n[a](#the--c-flag) [b](a.md#gone) [c](b.md) `[d](code)`\n```\n# gone\n```\n")
    assert broken_links(page) == [("a.md", "gone"), ("b.md", "")]
    text = "See tests/cli/. `api/gone.py`, ~/.cache/warmslot/x, python -m benchmarks.report, python -m tests.gone"
    assert missing_sources(text) == ["api/gone.py", "tests/gone"]
