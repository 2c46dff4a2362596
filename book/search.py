"""What search.js needs beside mdBook's index, which knows sections but not the rows of tables."""

import json
import posixpath
from collections import Counter
from collections.abc import Iterator
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from .prose import slug

ROWS_FILE = "book/search-rows.generated.js"  # book.toml loads it
POINTER = "Explained in"  # a row under this heading also leads a search to the sections it links


def search_rows(pages: list[dict[str, Any]], sources: list[dict[str, Any]]) -> bytes:
    """A script that holds the rows of every page's tables, and says which pages are source code."""
    rows = [row for page in pages for row in _rows(page["content"], _url(page))]
    found = {"rows": rows, "sources": [_url(page) for page in sources]}
    return f"window.bookSearch = {json.dumps(found)};\n".encode()


def _url(page: dict[str, Any]) -> str:
    return page["path"].removesuffix(".md") + ".html"


def _rows(markdown: str, url: str) -> Iterator[dict[str, Any]]:
    section, seen = url, Counter[str]()
    for block in SyntaxTreeNode(MarkdownIt().enable("table").parse(markdown)).children:
        if block.type == "heading":
            anchor = slug(_text(block))
            if block.tag <= "h3":  # mdBook's index does not split a page at lower headings
                section = f"{url}#{anchor}" + (f"-{seen[anchor]}" if seen[anchor] else "")
            seen[anchor] += 1
        elif block.type == "table":
            header, *body = (row.children for part in block.children for row in part.children)
            points = _text(header[-1]) == POINTER
            for cells in body:
                name, *rest = map(_text, cells[:-1] if points else cells)
                links = [node for node in cells[-1].walk() if points and node.type == "link"]
                targets = [posixpath.join(url, "..", str(link.attrs["href"])) for link in links]
                yield {
                    "section": section,
                    "name": name,
                    "text": " ".join(rest),
                    "explainedIn": [posixpath.normpath(target) for target in targets],
                }


def _text(node: SyntaxTreeNode) -> str:
    return "".join(part.content for part in node.walk() if part.type in ("text", "code_inline"))
