"""How a feature keeps something for the length of one request."""

from typing import TYPE_CHECKING

from ratelimit_app.request.incoming import Incoming
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.steps import Steps

if TYPE_CHECKING:
    from ratelimit_app.request.ticket import Ticket


class RequestState:
    """A feature's part of one request. A step makes it with `ticket.state`.

    The ticket then calls these methods as things happen. A state must not keep the ticket.
    """

    def paid(self, rule: Rule, total: int, now: float) -> None:
        """What the request has paid to a rule has changed."""

    def queued(self) -> None:
        """The request is about to wait its turn in a leaky bucket."""

    def cancelled(self) -> None:
        """All that the request has spent has been refunded. It may be decided again."""

    def count(self, ticket: "Ticket", request: Incoming, status: int | None) -> Steps[None] | None:
        """The view has ended, with this status or with none. This may be called twice."""
        return None

    def recorded(self, ticket: "Ticket") -> None:
        """The outcome is final."""

    def settled(self) -> None:
        """What the request has paid is final. Only services call this, since they cannot settle."""

    def closed(self) -> None:
        """The request's work has ended. This may be called twice, and from any thread."""
