"""The process that compiles a grammar on trial: a question on standard input, a verdict on standard output."""

import json
import resource
import sys
import threading
from contextlib import suppress

import msgspec
from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from whimbrel.core.sampling import OutputConstraint
from whimbrel.replies.grammar.arguments import argument_rules
from whimbrel.replies.grammar.frame import Frame
from whimbrel.replies.grammar.lark import json_of, literal
from whimbrel.replies.grammar.patterns.translate import whole_matches
from whimbrel.replies.grammar.schema import Rewriter, cause_in

_MAX_PROCESSOR_SECONDS = 5
_MAX_MEMORY_BYTES = 2**30
_STACK_BYTES = 2**20  # less than a worker's thread has, so that a grammar which fits here fits there


def verdict(frame: Frame, shape: OutputConstraint | None) -> dict[str, str]:
    """A "grammar" and what was "left_out" of it, or a "fault" and perhaps the "param" that has it."""
    rules, left_out = [frame.lark], []
    for arguments in frame.arguments:
        rewriter = Rewriter(arguments.schema, arguments.is_strict)
        try:
            rules.append(argument_rules(arguments, rewriter))
        except (ValueError, TypeError, RecursionError) as error:
            return {"fault": f"in the parameters of {arguments.tool}, {error}", "param": "tools"}
        left_out += [f"{each} of {arguments.tool}" for each in rewriter.left_out]
    try:
        if shape and shape.grammar and frame.lark == "start: shaped":
            rules = [any_to_lark(shape.grammar)]  # unwrapped, an error's line number is the caller's own
        elif shape:
            rules.append(f"shaped: {_shaped(shape, left_out)}")
        grammar = "\n".join(rules)
        grammar.encode()  # a lone surrogate could not be sent to a worker
        is_bad, messages = LLMatcher.validate_grammar_with_warnings(LLMatcher.grammar_from_lark(grammar))
    except Exception as error:  # the reader of GBNF raises plain ones
        return {"fault": f"{str(error).strip():.500}"}
    if is_bad:
        return {"fault": cause_in(messages[0], with_line=bool(shape and shape.grammar))}
    return {"grammar": grammar, "left_out": ", ".join(left_out)}


def _shaped(shape: OutputConstraint, left_out: list[str]) -> str:
    if shape.regex:
        return _regex(shape.regex)
    if shape.choice:
        return f"CHOICE\nCHOICE: {' | '.join(map(literal, shape.choice))}"
    if shape.grammar:
        return f"%lark {{\n{any_to_lark(shape.grammar)}\n}}"
    try:
        schema = json.loads(shape.json or "")
    except ValueError as error:
        raise ValueError(f"the schema is not JSON ({error}).") from None
    match schema:
        case True:
            return json_of({})
        case {"x-guidance": {"lenient": True}}:
            rewriter = Rewriter(schema, is_exact=False)
        case dict():
            rewriter = Rewriter(schema, is_exact=True)
        case _:
            raise ValueError("the schema must be a JSON object.")
    rule = json_of(rewriter.rewrite())
    left_out += rewriter.left_out
    return rule


def _regex(regex: str) -> str:
    """As it is if llguidance can follow it, and else as JavaScript or Python would read it."""
    terminal = f"/{regex_to_lark(regex, 'dw')}/"
    if not LLMatcher.validate_grammar(f"start: {terminal}"):
        return terminal
    terminals = [f"/{each}/" for each in whole_matches(regex, is_anchored=True)]
    return f"REGEX\nREGEX: {' & '.join(terminals)}"


def main() -> None:
    limits = {
        resource.RLIMIT_CPU: (_MAX_PROCESSOR_SECONDS, _MAX_PROCESSOR_SECONDS + 1),  # SIGXCPU first, which tells why
        resource.RLIMIT_DATA: (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES),
        resource.RLIMIT_CORE: (0, 0),
    }
    for kind, limit in limits.items():
        with suppress(ValueError, OSError):  # a tighter one is in force
            resource.setrlimit(kind, limit)
    frame, shape = msgspec.convert(json.load(sys.stdin), tuple[Frame, OutputConstraint | None])
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=lambda: print(json.dumps(verdict(frame, shape)))).start()


if __name__ == "__main__":
    main()
