"""The events that every protocol renders, from a scripted worker."""

import asyncio

import pytest

from whimbrel.cluster.generation import Generation
from whimbrel.core.request import NewTokens, Prompt, Request
from whimbrel.core.sampling import SamplingParams
from whimbrel.prompts.prepared import PreparedPrompt
from whimbrel.prompts.template import ChatTemplate
from whimbrel.replies.chat_format import ChatFormat
from whimbrel.replies.choice import Choice
from whimbrel.replies.tools.request import Tools
from whimbrel.replies.vocabulary import Vocabulary
from whimbrel.serving.completion import Completion
from whimbrel.serving.events import Block, BlockEnd, BlockStart, Finish
from whimbrel.serving.limits import Limits

TEMPLATE = "{% for message in messages %}{{ message.content.split('</think>')[-1] }}<|im_end|>{% endfor %}"
CALL = '<tool_call>{"name": "look", "arguments": {"at": %d}}</tool_call>'
WRITTEN = f"<think>Hm.</think>First.{CALL % 1}{CALL % 2}Then."


@pytest.mark.parametrize("group", [1, 7, 1000])
def test_blocks_come_in_the_order_in_which_they_were_written_however_tokens_arrive(tokenizer, group):
    vocabulary, sampling, token_ids = Vocabulary(tokenizer), SamplingParams(), tokenizer.encode(WRITTEN).ids
    tools = Tools.read([{"type": "function", "function": {"name": "look"}}], "auto")
    output_format = ChatFormat.learn(ChatTemplate(TEMPLATE, {}, {}), vocabulary, [2]).form("", tools, False)
    generation = Generation(Request("r", Prompt([1]), sampling), {}, on_abort=lambda _: None)
    for start in range(0, len(token_ids), group):
        reason = "stop" if start + group >= len(token_ids) else None
        generation.deliver(NewTokens("r", start, token_ids[start : start + group], finish_reason=reason))
    completion = Completion("r", [PreparedPrompt(Prompt([1]), {}, None)], sampling, Limits(), has_parts=True)
    completion.add(generation, Choice(0, vocabulary, sampling, (), output_format))

    (answer,) = asyncio.run(completion.whole())
    assert answer.blocks == [
        Block("reasoning", "Hm."),
        Block("text", "First."),
        Block("call", '{"at": 1}', "call_r_0_0", "look"),
        Block("call", '{"at": 2}', "call_r_0_1", "look"),
        Block("text", "Then."),
    ]
    bounds = [(type(event), event.block_index) for event in answer.events if isinstance(event, BlockStart | BlockEnd)]
    assert bounds == [(kind, index) for index in range(5) for kind in (BlockStart, BlockEnd)]
    assert (answer.finish, answer.token_ids) == (Finish("tool_calls"), token_ids)
