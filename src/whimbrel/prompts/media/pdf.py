"""The pages of a PDF, as text or as pictures, one at a time."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from PIL import Image

from whimbrel.core.errors import RequestError, WorkerError
from whimbrel.prompts.media import pdf_reader
from whimbrel.prompts.media.cache import Check
from whimbrel.prompts.media.image_files import check_pixels
from whimbrel.prompts.media.sources import read_encoded
from whimbrel.system.processes import child_environment

_MAX_PAGE_PIXELS = 2**22  # A3 fits at full resolution; a larger page is drawn smaller


def page_texts(content: Any, check: Check) -> Iterator[str]:
    for message, _ in _read(content, "text", check):
        # PDFium marks a word that was hyphenated at the end of a line.
        yield message["text"].replace("\r\n", "\n").replace("\x02", "-\n").strip()


def page_pictures(content: Any, max_pixels: int, check: Check) -> Iterator[Image.Image]:
    for message, pixels in _read(content, str(min(max_pixels, _MAX_PAGE_PIXELS)), check):
        width, height = message["size"]
        check_pixels(width, height, max_pixels)
        yield Image.frombytes("RGB", (width, height), pixels)


def _read(content: Any, wanted: str, check: Check) -> Iterator[tuple[dict[str, Any], bytes]]:
    command = [sys.executable, "-P", "-m", pdf_reader.__name__, wanted]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=child_environment())
    assert process.stdin and process.stdout
    try:
        with suppress(BrokenPipeError), process.stdin:  # if it ended early, its status says why
            process.stdin.write(read_encoded(content))
        num_pages = 0
        while (line := process.stdout.readline()).endswith(b"\n"):
            message = json.loads(line)
            if "error" in message:
                raise RequestError(f"The PDF cannot be read: {message['error']}.")
            width, height = message.get("size", (0, 0))
            if len(pixels := process.stdout.read(3 * width * height)) < 3 * width * height:
                break
            yield message, pixels
            num_pages += 1
            check()
        if process.wait() > 0:  # Python's own failure, such as a missing package
            raise WorkerError("The PDF reader failed; the server's log has its error.")
        if process.returncode < 0:
            raise RequestError(
                f"Page {num_pages + 1} of the PDF cannot be read: it is damaged, or takes more than "
                f"{pdf_reader.MAX_PAGE_SECONDS} seconds or {pdf_reader.MAX_MEMORY_BYTES // 2**30} GiB."
            )
    finally:
        process.kill()
        process.wait()
        process.stdout.close()
