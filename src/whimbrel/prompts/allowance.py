"""What making one prompt may cost, and the threads that keep long prompts out of the way of short ones."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from whimbrel.core.errors import ContextError, RequestError

T = TypeVar("T")

# Either is about a tenth of a second of a thread.
_SHORT_CHARACTERS = 2**17
_SHORT_SECONDS = 0.1


class OverAllowanceError(RequestError):
    pass


class _TooManyCharactersError(OverAllowanceError, ContextError):
    pass


class Allowance:
    """For one thread, from the moment it is made."""

    def __init__(self, max_characters: int, max_seconds: float) -> None:
        self.max_characters = max_characters
        self._max_seconds = max_seconds
        self._deadline = time.thread_time() + max_seconds
        self._num_characters = 0

    def spend(self, num_characters: int, param: str) -> None:
        self._num_characters += num_characters
        self.check_size(self._num_characters, param)

    def check_size(self, num_characters: int, param: str) -> None:
        if num_characters > self.max_characters:
            raise _TooManyCharactersError(
                f"The prompt comes to more than {self.max_characters} characters (--max-prompt-characters); "
                "shorten it.",
                param,
            )

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise OverAllowanceError(
                f"The chat template takes more than {self._max_seconds:g} seconds over this request "
                "(--max-template-seconds); send fewer messages or tools.",
                "messages",
            )


class Lanes:
    """Nothing tells what a prompt costs until it is made. So it is tried as a short one, and else made again."""

    def __init__(self, max_characters: int, max_seconds: float) -> None:
        self._limits = max_characters, max_seconds
        self._short_limits = min(max_characters, _SHORT_CHARACTERS), min(max_seconds, _SHORT_SECONDS)
        self._short = ThreadPoolExecutor(4, "whimbrel-text")
        self._long = ThreadPoolExecutor(2, "whimbrel-long-text")  # few, as tokenizing takes 100 times a text's size

    async def run(self, work: Callable[[Allowance], T]) -> T:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._short, lambda: work(Allowance(*self._short_limits)))
        except OverAllowanceError:
            pass
        return await loop.run_in_executor(self._long, lambda: work(Allowance(*self._limits)))

    def close(self) -> None:
        self._short.shutdown(wait=False, cancel_futures=True)
        self._long.shutdown(wait=False, cancel_futures=True)
