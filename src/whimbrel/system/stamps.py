"""Tell that a file has not changed without reading it."""

import os
import time
from pathlib import Path

# How coarse a file's times can be: a tick of the kernel's clock, or 2 s where a file system keeps no fractions.
_FINE_TICK_NS = 10_000_000
_COARSE_TICK_NS = 2_000_000_000


def file_stamp(file: Path | int) -> str:
    """Any later write or replacement gives another stamp, since no program can set a file's change time."""
    facts = os.stat(file)
    tick_ns = _FINE_TICK_NS if facts.st_ctime_ns % 10**9 else _COARSE_TICK_NS
    age_ns = time.time_ns() - facts.st_ctime_ns
    if 0 <= age_ns < tick_ns:  # a second write within this tick would get the same time
        time.sleep((tick_ns - age_ns) / 1e9)
    return f"{facts.st_ino} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
