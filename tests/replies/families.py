"""A small chat template for each way of writing calls, and a model that only a grammar guides."""

import json
import random
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from tests.prompts.factories import byte_tokenizer
from whimbrel.core.request import NewTokens
from whimbrel.core.sampling import OutputConstraint, SamplingParams
from whimbrel.prompts.template import ChatTemplate
from whimbrel.replies.chat_format import ChatFormat
from whimbrel.replies.choice import Choice, join
from whimbrel.replies.grammar.check import verdict
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary

EOS = 256
SCHEMAS = {
    "weather": {
        "type": "object",
        "properties": {"city": {"type": "string", "maxLength": 8}, "unit": {"enum": ["C", "F"]}},
        "required": ["city"],
    },
    "weather_later": {"type": "object", "properties": {"days": {"type": "integer", "minimum": 1, "maximum": 9}}},
    "now": {},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]


class Style(NamedTuple):
    template: str
    tokens: list[str]


def style(call, tokens="", before="", between="", after="", thinking="", content="{{ m.content }}"):
    """In `call`, `f` is the function."""
    calls = "{% for c in m.tool_calls %}{% set f = c.function %}" + call + unless_last(between) + "{% endfor %}"
    source = [
        "{{ tools | tojson if tools else '' }}{% for m in messages %}<|start|>{{ m.role }}",
        "{% if m.reasoning %}" + thinking + "{% endif %}",
        "{% if m.tool_calls %}{{ " + repr(before) + " }}" + calls + "{{ " + repr(after) + " }}",
        "{% elif m.role == 'assistant' %}" + content + "{% else %}{{ m.content }}{% endif %}",
        "</s>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    ]
    return Style("".join(source), ["<|start|>", *tokens.split()])


def unless_last(text):
    return "{{ '' if loop.last else " + repr(text) + " }}"


def each_argument(text, between=""):
    """In `text`, `k` is the key and `v` the value."""
    return "{% for k, v in f.arguments.items() %}" + text + unless_last(between) + "{% endfor %}"


ARGUMENTS = "{{ f.arguments | tojson }}"
OBJECT = '{"name": "{{ f.name }}", "arguments": ' + ARGUMENTS
BARE = "{{ v if v is string else v | tojson }}"
THINK = "<think>\n{{ m.reasoning }}\n</think>\n\n"
QWEN_TOKENS = "<think> </think> <tool_call> </tool_call>"
ONLY_ONE = "{{ raise_exception('One call at a time') if not loop.first else '' }}"
GEMMA_VALUE = """{{ '<|"|>' + v + '<|"|>' if v is string else v | tojson }}"""
FAMILIES = {
    "qwen": style(f"<tool_call>\n{OBJECT}}}\n</tool_call>", QWEN_TOKENS, between="\n", thinking=THINK),
    "gemma": style(
        "<|tool_call>call:{{ f.name }}{{ '{' }}" + each_argument("{{ k }}:" + GEMMA_VALUE, ",") + "}<tool_call|>",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
        thinking="<|channel>thought\n{{ m.reasoning }}\n<channel|>",
    ),
    "llama": style(ONLY_ONE + OBJECT.replace('"arguments"', '"parameters"') + "}", "<|python_tag|>"),
    # Its markers are text, and it has no place for tools.
    "plain": Style("{% for m in messages %}{{ m.content.split('</think>')[-1] }}</s>{% endfor %}", []),
    "coder": style(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each_argument(f"<parameter={{{{ k }}}}>\n{BARE}\n</parameter>\n")
        + "</function>\n</tool_call>",
        QWEN_TOKENS,
        between="\n",
        thinking=THINK,
    ),
    "glm": style(
        "<tool_call>{{ f.name }}"
        + each_argument(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{BARE}</arg_value>")
        + "</tool_call>",
        f"{QWEN_TOKENS} <arg_key> </arg_key> <arg_value> </arg_value>",
        thinking="<think>{{ m.reasoning }}</think>",
    ),
    "typed": style(
        '<|D|do name="{{ f.name }}">'
        + each_argument(f'<|D|with name="{{{{ k }}}}" text="{{{{ v is string }}}}">{BARE}</|D|with>')
        + "</|D|do>",
        "|D|",
        before="\n\n<|D|calls>\n",
        between="\n",
        after="\n</|D|calls>",
    ),
    "mistral": style("[TOOL_CALLS]{{ f.name }}[ID]{{ c.id }}[ARGS]" + ARGUMENTS, "[TOOL_CALLS] [ID] [ARGS]"),
    "nemo": style(OBJECT + ', "id": "{{ c.id }}"}', "[TOOL_CALLS]", before="[TOOL_CALLS][", between=", ", after="]"),
    "fenced": style(
        "<|one|>function<|is|>{{ f.name }}\n```json\n" + ARGUMENTS + "\n```<|done|>",
        "<|all|> <|one|> <|is|> <|done|> <|over|>",
        before="<|all|>",
        between="\n",
        after="<|over|>",
    ),
    "counted": style(
        "<|one|>functions.{{ f.name }}:{{ loop.index0 }}<|is|>" + ARGUMENTS + "<|done|>", "<|one|> <|is|> <|done|>"
    ),
    "python": style(
        "{{ f.name }}(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")",
        "<|go|> <|gone|>",
        before="<|go|>[",
        between=", ",
        after="]<|gone|>",
    ),
    "harmony": style(
        "{% if loop.first %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        + ARGUMENTS
        + "{% endif %}",
        "<|channel|> <|message|> <|end|> <|constrain|>",
        thinking="<|channel|>analysis<|message|>{{ m.reasoning }}<|end|><|start|>assistant",
        content="<|channel|>final<|message|>{{ m.content }}",
    ),
    "wrapped": style(
        '{"id": "{{ c.id }}", "tool": "{{ f.name }}", "input": ' + ARGUMENTS + "}",
        "<|muse|> <|mused|> <|say|> <|said|> <|act|> <|acted|>",
        before="<|act|>[",
        between=",\n",
        after="]<|acted|>",
        thinking="<|muse|>{{ m.reasoning }}<|mused|>",
        content="<|say|>{{ m.content }}<|said|>",
    ),
}


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.calls]


def tool(schema, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": schema, **more}}


class Family:
    def __init__(self, template, tokens):
        ordinary = [token for token in tokens if token in QWEN_TOKENS.split()]  # as in Qwen's tokenizer
        self.tokenizer = byte_tokenizer(["</s>", *(token for token in tokens if token not in ordinary)], ordinary)
        self.vocabulary = Vocabulary(self.tokenizer)
        self.template = ChatTemplate(template, {}, {})
        self.chat_format = ChatFormat.learn(self.template, self.vocabulary, [EOS])

    def form(self, choice="auto", prompt="", has_shape=False, is_parallel=True, tools=TOOLS):
        return self.chat_format.form(prompt, Tools.read(tools, choice, is_parallel), has_shape)

    def written(self, *calls):
        """As the template has them."""
        listed = [{"id": "call00001", "function": {"name": name, "arguments": given}} for name, given in calls]
        text = self.template.try_render([{"role": "assistant", "tool_calls": listed}], None, False, {})
        return text.removeprefix("<|start|>assistant").removesuffix("</s>")

    def read(self, token_ids, form, group=1):
        answer, pieces = Choice(0, self.vocabulary, SamplingParams(), [EOS], form), []
        for start in range(0, len(token_ids), group):
            finish = None if start + group < len(token_ids) else "stop" if token_ids[-1] == EOS else "length"
            pieces.append(answer.read(NewTokens("r", start, token_ids[start : start + group], None, finish)))
            if pieces[-1].finish_reason:
                break
        return join(pieces)

    def hear(self, text, form):
        return self.read([*self.tokenizer.encode(text).ids, EOS], form)

    @cached_property
    def _for_grammars(self):
        return LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)

    def matcher(self, form, schema=None):
        checked = verdict(form.grammar(), schema and OutputConstraint(json=json.dumps(schema)))
        assert "grammar" in checked, checked
        return LLMatcher(self._for_grammars, LLMatcher.grammar_from_lark(checked["grammar"]), log_level=0)

    def accepts(self, form, text, schema=None):
        matcher = self.matcher(form, schema)
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def babble(self, form, schema=None, num_answers=25):
        """Answers of a model that picks at random among the allowed tokens, with a liking for what ends a part."""
        start, chance = self.matcher(form, schema), random.Random(0)
        style = form.tool_format.syntax.style
        texts = ['"', "]", "}", "</think>", form.tool_format.opener, *style.markers[-1:], style.head[:1]]
        texts += [form.thinking.closer.text] if form.thinking else []
        liked = [[each] for each in range(EOS, self.tokenizer.get_vocab_size())]
        liked += [self.tokenizer.encode(text).ids for text in texts if text]
        for _ in range(num_answers):
            matcher, token_ids = start.deep_copy(), []
            while token_ids[-1:] != [EOS]:
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
                fitting = [ids for ids in liked if ids[0] in allowed]
                fitting = [ids for ids in fitting if len(ids) == 1 or matcher.validate_tokens(ids) == len(ids)]
                more = chance.choice(fitting) if fitting and chance.random() < 0.3 else [chance.choice(allowed)]
                assert more == [EOS] or matcher.consume_tokens(more), matcher.get_error()
                token_ids += more
            yield self.read(token_ids, form)


@cache
def families(name):
    return Family(*FAMILIES[name])
