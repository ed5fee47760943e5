"""A template reaches nothing, and a request cannot make it run or grow without bound."""

import tracemalloc

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.prompts.factories import STRINGS, chat, user
from whimbrel.core.errors import RequestError

# Every construct that the sandbox rewrites or wraps.
BUSY = """{% macro show(value, depth=0) %}
{% if value is mapping %}{% for key, item in value | dictsort %}{{ key }}={{ show(item, depth + 1) }};{% endfor %}
{% else %}{{ '.' * depth }}{{ value }}{% endif %}
{% endmacro %}
{% set ns = namespace(seen='') %}{% set a, b = 2 ** 3, 7 % 4 %}
{% for m in messages if m.role != 'tool' %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% set ns.seen = ns.seen ~ m.role %}{{ loop.revindex }}{{ loop.last }}{{ m.missing }}
    {% set kept %}{% generation %}{{ m.content.split("</think>")[-1]|replace('a', 'b') }}{% endgeneration %}{% endset %}
    {% filter upper %}{{ kept | center(4) | indent(2, true) }}{% endfilter %}
{% else %}none{% endfor %}
{{ messages | map(attribute='role') | join(', ') }}{{ '-'.join(messages | map(attribute='role')) }}{{ ns.seen }}
{{ '%s %d' % (a, 1700000000) }}{{ '{} {x:>3}'.format(b, x=1) }}{{ '%5s' | format(a) }}{{ [1, 2, 3] | batch(2) | list }}
{{ show(data) }}{{ data | tojson }}{{ data | tojson(indent=2) }}{{ data | tojson(separators=(',', ':')) }}{{ data }}"""


def test_the_checks_change_nothing_that_a_template_writes(with_template):
    messages = [{"role": "user", "content": "a < b"}, {"role": "assistant", "content": "<think>x</think>a"}] * 2
    data = {"é": {"<b>": None, "<a>": [1.5, "<"]}}
    [expected], _ = render_jinja_template([messages], chat_template=BUSY, data=data)
    assert chat(with_template(BUSY), messages, chat_template_kwargs={"data": data}).text == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_its_refusal_is_a_request_error(with_template, source, cause):
    with pytest.raises(RequestError, match=cause):
        chat(with_template(source), user("hi"))


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}",
        "{% macro fork(depth) %}{% if depth %}{% if fork(depth - 1) or fork(depth - 1) %}{% endif %}{% endif %}"
        "{% endmacro %}{{ fork(n // 1000) }}",
    ],
)
def test_a_request_cannot_keep_a_template_running(with_template, source):
    builder = with_template(f"{{% if n %}}{source}{{% endif %}}{STRINGS}", max_template_seconds=0.02)
    with pytest.raises(RequestError, match=r"more than 0.02 seconds .*--max-template-seconds"):
        chat(builder, user("hi"), chat_template_kwargs={"n": 99_000})


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * n }}",
        "{{ n * [0] }}",
        "{{ 3 ** n }}",
        "{{ 'a' | center(n) }}",
        "{{ 'a'.rjust(n) }}",
        "{{ 'a' | indent(n) }}",
        "{{ [0] | batch(n, 0) | list }}",
        "{{ [0] | tojson(indent=n) }}",
        "{{ (text | list) | tojson(indent=text) }}",
        "{{ '%*s' % (n, 'a') }}",
        "{{ '{:{}}'.format('a', n) }}",
        "{{ form.format(1) }}",
        "{{ text | replace('a', text) }}",
        "{{ text.replace('a', text) }}",
        "{{ text | map('upper') | join(text) }}",
        "{{ text.join(text) }}",
        "{% for a in text %}{{ text }}{% endfor %}",
        "{% set all %}{% for a in text %}{{ text | upper }}{% endfor %}{% endset %}",
        "{% set ns = namespace(s='a') %}{% for a in text[:27] %}{% set ns.s = ns.s + ns.s %}{% endfor %}",
    ],
)
def test_a_request_cannot_make_a_template_fill_the_memory(with_template, source):
    builder = with_template(f"{{% if n %}}{source}{{% endif %}}{STRINGS}", max_prompt_characters=100_000)
    variables = {"n": 10**8, "text": "a" * 10**4, "form": "{:>100000000}"}  # each asks for 100 MB or more
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="--max-prompt-characters"):
            chat(builder, user("hi"), chat_template_kwargs=variables)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
