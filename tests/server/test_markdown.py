"""The trees that the page builds its answers from."""

import asyncio
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whimbrel.core.errors import RequestError
from whimbrel.server.markdown import render
from whimbrel.server.rendering import Renderer


def shape(node):
    """Such as p(a,strong(b))."""
    if isinstance(node, str):
        return node.strip()
    return f"{node[0]}({','.join(filter(None, map(shape, node[2:])))})"


def elements(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from elements(node[2:])


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("# T\n    code", "h2(T) pre(code(code))"),
        ("__a__ x_y_z ~~b~~\nc", "p(strong(a),x_y_z,s(b),br(),c)"),
        ("1. a\n   - b", "ol(li(a,ul(li(b))))"),
        ("\\( x \\), $y$", "p(math(mi(x)),,,math(mi(y)))"),
        ("So:\n\\[\na\n- b\n\\]\nthus", "p(So:) math(mi(a),mo(\u2212),mi(b)) p(thus)"),
        ("- So:\n  $$\n  a\n  $$", "ul(li(So:,math(mi(a))))"),
        ("\\[ x \\] follows", "p(math(mi(x)),follows)"),
        ("$$x$$ and $$y$$", "p(math(mi(x)),and,math(mi(y)))"),
        ("From $5 to $6 \\[1\\] `$x$`", "p(From $5 to $6 [1],code($x$))"),
        ("$HOME/$USER, 5 $ or 6 $", "p($HOME/$USER, 5 $ or 6 $)"),
        ("\\$a$", "p($a$)"),
        ("$ x $ $ a^2 $ $2$", "p(math(mi(x)),math(msup(mi(a),mn(2))),math(mn(2)))"),
        ("$\\unheard{<b>}$ $\\text{<b>}$", "p(code($\\unheard{<b>}$),math(mtext(<b>)))"),
        ("$$" + "{" * 9000 + "$$", f"code($${'{' * 9000}$$)"),
        ("<script>a</script> ![b](http://c/d.png)", "p(<script>a</script>,a(b))"),
    ],
    ids=lambda text: text[:20],
)
def test_what_models_write_is_understood(text, wanted):
    assert " ".join(map(shape, render(text)["blocks"])) == wanted


PIECES = [
    "[a](",
    "![a](",
    ")",
    "javascript:",
    "data:image/png,",
    "//b",
    "http://b",
    "<",
    ">",
    "img src=",
    '"',
    "&#106;",
]
PIECES += [
    "```",
    "html",
    "$",
    "$$",
    "\\(",
    "\\)",
    "\\[",
    "\\]",
    "\\text{",
    "\\ref{",
    "\\color{",
    "}",
    "\n",
    " ",
    "> ",
    "|",
]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_no_text_can_load_or_run_anything(text):
    for tag, attributes, *_ in elements(render(text)["blocks"]):
        assert tag not in ("img", "script", "style", "iframe")
        assert attributes.get("href", "http://").startswith("http://")
        assert "url(" not in attributes.get("style", "")


def test_a_text_that_ends_the_renderer_costs_only_itself():
    async def run():
        renderer = Renderer()
        with pytest.raises(RequestError, match="too intricate"):
            await renderer.render("$$" + "x^{" * 990 + "y" + "}" * 990 + "$$")
        reply = await renderer.render("*a*")
        renderer._forget_process()
        return json.loads(reply)

    assert asyncio.run(run()) == {"blocks": [["p", {}, ["em", {}, "a"]]], "lines": [0]}


def test_only_so_many_texts_wait_and_one_that_is_cancelled_gives_up_its_place():
    async def run():
        renderer = Renderer()
        waiting = [asyncio.create_task(renderer.render("a")) for _ in range(256)]
        await asyncio.sleep(0)
        with pytest.raises(RequestError, match="256 texts wait"):
            await renderer.render("b")
        for task in waiting:
            task.cancel()
        await asyncio.wait(waiting)
        reply = await renderer.render("c")
        renderer._forget_process()
        return json.loads(reply)["blocks"]

    assert asyncio.run(run()) == [["p", {}, "c"]]
