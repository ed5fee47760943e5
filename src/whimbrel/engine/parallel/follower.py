"""The process of a rank other than 0. It holds a share of the model, and runs whatever rank 0 runs."""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import IO

from whimbrel.checkpoints.adapters import read_again
from whimbrel.core.arrays import decode_array
from whimbrel.core.errors import WhimbrelError
from whimbrel.engine.cache.transfer import Transfer
from whimbrel.engine.executor import ModelExecutor
from whimbrel.engine.parallel import messages
from whimbrel.engine.parallel.groups import open_group
from whimbrel.models.loader import load_model
from whimbrel.ops.backends import open_backend
from whimbrel.system.logs import start_worker_logging
from whimbrel.system.processes import wait_until_orphaned


def follow(incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    if not isinstance(load := messages.receive(incoming), messages.Load):
        return
    try:
        ops = open_backend(load.settings, load.rank)
        process_group = open_group(load.rank, load.channels, ops.device)
        executor = ModelExecutor(ops, load_model(load.checkpoint, load.settings, ops, process_group))
    except WhimbrelError as error:
        messages.send(messages.FollowerStatus(str(error)), outgoing)
        return
    messages.send(messages.FollowerStatus(), outgoing)
    process_group.is_in_step = True
    while command := messages.receive(incoming):
        match command:
            case messages.Run(task, arrays, scales):
                columns = {digest: decode_array(*each) for digest, each in scales.items()}
                executor.run(task, [decode_array(*each) for each in arrays], columns)
            case Transfer():
                errors = executor.transfer(command, load.rank)
                messages.send(messages.FollowerStatus(transfer_errors=errors), outgoing)
            case messages.Connect():
                process_group.connect()
            case messages.Measure(max_step_tokens):
                num_free = executor.free_memory_bytes(max_step_tokens)
                messages.send(messages.FollowerStatus(free_memory_bytes=num_free), outgoing)
            case messages.Allocate(num_blocks, block_size):
                executor.allocate(num_blocks, block_size)
            case messages.Attach(adapter):
                executor.attach(read_again(adapter))


def _exit_with_leader(leader_pid: int) -> None:
    """The end of the input says the same, but not to a rank that is loading or in the middle of a step."""
    wait_until_orphaned(leader_pid)
    os._exit(1)


if __name__ == "__main__":
    start_worker_logging()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_leader, args=(int(sys.argv[1]),), daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing a library prints is taken for a reply
    with suppress(BrokenPipeError):  # another rank has ended, and rank 0 reports that
        follow(sys.stdin.buffer, replies)
    os._exit(0)  # taking a process group down in good order would wait for ranks that are gone
