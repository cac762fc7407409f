"""A request, as an entry point shows it to the rules."""

from collections.abc import Collection, Container, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from ratelimit_app.request.caller import Caller
from ratelimit_app.rules.keys import KeyPart, RequestData
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.steps import Steps


class Incoming(RequestData):
    """What the rules can learn of one request. Each entry point has a subclass."""

    raw: Mapping[str, Any] = {}  # The WSGI environ or the ASGI scope.
    is_answered = False  # The site has done the work already, so shedding would save nothing.
    is_staff_in_admin = False  # Known once `identify` has run.
    is_hurried = False  # A step wants the request to be decided as early as it can be.

    def read_body(self, names: tuple[str, ...]) -> None:
        """Prepare `field` to answer for these names. It may block."""

    def large_body(self) -> str:
        """If the body is too large to parse, the size that it is over, in words."""
        return ""

    def identify(self, parts: Container[str], caller: Caller) -> Steps[None] | None:
        """Fill in the caller's user and tier, and the site's own keys that are among `parts`."""
        return None

    def name(self, caller: Caller) -> Steps[None] | None:
        """For the history alone: fill in the caller's user, if that is not known yet."""
        return None

    def has_credentials(self) -> bool:
        """Whether the request carries a session or credentials, going by its headers."""
        return False

    def credentials_key(self) -> Hashable:
        """Equal for requests that carry the same credentials. None if there are none."""
        return None

    def kind_of_work(self) -> str:
        """A name for the requests that should take about as long as this one."""
        return f"{self.method} {self.route()}"

    def statuses(self, status: int, rules: Collection[Rule]) -> Steps[list[int]]:
        """The statuses that a response counts as, under these rules."""
        yield from ()
        return [status]

    def read(self, parts: Sequence[KeyPart], caller: Caller) -> Steps[None]:
        """Give the caller the request's values for these key parts."""
        if fields := tuple(part.name for part in parts if part.kind.reads_body):
            yield partial(self.read_body, fields)
        for part in parts:
            values = part.values_in(self)
            caller.values[part.text] = values[0] if values else None
            if values is None:
                caller.lacks |= {part.text}
            else:
                caller.other_readings += tuple((part.text, other) for other in values[1:])
