"""Translation for code that must not import Django. Without Django, all is in English."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_translate: Callable[[str], str] = str
_is_english = ContextVar("ratelimit_is_english", default=False)


def translate_with(function: Callable[[str], str]) -> None:
    global _translate
    _translate = function


def gettext(message: str) -> str:
    return message if _is_english.get() else _translate(message)


def gettext_noop(message: str) -> str:
    """Marks a message that is translated later."""
    return message


@contextmanager
def in_english() -> Iterator[None]:
    """Switch translation off inside the block, as for text that goes into a log."""
    token = _is_english.set(True)
    try:
        yield
    finally:
        _is_english.reset(token)


class Sentence(NamedTuple):
    """Text that is stored and logged in English, and later shown in its reader's language."""

    message: str
    values: dict[str, str]

    @classmethod
    def of(cls, message: str, **values: str) -> "Sentence":
        return cls(message, values)

    @property
    def english(self) -> str:
        return self.message % self.values

    @property
    def translated(self) -> str:
        return gettext(self.message) % self.values
