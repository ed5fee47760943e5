"""A server whose model says what a test tells it to. Run as a module, this is that server, or its worker.

Everything but the choice of tokens is real: a tiny SmolVLM with random weights computes and caches each prompt.
"""

import json
import sys
import time
from pathlib import Path

from msgspec.structs import replace
from tokenizers import Tokenizer

from whimbrel.core.sampling import SamplingParams

# As Qwen3.5's: it shows tools, thinking and calls, and takes no system message but the first.
TEMPLATE = """
{%- if tools %}<|im_start|>tools\n{{ tools | tojson }}<end_of_utterance>{% endif %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('System message must be first.') }}{% endif -%}
    <|im_start|>{{ m.role + '\n' }}
    {%- if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>{{ '\n\n' }}{% endif %}
    {{- m.content }}
    {%- for c in m.tool_calls or [] %}{{ '' if loop.first else '\n' -}}
        <tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</tool_call>
    {%- endfor %}<end_of_utterance>
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}
    {%- if enable_thinking is false %}<think>\n\n</think>{{ '\n\n' }}{% endif %}
{%- endif %}"""
END = "<end_of_utterance>"
_SIZES = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Script:
    """The checkpoint's folder, through which a test and the worker talk."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.hold = self.folder / "hold"  # while it exists, the worker neither starts nor takes a step

    @classmethod
    def beside(cls, smolvlm, folder):
        for name in ("tokenizer.json", "tokenizer_config.json", "processor_config.json", "generation_config.json"):
            (folder / name).symlink_to(smolvlm / name)
        config = json.loads((smolvlm / "config.json").read_text())
        config["text_config"] |= _SIZES | dict(num_key_value_heads=1, head_dim=32, max_position_embeddings=65536)
        config["vision_config"] |= _SIZES
        (folder / "config.json").write_text(json.dumps(config))
        pictures = json.loads((smolvlm / "preprocessor_config.json").read_text()) | {"do_image_splitting": False}
        (folder / "preprocessor_config.json").write_text(json.dumps(pictures | {"size": {"longest_edge": 512}}))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        script = cls(folder)
        script.say(None)
        return script

    def say(self, answer, after=None):
        """`after` maps a text to the answer to prompts that hold it. With None, the random weights answer."""
        (self.folder / "answers").write_text(json.dumps([*(after or {}).items(), ("", answer)]))
        (self.folder / "prompts").write_text("")

    @property
    def prompts(self):
        """Since `say`."""
        return [json.loads(line) for line in (self.folder / "prompts").read_text().splitlines()]

    def answer(self, prompt):
        with open(self.folder / "prompts", "a") as log:
            print(json.dumps(prompt), file=log)
        return next(answer for cue, answer in json.loads((self.folder / "answers").read_text()) if cue in prompt)


class ScriptedEngine:
    def __init__(self, checkpoint, settings):
        from whimbrel.cluster.warm_up import open_engine

        self._script = Script(checkpoint.folder)
        self._wait_while_held()
        self._engine = open_engine(checkpoint, settings)
        self._tokenizer = Tokenizer.from_file(str(self._script.folder / "tokenizer.json"))
        self._answers = {}

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def add(self, request):
        answer = self._script.answer(self._tokenizer.decode(request.prompt.token_ids, skip_special_tokens=False))
        if answer is not None:
            token_ids = self._answers[request.request_id] = self._tokenizer.encode(answer + END).ids
            max_tokens = min(len(token_ids), request.sampling.max_tokens or len(token_ids))
            sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, logprobs=request.sampling.logprobs)
            request = replace(request, sampling=sampling)
        self._engine.add(request)

    def step(self):
        self._wait_while_held()
        return [self._scripted(new) if new.request_id in self._answers else new for new in self._engine.step()]

    def _scripted(self, new):
        token_ids, end = self._answers[new.request_id], new.offset + len(new.token_ids)
        finish_reason = "stop" if end == len(token_ids) else new.finish_reason
        return replace(new, token_ids=token_ids[new.offset : end], finish_reason=finish_reason)

    def _wait_while_held(self):
        while self._script.hold.exists():
            time.sleep(0.01)


PROGRAM = [sys.executable, "-P", __file__]

if __name__ == "__main__" and sys.argv[1] == "serve":
    from whimbrel.cli.main import main
    from whimbrel.cluster import placement
    from whimbrel.server import sse
    from whimbrel.server.anthropic import messages

    placement.WORKER_COMMAND = PROGRAM
    sse.HEARTBEAT_SECONDS = 0.2
    messages.PINGS_ALONE_SECONDS = 1
    main()
elif __name__ == "__main__":
    from whimbrel.cluster import worker

    worker.main(ScriptedEngine)
