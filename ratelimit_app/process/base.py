"""What Django workers, the wrappers and the Envoy service have in common."""

import threading
from typing import Any, Protocol, TypeVar

from ratelimit_app import features
from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.process.feature import Feature
from ratelimit_app.request.engine import Engine
from ratelimit_app.request.route import Routes
from ratelimit_app.rules.rulebook import Rulebook

F = TypeVar("F", bound=Feature)
_READ_SECONDS = 0.5


class ServerWatch(Protocol):
    """Is told of every request that a server hands to the process, whatever its route."""

    def begin(self, environ: dict[str, Any]) -> object: ...

    def end(self) -> None: ...


class Process:
    """An engine, the features, and the rulebook that they follow."""

    def __init__(
        self, engine: Engine, proxies: Proxies, has_django: bool, is_enabled: bool = True
    ) -> None:
        self.engine, self.proxies = engine, proxies
        self.server_watch: ServerWatch | None = None  # A feature sets it, if it needs to know.
        self._is_enabled = is_enabled
        self._reading = threading.Lock()
        self.events_job = engine.background.add("events", self.read_events, _READ_SECONDS)
        engine.on_many_events = self.events_job.wake
        self.features: list[Any] = [cls(self) for cls in features.classes(has_django)]
        self.follow(Rulebook())

    def feature(self, kind: type[F]) -> F:
        return next(each for each in self.features if isinstance(each, kind))

    def follow(self, rulebook: Rulebook) -> None:
        """Put a rulebook in force. Its routes are compiled as requests come."""
        for feature in self.features:
            feature.follow(rulebook)
        attachers = [feature.attach for feature in self.features]
        self.rulebook = rulebook
        self.engine.routes = Routes(rulebook, attachers, self._is_enabled)

    def read_events(self) -> None:
        """Pass the events that wait to the features."""
        with self._reading:
            waiting = self.engine.events
            if events := [waiting.popleft() for _ in range(len(waiting))]:
                for feature in self.features:
                    feature.read(events)
