"""The process that tries a grammar out."""

import asyncio
import subprocess
import sys

import pytest

from whimbrel.core.errors import RequestError
from whimbrel.core.sampling import OutputConstraint
from whimbrel.replies.grammar.compile import checked_grammar


@pytest.mark.parametrize(("signal", "status"), [("SIGKILL", 503), ("SIGTERM", 503), ("SIGXCPU", 400)])
def test_the_death_of_a_checker_is_not_remembered(monkeypatch, signal, status):
    shape, run = OutputConstraint(choice=("yes", signal)), subprocess.run
    dying = f"import resource as r, signal as s; r.setrlimit(r.RLIMIT_CORE, (0, 0)); s.raise_signal(s.{signal})"
    with monkeypatch.context() as patch, pytest.raises(RequestError) as caught:
        patch.setattr(subprocess, "run", lambda _, **options: run([sys.executable, "-c", dying], **options))
        asyncio.run(checked_grammar(shape, "start: shaped", "choice"))
    assert caught.value.status == status
    assert signal in asyncio.run(checked_grammar(shape, "start: shaped", "choice")).grammar
