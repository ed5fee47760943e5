"""Published templates, as llama.cpp's source keeps them, with answers in the form that their models write."""

import re
from functools import cache

import pytest

from tests.gguf.llama_cpp import SOURCE, needs_source
from tests.prompts.factories import byte_tokenizer
from tests.replies.families import EOS, Family, calls_of, tool
from whimbrel.prompts.allowance import Allowance
from whimbrel.prompts.messages import read_messages
from whimbrel.prompts.template import ChatTemplate
from whimbrel.replies.chat_format import ChatFormat
from whimbrel.replies.vocabulary import Vocabulary

pytestmark = [needs_source, pytest.mark.slow]

TYPES = {"zip": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [tool({"type": "object", "properties": TYPES, "required": [*TYPES]}, "weather", description="By place.")]
ARGUMENTS = '{"zip": "10310", "days": 3}'
OBJECT = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
IN_TAGS = f"<tool_call>\n{OBJECT}\n</tool_call>"
PARAMETERS = "<parameter=zip>\n10310\n</parameter>\n<parameter=days>\n3\n</parameter>"
FUNCTION = f"<tool_call>\n<function=weather>\n{PARAMETERS}\n</function>\n</tool_call>"
PAIRS = "<arg_key>zip</arg_key><arg_value>10310</arg_value><arg_key>days</arg_key><arg_value>3</arg_value>"
PYTHON = '<|tool_call_start|>[weather(zip="10310", days=3)]<|tool_call_end|>'
THOUGHT, OPENED = "<think>\nHm.\n</think>\n\n", "Hm.\n</think>\n\n"


def barred(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("~", "\N{LOWER ONE EIGHTH BLOCK}")


DEEPSEEK_END = barred("<|end~of~sentence|>")
DEEPSEEK = barred(
    f"<|tool~calls~begin|><|tool~call~begin|>weather<|tool~sep|>{ARGUMENTS}<|tool~call~end|><|tool~calls~end|>"
)
DEEPSEEK_R1 = barred(
    f"<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>weather\n```json\n{ARGUMENTS}\n```<|tool~call~end|>"
    "<|tool~calls~end|>"
)
DSML = barred(
    '<|DSML|function_calls>\n<|DSML|invoke name="weather">\n'
    '<|DSML|parameter name="zip" string="true">10310</|DSML|parameter>\n'
    '<|DSML|parameter name="days" string="false">3</|DSML|parameter>\n</|DSML|invoke>\n</|DSML|function_calls>'
)
# The end of a turn, the thinking as the model writes it after the template's prompt, and a call.
ANSWERS = {
    "Qwen-Qwen3-0.6B": ("<|im_end|>", THOUGHT, IN_TAGS),
    "Qwen3-Coder": ("<|im_end|>", "", FUNCTION),
    "Qwen3.5-4B": ("<|im_end|>", OPENED, FUNCTION),
    "openai-gpt-oss-120b": (
        "<|call|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
    ),
    "google-gemma-2-2b-it": ("<end_of_turn>", "", IN_TAGS),
    "microsoft-Phi-3.5-mini-instruct": ("<|end|>", "", IN_TAGS),
    "HuggingFaceTB-SmolLM3-3B": ("<|im_end|>", "<think>\nHm.\n</think>\n", IN_TAGS),
    "mistralai-Mistral-Nemo-Instruct-2407": ("</s>", "", f'[TOOL_CALLS][{OBJECT[:-1]}, "id": "a1b2c3d4e"}}]'),
    "Mistral-Small-3.2-24B-Instruct-2506": ("</s>", "", f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}"),
    "unsloth-mistral-Devstral-Small-2507": ("</s>", "", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("</s>", "[THINK]Hm.[/THINK]", f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"),
    "ibm-granite-granite-3.3-2B-Instruct": ("<|end_of_text|>", "<think>Hm.</think>", f"<|tool_call|>[{OBJECT}]"),
    "ibm-granite-granite-4.0": ("<|end_of_text|>", "", IN_TAGS),
    "ibm-granite-granite-4.1": ("<|end_of_text|>", "", IN_TAGS),
    "LFM2-8B-A1B": ("<|im_end|>", "", PYTHON),
    "LFM2.5-Instruct": ("<|im_end|>", "", PYTHON),
    "LFM2.5-8B-A1B": ("<|im_end|>", "<think>Hm.</think>", PYTHON),
    "LFM2.5-VL": ("<|im_end|>", "", PYTHON),
    "NVIDIA-Nemotron-Nano-v2": ("<SPECIAL_12>", OPENED, f"<TOOLCALL>[{OBJECT}]</TOOLCALL>"),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": ("<|im_end|>", "Hm.\n</think>\n", FUNCTION + "\n"),
    "GLM-4.7-Flash": ("<|observation|>", "Hm.</think>", f"<tool_call>weather{PAIRS}</tool_call>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": (DEEPSEEK_END, OPENED, DEEPSEEK_R1),
    "deepseek-ai-DeepSeek-V3.1": (DEEPSEEK_END, "Hm.</think>", DEEPSEEK),
    "deepseek-ai-DeepSeek-V3.2": (DEEPSEEK_END, "Hm.</think>\n\n", DSML),
}
_TOKEN = re.compile(barred(r"<|[\w~]+|>") + r"|<\|\w+\|>|\[/?[A-Z_]+\]")


class Published(Family):
    def __init__(self, name):
        source = (SOURCE / "models/templates" / f"{name}.jinja").read_text()
        end, thought, call = ANSWERS[name]
        special = sorted(set(_TOKEN.findall(source + thought + call)) - {end})
        ordinary = [tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in source]
        self.tokenizer = byte_tokenizer([end, *special], ordinary)
        self.vocabulary = Vocabulary(self.tokenizer)
        self.template = ChatTemplate(source, {"bos_token": "", "eos_token": end}, {})
        self.chat_format = ChatFormat.learn(self.template, self.vocabulary, [EOS])

    def prompt(self, *later):
        tools = self.form(tools=TOOLS).tools
        question = {"role": "user", "content": "Weather?"}
        messages, listed = self.chat_format.tool_format.for_template([question, *later], tools)
        allowance = Allowance(2**20, 60)
        conversation = read_messages(messages, allowance, {})
        return self.template.render(conversation.messages, listed, {"enable_thinking": True}, True, False, allowance)


published = cache(Published)


@pytest.mark.parametrize("name", ANSWERS)
def test_a_call_is_read_with_its_thinking_and_its_types(name):
    family, (_, thought, call) = published(name), ANSWERS[name]
    answer = family.hear(thought + call, family.form(prompt=family.prompt(), tools=TOOLS))
    assert calls_of(answer) == [("weather", {"zip": "10310", "days": 3})]
    assert (answer.reasoning.strip(), answer.text.strip()) == ("Hm." if thought else "", "")


@pytest.mark.parametrize("name", ANSWERS)
def test_a_required_call_may_be_written_as_the_model_would(name):
    family, (_, thought, call) = published(name), ANSWERS[name]
    form = family.form("required", family.prompt(), tools=TOOLS)
    assert family.accepts(form, thought + call)
    assert not family.accepts(form, thought + call.replace("days", "weeks"))


@pytest.mark.parametrize("name", ANSWERS)
def test_the_model_is_shown_the_tool_its_call_and_the_result(name):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Sleet."}
    prompt = published(name).prompt({"role": "assistant", "tool_calls": [call]}, result)
    assert re.search("By place.*10310.*Sleet", prompt, re.DOTALL)
