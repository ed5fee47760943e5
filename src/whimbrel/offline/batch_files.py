"""The two files of a batch, in OpenAI's format. The output is also the record of what is done."""

import codecs
import fcntl
import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from whimbrel.core.errors import StartupError
from whimbrel.offline.provenance import Provenance, differences

_RESULT_START = b'{"id":"batch_req_'
_CUT_OFF = b'"finish_reason":"length"'  # no string can hold this, since its quotes would be escaped


class Line(NamedTuple):
    id: str  # of the model and the line's text, so that a result finds its request wherever that moves
    number: int
    text: str


@contextmanager
def locked(results: Path) -> Iterator[None]:
    """Keep other runs away from an output. The lock is on a file beside it, since ordering replaces the output."""
    _check_plain(results)
    path = results.resolve().with_name(f".{results.resolve().name}.lock")
    with path.open("ab") as lock:
        is_ours = False
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = os.path.samestat(os.fstat(lock.fileno()), path.stat())  # or its last holder has just removed it
        if not is_ours:
            raise StartupError(f"Another run-batch is writing {results}; wait for it, or choose another file with -o.")
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


class BatchFiles:
    """Keeps the answers that the output already has. Its errors are dropped, so their lines are tried again."""

    def __init__(self, requests: Path, results: Path, model: str, provenance: Callable[[], Provenance] = dict) -> None:
        """`provenance` gives that of this run. It may be slow the first time, and must be quick after that."""
        _check_plain(requests)
        _check_plain(results)
        self.provenance = provenance
        self._requests, self._results, self._model = requests, results.resolve(), model
        self._ids = dict.fromkeys(line.id for line in self.lines())
        self._offsets: dict[str, int] = {}  # of the results, by id
        self.num_requests = len(self._ids)
        self.num_failed = 0
        self.num_cut_off = 0  # of the answered, those with a choice that reached its token limit
        self._results.touch()
        self._find_answers()
        self.put_in_order()

    @property
    def num_answered(self) -> int:
        return len(self._offsets) - self.num_failed

    def is_done(self, line: Line) -> bool:
        return line.id in self._offsets

    def lines(self) -> Iterator[Line]:
        with self._requests.open("rb") as file:
            is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        counts: Counter[str] = Counter()
        # A byte that is not UTF-8 spoils its own line alone.
        encoding, errors = ("utf-16", "replace") if is_wide else ("utf-8", "surrogateescape")
        with self._requests.open(encoding=encoding, errors=errors) as file:
            for number, raw in enumerate(file, 1):
                if text := raw.strip().lstrip("\ufeff").strip():  # joined files have a BOM each
                    name = xxhash.xxh3_128_hexdigest(f"{self._model}\n{text}".encode(errors="surrogateescape"))
                    counts[name] += 1
                    yield Line(f"batch_req_{name}{f'_{counts[name]}' * (counts[name] > 1)}", number, text)

    def add(self, line: Line, result: bytes, is_failure: bool) -> None:
        """Once this returns, the result outlives the process."""
        assert result.startswith(_RESULT_START)
        offset = self._results.stat().st_size
        try:
            with self._results.open("ab") as file:
                file.write(result + b"\n")
        except OSError:
            os.truncate(self._results, offset)  # on a full disk; half a line would spoil the next that fits
            raise
        self._offsets[line.id] = offset
        self.num_failed += is_failure
        self.num_cut_off += _CUT_OFF in result

    def put_in_order(self) -> None:
        """Write the results anew, in the order of the requests. A kill leaves the old file or the new one."""
        draft = self._results.with_name(f".{self._results.name}.part")
        try:
            with self._results.open("rb") as old, draft.open("wb") as new:
                for line_id in filter(self._offsets.__contains__, self._ids):
                    old.seek(self._offsets[line_id])
                    self._offsets[line_id] = new.tell()
                    new.write(old.readline())
                new.flush()
                os.fsync(new.fileno())
            shutil.copymode(self._results, draft)
            draft.replace(self._results)
        finally:
            draft.unlink(missing_ok=True)

    def _find_answers(self) -> None:
        num_unchecked = 0
        with self._results.open("rb") as file:
            for number, raw in enumerate(iter(file.readline, b""), 1):
                if not raw.endswith(b"\n") and _RESULT_START.startswith(raw[: len(_RESULT_START)]):
                    break  # a kill cut it short
                result = self._read_result(number, raw)
                if result.get("error") is not None:
                    continue
                if result["id"] not in self._ids:
                    raise StartupError(self._disagreement(number, result.get("custom_id")))
                self.num_cut_off += _CUT_OFF in raw and result["id"] not in self._offsets
                self._offsets[result["id"]] = file.tell() - len(raw)
                if isinstance(made_with := result.get("made_with"), dict):
                    self._check_provenance(made_with)
                else:
                    num_unchecked += 1
        if num_unchecked and len(self._offsets) < self.num_requests:
            logging.getLogger("whimbrel").warning(
                "%d answers in %s do not say what they were made with; they are kept.", num_unchecked, self._results
            )

    def _read_result(self, number: int, raw: bytes) -> dict[str, Any]:
        if raw.startswith(_RESULT_START):
            with suppress(ValueError):
                return json.loads(raw)
        raise StartupError(
            f"Line {number} of {self._results} is not a result as run-batch writes them; "
            "delete that line or the file, or choose another with -o."
        )

    def _disagreement(self, number: int, custom_id: object) -> str:
        """For an answer to no line of the input."""
        answer = f"Line {number} of {self._results} answers the request {custom_id!r:.100}"
        remedy = "Put that back as it was, delete the answer, or choose another file with -o."
        for line in self.lines():
            with suppress(ValueError, RecursionError, LookupError, TypeError):
                if json.loads(line.text, strict=False)["custom_id"] == custom_id:
                    change = f"line {line.number} of {self._requests} has changed since, or the model's name has"
                    return f"{answer}, but {change}. {remedy}"
        return f"{answer}, which {self._requests} does not have. {remedy}"

    def _check_provenance(self, made_with: Provenance) -> None:
        if made_with != self.provenance():
            raise StartupError(
                f"{self._results} has answers that were made in another way: "
                f"{'; '.join(differences(made_with, self.provenance()))}. "
                "Go back to that, or choose another file with -o."
            )


def _check_plain(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} is not a plain file, which a batch needs in order to resume.")
