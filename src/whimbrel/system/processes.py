"""What every child process of ours needs: to import this very package, and to end with its parent."""

import os
import time
from pathlib import Path

from whimbrel.system.logs import LEVEL_VARIABLE, current_level

_PARENT_CHECK_SECONDS = 0.5


def child_environment() -> dict[str, str]:
    environment = os.environ | {LEVEL_VARIABLE: current_level()}
    package_root = Path(__file__).parents[2]
    if package_root.name not in ("site-packages", "dist-packages"):  # found by a change to sys.path, perhaps
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(package_root)]))
    return environment


def wait_until_orphaned(parent_pid: int) -> None:
    # Linux's parent-death signal would not do: it comes when the spawning thread ends, not the process.
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_CHECK_SECONDS)
