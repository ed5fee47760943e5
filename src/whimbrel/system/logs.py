"""The log on standard error, in one form for the front end and its workers."""

import logging
import os

LEVELS = ("debug", "info", "warning", "error", "critical")
LEVEL_VARIABLE = "WHIMBREL_LOG_LEVEL"


class _Formatter(logging.Formatter):
    """Each line of a record starts with its time, so that a traceback survives `grep` and `sort`."""

    def __init__(self, source: str) -> None:
        super().__init__(datefmt="%Y-%m-%d %H:%M:%S")
        self._source = source

    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else record.levelname
        start = " ".join(filter(None, [self.formatTime(record, self.datefmt), level, self._source]))
        return "\n".join(f"{start} {line}" for line in super().format(record).splitlines())


def start_logging(level: str, source: str = "") -> None:
    """Libraries log from warnings up, and at `debug` their remarks too."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(source))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.getLogger().setLevel(logging.INFO if level == "debug" else max(number, logging.WARNING))
    logging.getLogger("whimbrel").setLevel(number)


def start_worker_logging() -> None:
    """At the level of the process that started this one."""
    level = os.environ.get(LEVEL_VARIABLE, "")
    start_logging(level if level in LEVELS else "warning", f"[worker pid {os.getpid()}]")


def current_level() -> str:
    logger = logging.getLogger("whimbrel")
    enabled = (level for level in LEVELS if logger.isEnabledFor(logging.getLevelNamesMapping()[level.upper()]))
    return next(enabled, LEVELS[-1])
