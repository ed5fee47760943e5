"""Find stop strings in text that arrives in parts."""

from bisect import bisect_left


class StopStrings:
    """Holds back text that may be the start of a stop string, and releases it once it cannot be."""

    def __init__(self, strings: tuple[str, ...], keep_match: bool = False) -> None:
        self._strings = sorted(strings)
        self._keep_match = keep_match
        self._held = ""
        self.match: str | None = None

    def push(self, text: str, may_stop: bool = True) -> str:
        """The text that is now safe to show. If it ends the answer, `match` is set."""
        if not self._strings:
            return text
        num_old = len(self._held)
        text = self._held + text
        if may_stop and (found := self._first_match(text, num_old)):
            start, self.match = found
            self._held = ""
            return text[: start + len(self.match) * self._keep_match]
        start = next((start for start in range(len(text)) if self._may_become_match(text[start:])), len(text))
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str, num_old: int) -> tuple[int, str] | None:
        """Only a match that ends in the new text counts: an older one came while stopping was forbidden."""
        starts = ((text.find(string, max(num_old - len(string) + 1, 0)), string) for string in self._strings)
        return min((found for found in starts if found[0] >= 0), default=None)

    def _may_become_match(self, tail: str) -> bool:
        at = bisect_left(self._strings, tail)
        return at < len(self._strings) and self._strings[at].startswith(tail)
