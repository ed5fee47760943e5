"""Schemas as pydantic, zod and MCP servers write them. Those of zod are typed here in the forms that it emits."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import sys
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import Field

from tests.replies.families import calls_of, families, tool
from whimbrel.core.sampling import OutputConstraint
from whimbrel.replies.grammar.check import verdict
from whimbrel.replies.grammar.frame import Frame


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Tree(pydantic.BaseModel, extra="forbid"):
    left: "Tree | None" = None


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"


def of_pydantic(kind):
    return pydantic.create_model("Arguments", __config__={"extra": "forbid"}, v=(kind, ...)).model_json_schema()


def of_zod(schema, **more):
    return {"type": "object", "properties": {"v": schema}, "required": ["v"], "additionalProperties": False, **more}


def matching(pattern, **more):
    return of_zod({"type": "string", "pattern": pattern, **more})


def record(names):
    return of_zod({"type": "object", "propertyNames": names, "additionalProperties": {"type": "boolean"}})


ID = "123e4567-e89b-42d3-a456-426614174000"
# (schema, a value that fits, one that does not)
CASES = {
    "date": (of_pydantic(datetime.date), "2024-02-29", "2024-02-30"),
    "datetime": (of_pydantic(datetime.datetime | None), "2024-01-31T10:00:00Z", "soon"),
    "duration": (of_pydantic(datetime.timedelta), "P1DT2H", "P"),
    "uuid4": (of_pydantic(pydantic.UUID4), ID, ID.replace("-42", "-12")),
    "url": (of_pydantic(pydantic.HttpUrl), "https://a.example/b?c=d#e", "no url"),
    "address": (of_pydantic(pydantic.IPvAnyAddress), "fe80::1", "1.2.3"),
    "network": (of_pydantic(ipaddress.IPv4Network), "10.0.0.0/8", "10.0.0.0/33"),
    "decimal": (of_pydantic(Annotated[decimal.Decimal, Field(ge=0)]), 1.5, [1]),
    "bytes": (of_pydantic(bytes), "any text", None),
    "base64": (of_pydantic(pydantic.Base64Bytes), "aGk=", "a"),
    "path": (of_pydantic(pathlib.Path), "/a b", None),
    "enum": (of_pydantic(Colour), "red", "green"),
    "tuple": (of_pydantic(tuple[bool, Colour]), [True, "red"], [True]),
    "set": (of_pydantic(set[Colour]), ["blue", "red"], ["red", "red"]),
    "keys of an enum": (of_pydantic(dict[Colour, bool]), {"blue": True}, {"green": True}),
    "keys of a format": (of_pydantic(dict[uuid.UUID, bool]), {ID: True}, {"a": True}),
    "recursion": (of_pydantic(Tree), {"left": {"left": None}}, {"left": 1}),
    "tagged union": (of_pydantic(Annotated[Cat | Dog, Field(discriminator="kind")]), {"kind": "dog"}, {}),
    "int64": (of_pydantic(Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]), -(2**62), 2**63),
    "float": (of_pydantic(Annotated[float, Field(gt=0, le=sys.float_info.max)]), 0.5, -1),
    "long": (of_pydantic(Annotated[str, Field(min_length=2, max_length=2**31 - 1)]), "ab", "a"),
    "list or word": (of_pydantic(list[bool] | Literal["all"]), [True], "[1]"),
    "record": (record({"type": "string"}), {"a": True}, {"a": 1}),
    "record of a pattern": (record({"type": "string", "pattern": "^x-"}), {"x-a": True}, {"a": True}),
    "undefined": (of_zod({"anyOf": [{"not": {}}, {"type": "boolean"}]}), True, None),
    "nullable": (of_zod({"type": "integer", "nullable": True, "enum": [1, None]}), None, 2),
    "own format": (matching("^[0-9a-z]{3}$", format="cuid2"), "a1b", "A1B"),
    "password": (matching(r"^(?=.*[A-Z])(?=.*\d)(?!.* ).{3,8}$"), "A1b", "A1 b"),
    "no dots in a row": (matching(r"^(?!\.)(?!.*\.\.)[a-z.]{1,6}@[a-z]{2}$"), "a.b@cd", "a..b@cd"),
    "older decimal": (matching(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-.5", "-."),
    "old tuple": (of_zod({"type": "array", "items": [{"type": "null"}], "maxItems": 1}), [None], [1]),
    "by id": (of_zod({"$ref": "T0"}, definitions={"T": {"$id": "T0", "type": "boolean"}}), True, 1),
    "by hand": (of_zod({"type": "int", "required": True, "enum": None, "maximum": 3}), 3, 4),
}
NOT_STANDARD = ("old tuple", "by id", "by hand", "nullable")


@pytest.mark.parametrize("name", ["coder", "glm", "python"])
@pytest.mark.parametrize("case", CASES)
def test_arguments_one_by_one_take_what_fits_and_nothing_else(name, case):
    (schema, good, bad), family = CASES[case], families(name)
    form = family.form("required", tools=[tool(schema, strict=True)], is_parallel=False, prompt="</think>")
    text = family.written(("f", {"v": good}))
    assert family.accepts(form, text)
    assert calls_of(family.hear(text, form)) == [("f", {"v": good})]
    wrong = family.written(("f", {"v": bad}))
    # Between tags, another type's value is text, and that may fit.
    assert not family.accepts(form, wrong) or calls_of(family.hear(wrong, form))[0][1]["v"] == json.dumps(bad)
    for answer in family.babble(form, num_answers=0 if case in NOT_STANDARD else 2):
        jsonschema.validate(calls_of(answer)[0][1], schema)


@pytest.mark.parametrize("case", CASES)
def test_a_response_format_takes_what_fits_and_nothing_else(case):
    (schema, good, bad), family = CASES[case], families("qwen")
    form = family.form("none", prompt="</think>", has_shape=True)
    assert [family.accepts(form, json.dumps({"v": value}), schema) for value in (good, bad)] == [True, False]
    for answer in family.babble(form, schema, num_answers=0 if case in NOT_STANDARD else 2):
        jsonschema.validate(json.loads(answer.text), schema)


BEYOND = {
    "uniqueItems": {"type": "array", "items": {"type": "string"}, "uniqueItems": True},
    "pattern": {"type": "array", "items": {"type": "string", "pattern": r"^(a|b)\1$"}},
    "not": {"type": "array", "not": {"const": [1]}},
    "oneOf": {"oneOf": [{"type": "array"}, {"type": "array", "maxItems": 3}]},
    "$ref": {"type": "array", "items": {"$ref": "#/$defs/Missing"}},
    "maxItems": {"type": "array", "maxItems": "many"},
}


@pytest.mark.parametrize("name", ["qwen", "coder"])
@pytest.mark.parametrize("key", BEYOND)
def test_what_no_grammar_can_say_is_refused_by_name_only_if_the_tool_is_strict(name, key):
    family, schema = families(name), of_zod(BEYOND[key])
    checked = verdict(family.form(tools=[tool(schema, "tag_it", strict=True)]).grammar(), None)
    assert checked["param"] == "tools"
    assert all(word in checked["fault"] for word in ("tag_it", f"{key} at properties.v"))
    form = family.form("required", tools=[tool(schema), tool({}, "other", strict=True)])
    assert key in verdict(form.grammar(), None)["left_out"]
    assert [family.accepts(form, family.written(("f", {"v": value}))) for value in (["aa"], 5)] == [True, False]


def test_a_response_format_is_enforced_in_part_only_if_it_says_so():
    family, schema = families("qwen"), BEYOND["uniqueItems"]
    assert "uniqueItems" in verdict(Frame("start: shaped"), OutputConstraint(json=json.dumps(schema)))["fault"]
    form, lenient = family.form("none", has_shape=True), schema | {"x-guidance": {"lenient": True}}
    assert [family.accepts(form, text, lenient) for text in ('["a"]', "[1]")] == [True, False]


@pytest.mark.parametrize("name", ["qwen", "coder", "python"])
@pytest.mark.parametrize(
    "parameters", [None, {}, [], {"$schema": "x"}, {"type": "object", "properties": [], "required": None}]
)
def test_a_tool_without_parameters_is_called_with_none(name, parameters):
    family = families(name)
    form = family.form("required", tools=[tool(parameters, strict=True)], is_parallel=False)
    assert [calls_of(answer) for answer in family.babble(form, num_answers=3)] == [[("f", {})]] * 3


@pytest.mark.parametrize("name", ["coder", "python"])
def test_arguments_one_by_one_follow_a_union_and_open_keys(name):
    family = families(name)
    schema = {"anyOf": [of_zod({"type": "null"}), {"additionalProperties": {"type": "integer"}, "required": ["n"]}]}
    form = family.form("required", tools=[tool(schema, strict=True)])
    tried = [{"v": None}, {"n": 1, "next": 2}, {"next": 2}, {"n": 1, "next": None}]
    assert [family.accepts(form, family.written(("f", each))) for each in tried] == [True, True, False, False]


def follows(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def compiled(**shape):
    grammar = verdict(Frame("start: shaped"), OutputConstraint(**shape))["grammar"]
    return LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_lark(grammar), log_level=0)


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?=.*a)(?!.*bb)[ab1]{2,5}$",
        r"^a(?:(\d+-)|(?!.*-)(?=\d|b\d)(\d+a)?(b(?=\d)\d+?)?)$",
        r"^((?!ab).)*$",
        r"\ba\b",
        r"a\B",
        r"^[ab-]+(?<!-)$",
        r"(?<=1)a|^b\Z",
        r"(?i)^(?!A)[A-B]+",
        r"^(a*)*(?!b)(|1)+$",
    ],
)
def test_a_pattern_with_lookarounds_means_what_it_means_in_python(pattern):
    in_json, whole = compiled(json=json.dumps({"type": "string", "pattern": pattern})), compiled(regex=pattern)
    chance, verdicts = random.Random(0), set()
    for _ in range(400):
        text = "".join(chance.choices("aab1- ", k=chance.randint(0, 5)))
        verdicts.add(is_found := bool(re.search(pattern, text)))
        assert follows(in_json, json.dumps(text)) == is_found, text
        assert follows(whole, text) == bool(re.fullmatch(pattern, text)), text
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[^\0\cA]$", "a", "\x01"),
        (r"^[^]$", "\n", ""),
        (r"^{[a-z]}$", "{a}", "a"),
        (r"^[\w-.[\]]+$", "a-.[]", ","),
        (r"^\<\uD83D\uDC26\/\>$", "<🐦/>", "</>"),
        (r"^(?=\p{Lu})[\p{L}]+$", "Éa", "éa"),
    ],
)
def test_javascript_s_spellings_are_understood(pattern, good, bad):
    matcher = compiled(json=json.dumps({"type": "string", "pattern": pattern}))
    assert [follows(matcher, json.dumps(text, ensure_ascii=False)) for text in (good, bad)] == [True, False]
