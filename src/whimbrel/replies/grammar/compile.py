"""Turn what a request asks of its answer into one checked grammar, for a worker to follow."""

import asyncio
import json
import logging
import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from functools import lru_cache

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import OutputConstraint

_MAX_KEPT_GRAMMARS = 128
_PATIENCE_SECONDS = 60  # the checker limits its own processor time where the system lets it

_threads = ThreadPoolExecutor(4, "whimbrel-grammar")


async def checked_grammar(shape: OutputConstraint | None, frame: str, param: str) -> OutputConstraint:
    """`frame` is Lark, in which `shaped` stands for the shape. Raises RequestError, which blames `param`."""
    # Requests with the same grammar share one check, so one that leaves must not cancel it.
    try:
        verdict = await asyncio.shield(asyncio.wrap_future(_verdict(shape, frame)))
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        _verdict.cache_clear()  # the machine was at fault, and the next try may work
        raise RequestError(f"{param} could not be checked ({type(error).__name__}); try again.", param, 503) from None
    if "grammar" not in verdict:
        raise RequestError(f"{param} cannot be used: {verdict['fault']}", param)
    return OutputConstraint(grammar=verdict["grammar"])


@lru_cache(_MAX_KEPT_GRAMMARS)
def _verdict(shape: OutputConstraint | None, frame: str) -> Future[dict[str, str]]:
    return _threads.submit(_check, shape, frame)


def _check(shape: OutputConstraint | None, frame: str) -> dict[str, str]:
    """In a process of its own: a grammar can take any time and memory to compile, or overflow the stack."""
    command = [sys.executable, "-P", "-m", "whimbrel.replies.grammar.check"]
    question = json.dumps({"frame": frame, "shape": shape and asdict(shape)}).encode()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    done = subprocess.run(command, input=question, env=environment, capture_output=True, timeout=_PATIENCE_SECONDS)
    if done.returncode == 1:  # Python's own failure, such as a missing package
        logging.getLogger("whimbrel").error("The grammar checker failed:\n%s", done.stderr.decode(errors="replace"))
    elif done.returncode:
        return {"fault": "it takes too much time or memory to compile; simplify it."}
    return json.loads(done.stdout)
