"""Turns on the cores, between processes."""

import select
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

from whimbrel.cluster.turns import Turn, TurnShare

HOLDER = """
import sys
from whimbrel.cluster.turns import Turn, TurnShare
turn = Turn(TurnShare(*map(int, sys.argv[1:])))
assert turn.take()
print(flush=True)
sys.stdin.readline()
turn._ends_at = 0
print(turn.take(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def file():
    with tempfile.TemporaryFile() as opened:
        yield opened.fileno()


@contextmanager
def holder(share):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HOLDER, *map(str, share)], pass_fds=share[:1], **pipes) as process:
        assert process.stdout.readline()
        yield process
        process.kill()


def woken(turn, seconds=60):
    return bool(select.select([turn.wake_descriptor], [], [], seconds)[0])


def test_a_worker_that_dies_in_its_turn_holds_up_no_other(file):
    turn = Turn(TurnShare(file, 0, 1))
    with holder(TurnShare(file, 1, 2)):
        assert not turn.take()
        assert not woken(turn, 0.05)
    assert woken(turn) and turn.take()


def test_the_workers_of_one_model_do_not_wait_for_each_other(file):
    with holder(TurnShare(file, 0, 2)):
        assert Turn(TurnShare(file, 1, 2)).take()


def test_a_turn_that_has_ended_goes_to_the_one_in_line(file):
    turn = Turn(TurnShare(file, 0, 1))
    with holder(TurnShare(file, 0, 1)) as other:
        assert not turn.take()
        assert not woken(turn, 0.5)
        print(file=other.stdin, flush=True)
        assert other.stdout.readline() == "False\n"
        assert woken(turn) and turn.take()
