"""The process that compiles a grammar on trial: a question on standard input, a verdict on standard output."""

import json
import re
import resource
import sys
import threading
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from whimbrel.replies.grammar.lark import json_of, literal

_MAX_PROCESSOR_SECONDS = 5
_MAX_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # less than a worker's thread has, so that a grammar which fits here fits there


def verdict(frame: str, shape: dict[str, Any] | None) -> dict[str, str]:
    try:
        grammar = f"{frame}\nshaped: {_shaped(shape)}\n" if shape else frame
        if shape and shape["grammar"] and frame == "start: shaped":
            grammar = any_to_lark(shape["grammar"])  # unwrapped, an error's line number is the caller's own
        grammar.encode()  # a lone surrogate could not be sent to a worker
        is_bad, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(grammar))
    except Exception as error:  # the reader of GBNF raises plain ones
        return {"fault": f"{str(error).strip():.300}"}
    if not is_bad:
        return {"grammar": grammar}
    fault = re.split(r"\n +\d+ \| ", messages[0])[0]  # what follows quotes the grammar
    if not (shape and shape["grammar"]):
        fault = re.sub(r"^at \d+\(\d+\): ", "", fault)
    return {"fault": f"{' '.join(fault.split()):.300}"}


def _shaped(shape: dict[str, Any]) -> str:
    if shape["regex"]:
        return f"/{regex_to_lark(shape['regex'], 'dw')}/"
    if shape["choice"]:
        return f"CHOICE\nCHOICE: {' | '.join(map(literal, shape['choice']))}"
    if shape["grammar"]:
        return f"%lark {{\n{any_to_lark(shape['grammar'])}\n}}"
    try:
        schema = json.loads(shape["json"])
    except ValueError as error:
        raise ValueError(f"the schema is not JSON ({error}).") from None
    if schema is not True and not isinstance(schema, dict):
        raise ValueError("the schema must be a JSON object.")
    return json_of({} if schema is True else schema)


def main() -> None:
    limits = {
        resource.RLIMIT_CPU: (_MAX_PROCESSOR_SECONDS, _MAX_PROCESSOR_SECONDS + 1),  # SIGXCPU first, which tells why
        resource.RLIMIT_DATA: (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES),
        resource.RLIMIT_CORE: (0, 0),
    }
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # a tighter one is in force
            resource.setrlimit(kind, limit)
    question = json.load(sys.stdin)
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: print(json.dumps(verdict(**question)))).start()


if __name__ == "__main__":
    main()
