"""A progress bar on standard error."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LEAST_BYTES = 2**26  # less is done before a bar could be read
_LOG_INTERVAL_SECONDS = 5.0  # in a log each redrawing stays


@contextmanager
def byte_progress(description: str, num_bytes: int) -> Iterator[Callable[[int], object]]:
    """Gives the function that advances the bar."""
    if num_bytes < _LEAST_BYTES or sys.stderr is None:
        yield lambda num_done: None
        return
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0  # no thread that outlives the bar

    Bar.set_lock(threading.RLock())  # tqdm's own is a named semaphore, which a killed worker could leave behind
    interval = 0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
    with Bar(desc=description, total=num_bytes, unit="B", unit_scale=True, miniters=1, mininterval=interval) as bar:
        yield bar.update
