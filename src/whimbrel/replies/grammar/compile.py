"""Turn what a request asks of its answer into one checked grammar, for a worker to follow."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import OutputConstraint
from whimbrel.replies.grammar.frame import Frame

_MAX_KEPT_GRAMMARS = 128
_PATIENCE_SECONDS = 60  # the checker limits its own processor time where the system lets it
# How a checker ends that is out of time, of memory or of stack. Any other signal came from outside.
_LIMIT_SIGNALS = (signal.SIGXCPU, signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS)

_logger = logging.getLogger("whimbrel")
_threads = ThreadPoolExecutor(4, "whimbrel-grammar")
_verdicts: OrderedDict[str, Future[dict[str, str]]] = OrderedDict()  # by question, the least recently used first
_verdicts_lock = threading.Lock()


async def checked_grammar(shape: OutputConstraint | None, frame: Frame | str, param: str) -> OutputConstraint:
    """In `frame`, which may be Lark alone, `shaped` stands for the shape. Raises RequestError, which blames `param`."""
    question = json.dumps([Frame(frame) if isinstance(frame, str) else frame, shape], default=vars)
    try:
        # Requests with the same grammar share one check, so one that leaves must not cancel it.
        verdict = await asyncio.shield(asyncio.wrap_future(_verdict(question)))
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        if isinstance(error, subprocess.CalledProcessError) and -error.returncode in _LIMIT_SIGNALS:
            cause = "it takes too much time or memory to compile; simplify it."
            raise RequestError(f"{param} cannot be used: {cause}", param) from None
        raise RequestError(f"{param} could not be checked ({type(error).__name__}); try again.", param, 503) from None
    if "grammar" not in verdict:
        param = verdict.get("param", param)
        raise RequestError(f"{param} cannot be used: {verdict['fault']}", param)
    return OutputConstraint(grammar=verdict["grammar"])


def _verdict(question: str) -> Future[dict[str, str]]:
    """Only what a checker said is remembered. That one died may be the machine's fault, so the next try is new."""
    with _verdicts_lock:
        verdict = _verdicts.pop(question, None)
        if verdict is None or (verdict.done() and verdict.exception()):
            verdict = _threads.submit(_check, question)
        _verdicts[question] = verdict
        if len(_verdicts) > _MAX_KEPT_GRAMMARS:
            _verdicts.popitem(last=False)
        return verdict


def _check(question: str) -> dict[str, str]:
    """In a process of its own: a grammar can take any time and memory to compile, or overflow the stack."""
    command = [sys.executable, "-P", "-m", "whimbrel.replies.grammar.check"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(
        command, input=question.encode(), env=environment, capture_output=True, timeout=_PATIENCE_SECONDS
    )
    if done.returncode == 1:  # Python's own failure, such as a missing package
        _logger.error("The grammar checker failed:\n%s", done.stderr.decode(errors="replace"))
    done.check_returncode()
    verdict = json.loads(done.stdout)
    if left_out := verdict.get("left_out"):
        _logger.warning("A schema that is not strict is enforced without %.500r.", left_out)
    return verdict
