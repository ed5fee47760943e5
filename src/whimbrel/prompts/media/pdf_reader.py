"""The process that reads one PDF: `python -m` this module, with "text" or a page's most pixels, and the file on stdin.

PDFium takes one thread at a time, and a page can take it any time and memory. Here that harms no other request.
Each message on stdout is a line of JSON. A page's picture follows its line, as RGB bytes.
"""

import json
import math
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

MAX_PAGES = 2048
MAX_PAGE_SECONDS = 20  # of processor time
MAX_SECONDS = 600
MAX_MEMORY_BYTES = 2 * 2**30
_PIXELS_PER_POINT = 2.0  # 144 to the inch, at which 8-point type is legible


def main() -> None:
    with suppress(ValueError, OSError):  # a lower limit holds already, or the system has none
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (MAX_SECONDS, MAX_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    import pypdfium2

    try:
        signal.setitimer(signal.ITIMER_PROF, MAX_PAGE_SECONDS)  # its signal ends the process
        document = pypdfium2.PdfDocument(sys.stdin.buffer.read())
        document.init_forms()
        if len(document) > MAX_PAGES:
            _send({"error": f"it has {len(document)} pages, and the most is {MAX_PAGES}"})
            return
        for number in range(len(document)):
            signal.setitimer(signal.ITIMER_PROF, MAX_PAGE_SECONDS)
            if sys.argv[1] == "text":
                _send_text(document, number)
            else:
                _send_picture(document[number], int(sys.argv[1]))
    except pypdfium2.PdfiumError as error:
        is_locked = error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD
        _send({"error": "it needs a password" if is_locked else f"it is damaged or cut off ({error})"})
    except MemoryError:
        _send({"error": f"it takes more than {MAX_MEMORY_BYTES // 2**30} GiB of memory"})


def _send_text(document: Any, number: int) -> None:
    page = document[number]
    if page.formenv:  # what was filled into a form is no part of the page's text until then
        page.flatten()
        page.close()
        page = document[number]
    _send({"text": page.get_textpage().get_text_bounded()})
    page.close()


def _send_picture(page: Any, max_pixels: int) -> None:
    width, height = page.get_size()
    scale = _PIXELS_PER_POINT
    while math.ceil(width * scale) * math.ceil(height * scale) > max_pixels:
        scale *= 0.95
    image = page.render(scale).to_pil().convert("RGB")
    _send({"size": image.size}, image.tobytes())
    page.close()


def _send(message: dict[str, Any], pixels: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n" + pixels)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
