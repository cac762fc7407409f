"""A request, as an entry point shows it to the rules."""

from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from ratelimit_app.request.caller import Caller
from ratelimit_app.rules.keys import KeyPart
from ratelimit_app.rules.request_data import RequestData
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.steps import Steps


class Incoming(RequestData):
    """What the rules can learn of one request. Each entry point has a subclass."""

    raw: Mapping[str, Any] = {}  # The WSGI environ or the ASGI scope.
    is_answered = False  # The site has done the work already, so shedding would save nothing.
    is_staff_in_admin = False  # Known once `identify` has run.
    is_hurried = False  # A step wants the request to be decided as early as it can be.
    calls: Sequence[RequestData] = ()  # Set by `read_body`, if the body is a batch.
    unreadable = ""  # Set by `read_body`: the bound that the body is past, as a sentence.

    def read_body(self, names: tuple[str, ...]) -> None:
        """Prepare `field` to answer for these names. It may block."""

    def field_holding(self, value: str) -> str:
        """The name of a field that has this value, as `field_text` spells it. It may block."""
        return ""

    def large_body(self) -> str:
        """If the body is too large to parse, the size that it is over, in words."""
        return ""

    def identify(self, parts: Container[str], caller: Caller) -> Steps[None] | None:
        """Fill in the caller's user and tier, and the site's own keys that are among `parts`."""
        return None

    def name(self, caller: Caller) -> Steps[None] | None:
        """Fill in the caller's user if that is not known yet. Only the history uses the name."""
        return None

    def has_credentials(self) -> bool:
        """Whether the request carries a session or credentials, going by its headers."""
        return False

    def signs_out(self) -> bool:
        """Whether it is for the site's view that ends a session."""
        return False

    def credentials_key(self) -> Hashable:
        """A value that is equal for requests with the same credentials. None without any."""
        return None

    def kind_of_work(self) -> str:
        """A name for the requests that should take about as long as this one."""
        return f"{self.method} {self.route()}"

    def query_string(self) -> str:
        return str(self.raw.get("QUERY_STRING") or self.raw.get("query_string") or "")

    def statuses(self, status: int, rules: Collection[Rule]) -> Steps[list[int]]:
        """The statuses that a response counts as, under these rules."""
        yield from ()
        return [status]

    def read(self, parts: Sequence[KeyPart], caller: Caller) -> Steps[None] | tuple[()]:
        """Give the caller the request's values for these key parts. Only a body is waited for."""
        for part in parts:
            if part.kind.reads_body:
                return self._read_with_body(parts, caller)
        for part in parts:
            caller.note(part.text, part.values_in(self))
        return ()

    def _read_with_body(self, parts: Sequence[KeyPart], caller: Caller) -> Steps[None]:
        yield partial(self.read_body, tuple(part.name for part in parts if part.kind.reads_body))
        for part in parts:
            if self.calls and part.kind.reads_body:
                self._read_calls(part, caller)
            else:
                caller.note(part.text, part.values_in(self))

    def _read_calls(self, part: KeyPart, caller: Caller) -> None:
        """Read a part from each call of a batch. The request has it if any of its calls has."""
        caller.calls = caller.calls or tuple(Caller(caller.origin) for _ in self.calls)
        found = [part.values_in(call) for call in self.calls]
        for call, values in zip(caller.calls, found, strict=True):
            call.note(part.text, values)
        caller.note(part.text, next((each[:1] for each in found if each is not None), None))
