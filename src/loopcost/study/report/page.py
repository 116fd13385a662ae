"""Render executed notebooks, with nbconvert, as one page that needs no network."""

import base64
import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

import nbformat
from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup
from nbconvert import TemplateExporter
from nbconvert.preprocessors import ClearOutputPreprocessor
from nbformat import NotebookNode
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from loopcost import shipped
from loopcost.study.report import links, outline

CHAPTERS = (
    "summary", "pallas_loop", "machine_code", "universal_transformer", "traffic",
    "checkpointed_scan", "halting", "small_loops", "methods",
)  # fmt: skip
RICHEST_FIRST = [
    "image/png",
    "image/jpeg",
    "image/svg+xml",
    "text/markdown",
    "text/html",
    "text/plain",
]
DOWNLOADS = {
    "svg": ("SVG", "image/svg+xml"),
    "csv": ("CSV", "text/csv"),
    "md": ("Markdown", "text/markdown"),
}
FOUR_CURVES = "four-curves.md"


def _python(code: str, language: str = "python", _: str = "") -> str:
    return (
        highlight(code, PythonLexer(), HtmlFormatter(nowrap=True)) if language == "python" else ""
    )


# With HTML off, no text in a notebook or a run can become markup.
_MARKDOWN = (
    MarkdownIt("commonmark", {"html": False, "highlight": _python}).enable("table").disable("image")
)


@dataclass
class Page:
    folder: Path
    """Where the page will lie."""
    html: str = ""
    figures: dict[str, bytes] = field(default_factory=dict)
    contents: list[dict[str, str]] = field(default_factory=list)
    numbered: int = 0

    def markdown(self, text: str, chapter: str) -> Markup:
        """A Markdown cell as HTML. Only the first chapter's title is the page's, so the others'
        headings go down a level."""
        tokens, is_the_first = _MARKDOWN.parse(text), chapter == CHAPTERS[0]
        for token in tokens:
            self._point_links(token.children or [])
            if token.type in ("heading_open", "heading_close") and not is_the_first:
                token.tag = f"h{int(token.tag[1]) + 1}"
        for heading, words in pairwise(tokens):
            if heading.type == "heading_open" and heading.tag != "h1":
                title = "".join(part.content for part in words.children or [])
                opens_a_chapter = heading.tag == "h2" and not is_the_first
                anchor = links.anchor(chapter, None if opens_a_chapter else title)
                heading.attrSet("id", anchor)
                self.contents.append({"tag": heading.tag, "title": title, "anchor": anchor})
        html = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
        return Markup(
            re.sub(r"(?s)<table>.*?</table>", r'<div class="scroll" tabindex="0">\g<0></div>', html)
        )

    def inline(self, text: str) -> Markup:
        """A caption, or the title of a fold, as HTML."""
        tokens = _MARKDOWN.parseInline(text)
        self._point_links(tokens[0].children or [])
        return Markup(_MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}))

    def _point_links(self, inline: list[Token]) -> None:
        """A link to a file that the page cannot reach becomes its words, and that file's path."""
        ends = [token for token in inline if token.type in ("link_open", "link_close")]
        for opening, closing in zip(ends[::2], ends[1::2], strict=True):
            link = str(opening.attrGet("href"))
            if target := links.on_the_page(link, self.folder):
                opening.attrSet("href", target)
            elif link:
                opening.hidden, closing.type = True, "text"
                closing.content = f" ({link.removeprefix('../').partition('#')[0]})"

    def image(self, output: NotebookNode, kind: str, folded: bool) -> dict[str, object]:
        """Keep a figure as a file, and number it unless it is folded away."""
        if not folded:
            self.numbered += 1
        data = output.data[kind]
        content = data.encode() if kind == "image/svg+xml" else base64.b64decode(data)
        name = output.metadata.get("name", f"figure-{len(self.figures) + 1}")
        self.figures[f"{name}.{kind.removeprefix('image/').removesuffix('+xml')}"] = content
        files = {f"{name}.{end}": text for end, text in output.metadata.get("files", {}).items()}
        self.figures |= {file: text.encode() for file, text in files.items()}
        phone = output.metadata.get("phone")
        return {
            "number": None if folded else self.numbered,
            "src": _address(kind, content),
            "width": output.metadata.get(kind, {}).get("width"),
            "phone": phone and {"src": f"data:image/png;base64,{phone.png}", "width": phone.width},
            "alt": output.metadata.get("alt", "A figure that this cell drew"),
            "downloads": [
                {"file": file, "label": label, "src": _address(media, self.figures[file])}
                for end, (label, media) in DOWNLOADS.items()
                if (file := f"{name}.{end}") in files
            ],
        }


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _notebook_link(file: Path, folder: Path) -> str:
    """A reader's report has its notebooks beside it. The published page has none, so it holds
    them itself, without the outputs that it already shows."""
    if folder != shipped.ROOT / "docs":
        return f"notebooks/{file.name}"
    cleared, _ = ClearOutputPreprocessor().preprocess(nbformat.read(file, 4), {})
    return _address("application/x-ipynb+json", nbformat.writes(cleared).encode())


def render(notebooks: Path, folder: Path) -> Page:
    """The page that the executed notebooks make, with links that work from `folder`."""
    chapters = {
        name: outline.of_chapter(nbformat.read(notebooks / f"{name}.ipynb", 4).cells)
        for name in CHAPTERS
    }
    here = Path(__file__).parent
    exporter = TemplateExporter(raw_template=(here / "page.html").read_text("utf-8"))
    exporter.register_filter("python", lambda code: Markup(_python(code)))
    resources = {"page": Page(folder), "chapters": chapters, "kinds": RICHEST_FIRST}
    resources["notebooks"] = {
        name: _notebook_link(notebooks / f"{name}.ipynb", folder) for name in CHAPTERS[1:]
    }
    resources["address"] = links.PROJECT_ADDRESS
    for name, file in {"style": "page.css", "script": "page.js"}.items():
        resources[name] = Markup((here / file).read_text("utf-8"))
    # nbconvert copies its resources, so the page that the template filled in is the returned one.
    html, used = exporter.from_notebook_node(nbformat.v4.new_notebook(), resources)
    figures = used["page"].figures
    tables = [content for name, content in figures.items() if name.endswith(".md")]
    if tables:
        figures[FOUR_CURVES] = b"\n".join(tables)
    return replace(used["page"], html=html)
