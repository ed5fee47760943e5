"""Read what Linux says of itself under /sys and /proc."""

from contextlib import suppress
from pathlib import Path


def read_setting(path: Path) -> str:
    """Empty if this kernel has no such file."""
    with suppress(OSError):
        return path.read_text().strip()
    return ""
