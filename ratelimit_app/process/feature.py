"""What a feature can add to a process."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ratelimit_app.request.events import Event
from ratelimit_app.request.route import Route
from ratelimit_app.rules.rulebook import Rulebook

if TYPE_CHECKING:
    from ratelimit_app.process.base import Process
    from ratelimit_app.process.site import Runtime

Batch = dict[str, list[Any]]  # Plain data, by name.


class Feature:
    """Each process makes one of each feature. A feature overrides only what it needs."""

    def __init__(self, process: "Process") -> None:
        self.process = process

    def follow(self, rulebook: Rulebook) -> None:
        """A new rulebook is about to come into force."""

    def attach(self, route: Route) -> None:
        """Add steps to a route that is being compiled, if its rules use this feature."""

    def read(self, events: Sequence[Event]) -> None:
        """Take in what has become of recent requests. It is called in the background."""

    def take(self, at_once: bool) -> Batch:
        """In a service: hand over what is to be saved. `at_once` means that nothing may wait."""
        return {}

    def receive(self, batch: Batch) -> None:
        """In Django: take in what a service has handed over."""


class SiteFeature(Feature):
    """A feature in a Django process, where it has the database."""

    process: "Runtime"
    # For each list in the rulebook: its marker's name, and the function that reads it.
    stored_lists: Mapping[str, Callable[[], list[Any]]] = {}

    @property
    def has_unsaved(self) -> bool:
        """Whether it holds something that `flush` must not let the process lose."""
        return False

    def save(self, at_once: bool) -> None:
        """Write to the database. It is called about once a second."""

    def flush(self, timeout: float) -> bool:
        """Save now what `save` does not. Returns whether that has worked."""
        return True

    def watch(self) -> None:
        """Chores for every process, once a second."""

    def check(self) -> None:
        """Chores for one of the site's processes, every five seconds."""

    def tidy(self) -> None:
        """Chores for one of the site's processes, once a minute."""

    def prepare_test(self) -> None:
        """In a site's tests, before each use: do what a thread would have done by now."""

    def forget(self) -> None:
        """Drop what is held in memory, because the next of a site's tests has begun."""

    def close(self) -> None:
        """The process is ending, or its settings have changed."""
