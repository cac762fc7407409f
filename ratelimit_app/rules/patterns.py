"""The values that an entry of `only_with` asks for. `*` is any text, and case is ignored."""

from collections.abc import Iterable


class Patterns:
    """Tests whether a text fits any of some patterns. It never goes back, so time is linear."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._exact: set[str] = set()
        self._anywhere: list[str] = []  # Of the form *text*.
        self._others: list[list[str]] = []  # The pieces between the stars.
        for pattern in patterns:
            match pattern.casefold().split("*"):
                case [whole]:
                    self._exact.add(whole)
                case ["", inner, ""]:
                    self._anywhere.append(inner)
                case pieces:
                    self._others.append(pieces)
        self.are_anchored = bool(self._exact or self._others)  # Some care where the text starts.

    def match(self, text: str) -> bool:
        text = text.casefold()
        for inner in self._anywhere:
            if inner in text:
                return True
        return self.are_anchored and (
            text in self._exact or any(_fits(text, *pieces) for pieces in self._others)
        )


def _fits(text: str, first: str, *rest: str) -> bool:
    *middle, last = rest
    start = len(first)
    end = len(text) - len(last)
    if start > end or not (text.startswith(first) and text.endswith(last)):
        return False
    for piece in middle:
        if (found := text.find(piece, start, end)) < 0:
            return False
        start = found + len(piece)
    return True
