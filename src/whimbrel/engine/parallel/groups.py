"""Choose the collectives that fit a backend."""

from whimbrel.engine.parallel.collectives import Channels, Collectives
from whimbrel.engine.parallel.shared_memory_group import SharedMemoryGroup


def open_group(rank: int, channels: Channels, device: str) -> Collectives:
    if device == "cpu":
        return SharedMemoryGroup(rank, channels)
    from whimbrel.engine.parallel.torch_group import TorchGroup

    return TorchGroup(rank, channels, device)
