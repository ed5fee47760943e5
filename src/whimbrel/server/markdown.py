"""A model's Markdown as a tree of elements, for the chat page. `rendering` runs this as a process.

A node is a string, or [tag, attributes, *children]. HTML in the text stays text, and an image becomes a link, so an
answer can load nothing. Only the tags and attributes that are listed here come out, whatever the libraries write.
"""

import html
import json
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from html.parser import HTMLParser
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from math_core import LatexError, LatexToMathML
from mdit_py_plugins.gfm_autolink import gfm_autolink_plugin
from pygments import highlight
from pygments.formatters.html import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

_MAX_CPU_SECONDS = 5
_IDLE_SECONDS = 300
_MAX_FORMULA_CHARACTERS = 4000  # the converter recurses, and a deep enough formula overflows its stack

_HTML_TAGS = "a blockquote br code em h2 h3 h4 h5 h6 hr li ol p pre s span strong table tbody td th thead tr ul"
_MATH_TAGS = (
    "math merror mfrac mi mmultiscripts mn mo mover mpadded mphantom mprescripts mroot mrow mspace msqrt "
    "mstyle msub msubsup msup mtable mtd mtext mtr munder munderover"
)
_ATTRIBUTE_NAMES = (
    "accent accentunder class depth display displaystyle form height href largeop linethickness lspace mathvariant "
    "maxsize minsize movablelimits notation rspace scriptlevel start stretchy style symmetric voffset width"
)
_TAGS = frozenset(f"{_HTML_TAGS} {_MATH_TAGS}".split())
_ATTRIBUTES = frozenset(_ATTRIBUTE_NAMES.split())
# The page has the only h1. Chromium lacks menclose, so the style sheet draws it.
_RENAMED = {"h1": "h2", "h2": "h3", "h3": "h4", "h4": "h5", "h5": "h6", "menclose": "mrow"}
_LINK = re.compile(r"(https?://|mailto:)", re.IGNORECASE)
# The libraries' rules for these take prices, or a shell's variables in code, for maths. Each form has one group.
_INLINE_MATH = re.compile(
    r"""
      \\\( (.+?) \\\)
    | \$ ([^\s$`] (?:[^$`]|\\\$)*?) (?<![\s\\]) \$ (?!\w)
    | \$ [ ] (\w | [^$`]*[\\=^_][^$`]*) [ ] \$ (?!\w)
    | \$\$ (?P<dollars> [^`]+?) \$\$
    | \\\[ (?P<brackets> (?=\s|[^\]]*[=^_{]) .+?) \\\]  # without a sign of TeX, \[1\] is Markdown for [1]
    """,
    re.DOTALL | re.VERBOSE | re.ASCII,
)
_DISPLAY_ENDS = {"$$": "$$", "\\[": "\\]"}


def render(text: str) -> dict[str, Any]:
    """`blocks`, and the line at which each starts, so that the page need send only the end of a growing answer."""
    blocks, lines = [], []
    for tokens in _top_level(_PARSER.parse(text)):
        tree = _Tree()
        tree.feed(_PARSER.renderer.render(tokens, _PARSER.options, {}).strip())
        tree.close()
        blocks.append(tree.root[2])
        lines.append(tokens[0].map[0] if tokens[0].map else 0)
    return {"blocks": blocks, "lines": lines}


def _top_level(tokens: list[Token]) -> Iterator[list[Token]]:
    start = 0
    for end, token in enumerate(tokens, 1):
        if token.level == 0 and token.nesting <= 0:
            yield tokens[start:end]
            start = end


class _Tree(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.root: list[Any] = ["", {}]
        self._open = [self.root]

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        tag = _RENAMED.get(tag, tag)
        kept = {name: value or "" for name, value in attrs if name in _ATTRIBUTES}
        if not (tag == "a" and _LINK.match(kept.get("href", ""))):
            kept.pop("href", None)
        node = [tag if tag in _TAGS else "span", kept]
        self._open[-1].append(node)
        self._open.append(node)

    def handle_endtag(self, tag: str) -> None:
        self._open.pop()  # both libraries close every element

    def handle_data(self, data: str) -> None:
        self._open[-1].append(data)


def _inline_math(state: StateInline, silent: bool) -> bool:
    found = _INLINE_MATH.match(state.src, state.pos, state.posMax)
    if not found:
        return False
    if not silent:
        token = state.push("display_math" if found.lastgroup else "math", "math", 0)
        token.content, token.markup = next(filter(None, found.groups())), found[0]
    state.pos = found.end()
    return True


def _display_math(state: StateBlock, first: int, end: int, silent: bool) -> bool:
    """Unlike the plugins' rules, this may interrupt a paragraph, since models leave no blank line before a formula."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] + state.tShift[number] : state.eMarks[number]].rstrip()

    closing = _DISPLAY_ENDS.get(line(first)[:2])
    if closing is None or state.is_code_block(first):
        return False
    lines = [line(first)[2:]]
    while closing not in lines[-1] and first + len(lines) < end and line(first + len(lines)):
        lines.append(line(first + len(lines)))
    formula, is_closed, after = "\n".join(lines).partition(closing)
    if not is_closed or after:
        return False
    if not silent:
        token = state.push("display_math", "math", 0)
        token.content, token.markup = formula, line(first)[:2] + formula + closing
        token.map = [first, first + len(lines)]
        state.line = first + len(lines)
    return True


def _render_math(_: Any, tokens: Sequence[Token], at: int, *__: Any) -> str:
    """A formula that cannot be converted is shown as it was written."""
    formula, is_display = tokens[at].content, tokens[at].type == "display_math"
    if len(formula) <= _MAX_FORMULA_CHARACTERS:
        with suppress(LatexError):
            return _LATEX.convert_with_local_state(formula, displaystyle=is_display)
    return f'<code class="{"display" if is_display else "inline"}-tex">{html.escape(tokens[at].markup)}</code>'


def _render_image(_: Any, tokens: Sequence[Token], at: int, *__: Any) -> str:
    address = html.escape(str(tokens[at].attrs["src"]))
    return f'<a href="{address}">{html.escape(tokens[at].content) or address}</a>'


def _highlighted(code: str, language: str, _: str) -> str:
    try:
        lexer = get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return ""  # which asks for plain text
    return highlight(code, lexer, HtmlFormatter(nowrap=True))


def _make_parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True, "highlight": _highlighted, "maxNesting": 60})
    parser.enable(["table", "strikethrough"])
    parser.use(gfm_autolink_plugin)
    parser.block.ruler.before("fence", "display_math", _display_math, {"alt": ["paragraph"]})
    parser.inline.ruler.before("escape", "math", _inline_math)
    parser.add_render_rule("math", _render_math)
    parser.add_render_rule("display_math", _render_math)
    parser.add_render_rule("image", _render_image)
    return parser


_PARSER = _make_parser()
_LATEX = LatexToMathML(allow_unreliable_rendering=True, fancy_error=False)

if __name__ == "__main__":
    # A line of JSON in, and one out. Either timer ends the process, and so does a tree that is too deep.
    with suppress(RecursionError, BrokenPipeError):
        while request := sys.stdin.buffer.readline():
            signal.alarm(_IDLE_SECONDS)
            signal.setitimer(signal.ITIMER_PROF, _MAX_CPU_SECONDS)
            print(json.dumps(render(json.loads(request))), flush=True)
