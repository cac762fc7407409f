"""What a feature can add to a process."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ratelimit_app.request.events import Event
from ratelimit_app.request.route import Route
from ratelimit_app.rules.rulebook import Rulebook

if TYPE_CHECKING:
    from ratelimit_app.process.base import Process
    from ratelimit_app.process.exchange import Exchange
    from ratelimit_app.process.site import Runtime

Batch = dict[str, list[Any]]  # Lists of items, by name. It travels as JSON.


class Feature:
    """The hooks that a process calls on its one instance of a feature. All are optional."""

    def __init__(self, process: "Process") -> None:
        self.process = process

    @property
    def has_more(self) -> bool:
        """Whether it holds more than one batch can take."""
        return False

    def follow(self, rulebook: Rulebook) -> None:
        """Prepare for a new rulebook, which is about to come into force."""

    def attach(self, route: Route) -> None:
        """Add steps to a route that is being compiled, if its rules use this feature."""

    def read(self, events: Sequence[Event]) -> None:
        """Take in what has become of recent requests. It is called in the background."""

    def take(self, is_last: bool) -> Batch:
        """Hand over what is to be saved. Unless `is_last`, some may wait for a later batch."""
        return {}

    def trim(self) -> None:
        """Keep what is held within bounds, because nothing can be handed over for now."""

    def checked_in(self, exchange: "Exchange", is_back: bool) -> None:
        """Act after a check-in. `is_back` if it is the first, or the one before it failed."""

    def log_lost(self, batch: Batch) -> None:
        """Log a batch that will never be saved."""


class SiteFeature(Feature):
    """A feature in a Django process. The keeper calls the methods that use the database."""

    process: "Runtime"
    # For each list in the rulebook: its marker's name, and the function that reads it.
    stored_lists: Mapping[str, Callable[[], list[Any]]] = {}

    @property
    def has_unsaved(self) -> bool:
        """Whether it holds something that a site's test expects to be saved at once."""
        return False

    def savers(self) -> Mapping[str, Callable[[list[Any]], None]]:
        """By name in a batch: a function that saves many batches' items, inside a transaction."""
        return {}

    def after_saving(self) -> None:
        """Act after the batches that were waiting have been committed."""

    def watch(self) -> None:
        """Chores, about twice a second."""

    def check(self) -> None:
        """Chores, every five seconds."""

    def tidy(self) -> None:
        """Chores, once a minute."""

    def prepare_test(self) -> None:
        """In a site's tests, before each use: do what a thread would have done by now."""

    def forget(self) -> None:
        """Drop what is held in memory, because the next of a site's tests has begun."""

    def close(self) -> None:
        """Clean up, because the process is ending or its settings have changed."""
