"""Cuts a stream of text at its first stop string."""

from bisect import bisect_left
from collections.abc import Sequence


class StopStrings:
    """The match that ends first wins, then the longest, so how the text is split cannot matter."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = sorted(stops)
        self._first_characters = {stop[0] for stop in stops}
        self._held = ""
        self.matched = False

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """The text that can no longer be part of a stop string. A match must end in `text`."""
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if stop in text and (start := text.find(stop, max(0, seen + 1 - len(stop)))) >= 0
        ]
        if matches and may_stop:
            self.matched = True
            self._held = ""
            _, start = min(matches)
            return text[:start]
        start = self._start_of_partial_match(text)
        self._held = text[start:]
        return text[:start]

    def finish(self) -> str:
        """The text that was held back for a match that never came."""
        return self._held

    def _start_of_partial_match(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._first_characters:
                tail = text[start:]
                # The stops that start with it, if any do, sort right after it.
                after = bisect_left(self._stops, tail)
                if after < len(self._stops) and self._stops[after].startswith(tail):
                    return start
        return len(text)
