"""The README and docs/ stay true: their examples run, their links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from tutorial_code.cli.arguments import build_parser, parse_arguments

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# This page shows pieces of notebook cells, which cannot run alone. Their syntax is still checked.
PAGES_OF_FRAGMENTS = {"chapters.md"}


def parse(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def code_blocks(page, *languages):
    return [t for t in parse(page) if t.type == "fence" and t.info.strip() in languages]


def links(page):
    for block in parse(page):
        for token in [block, *(block.children or [])]:
            if token.type in ("link_open", "image"):
                yield token.attrs.get("href") or token.attrs["src"]
            elif token.type in ("html_block", "html_inline"):
                yield from re.findall(r'(?:href|src|srcset)="([^"]+)"', token.content)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    tokens = parse(page)
    titles = [tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def name_of(page):
    return page.name


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.exists() and code_blocks(page, "python", "py")],
    ids=name_of,
)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    """A page is one program: each block may use the names of those above it."""
    program = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", program)
    monkeypatch.chdir(tmp_path)
    for block in code_blocks(page, "python", "py"):
        # The blank lines make a traceback give the page's own line numbers.
        source = "\n" * (block.map[0] + 1) + block.content
        code = compile(source, str(page), "exec")
        if page.name not in PAGES_OF_FRAGMENTS:
            exec(code, vars(program))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_relative_links_resolve(page):
    for link in links(page):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        assert target.exists(), f"{page.name} links to {link}, which does not exist"
        if url.fragment and target.suffix == ".md":
            assert unquote(url.fragment) in anchors(target), f"{page.name}: no heading for {link}"


def test_the_readme_leads_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(ROOT / "README.md")}
    assert [page.name for page in PAGES[1:] if page not in linked] == []


def test_the_command_lines_page_has_every_flag_and_no_other():
    flag = r"(?<![\w-])--[a-z][a-z-]+"
    page = (ROOT / "docs/cli.md").read_text(encoding="utf-8")
    assert set(re.findall(flag, page)) == set(re.findall(flag, build_parser().format_usage())) | {
        "--help"
    }


def test_the_command_line_examples_are_accepted():
    command = r"(?:^|\| )(?:tutorial-code|python3? -m tutorial_code|python3 run\.py generate) (.*)"
    examples = [
        shlex.split(arguments, comments=True)
        for page in PAGES
        for block in code_blocks(page, "sh", "bash")
        for arguments in re.findall(command, block.content.replace("\\\n", " "), re.MULTILINE)
    ]
    assert examples
    for arguments in examples:
        if "--help" not in arguments:
            parse_arguments(arguments)
