"""The process of a rank other than 0. It holds a share of the model, and runs whatever rank 0 runs."""

import os
import signal
import sys
import threading
from typing import IO

from whimbrel.checkpoints.adapters import read_again
from whimbrel.core.errors import WhimbrelError
from whimbrel.engine.executor import ModelExecutor
from whimbrel.engine.parallel import messages
from whimbrel.models.loader import load_model
from whimbrel.ops.backends import open_backend
from whimbrel.system.processes import wait_until_orphaned


def follow(incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    from whimbrel.engine.parallel.collectives import (
        Collectives,  # torch takes seconds, and by now the leader is being watched
    )

    if not isinstance(load := messages.receive(incoming), messages.Load):
        return
    try:
        ops = open_backend(load.settings, load.rank)
        process_group = Collectives(load.rank, load.settings.tensor_parallel_size, ops.device)
        rank = ModelExecutor(ops, load_model(load.checkpoint, load.settings, ops, process_group))
    except WhimbrelError as error:
        messages.send(messages.Reply(str(error)), outgoing)
        return
    messages.send(messages.Reply(), outgoing)
    process_group.is_in_step = True
    while order := messages.receive(incoming):
        match order:
            case messages.Run(task, arrays, scales):
                rank.run(task, [each.unpack() for each in arrays], {key: each.unpack() for key, each in scales.items()})
            case messages.Connect(rendezvous_file):
                process_group.connect(rendezvous_file)
            case messages.Measure(max_step_tokens):
                messages.send(messages.Reply(free_memory_bytes=rank.free_memory_bytes(max_step_tokens)), outgoing)
            case messages.Allocate(num_blocks, block_size):
                rank.allocate(num_blocks, block_size)
            case messages.Attach(adapter):
                rank.attach(read_again(adapter))


def _exit_with_leader(leader_pid: int) -> None:
    """The end of the input says the same, but not to a rank that is loading or in the middle of a step."""
    wait_until_orphaned(leader_pid)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_leader, args=(int(sys.argv[1]),), daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing a library prints is taken for a reply
    follow(sys.stdin.buffer, replies)
    os._exit(0)  # taking a process group down in good order would wait for ranks that are gone
