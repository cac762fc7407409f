"""The values of a request that a key can be made of."""

from typing import NamedTuple

from ratelimit_app.rules.text import digest


class Unclear(NamedTuple):
    """Stands for a value that cannot be read, or that a view could read in several ways."""

    candidates: tuple[object, ...] = ()  # Each of them is charged. With none, the address is.
    repeats: tuple[object, ...] = ()  # Further values, which only `only_with` looks at.


class RequestData:
    """Reads values from a request. Django, the wrappers and logs each have a subclass."""

    method = ""
    path = ""

    def header(self, name: str) -> str:
        """A header's value. It is empty if the request lacks it, and so is that of `query`."""
        return ""

    def header_value(self, name: str) -> str | Unclear:
        """The header as a key part."""
        return self.header(name).strip()

    def query(self, name: str) -> str | Unclear:
        return ""

    def query_string(self) -> str:
        """The whole query, in any spelling that is the same for equal queries."""
        return ""

    def fingerprint(self, text: str) -> str:
        """A hash of the text. Under Django it is keyed, so nobody else can work it out."""
        return digest(text)

    def route(self) -> str:
        return ""

    def kwarg(self, name: str) -> object:
        """An argument from the URL, or None."""
        return None

    def field(self, name: str) -> object:
        """A field of the body, None or `Unclear`. Only a kind with `reads_body` may ask."""
        return None
