"""What every process does: follow the published rules, and leave its batches for the keeper."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ratelimit_app import features
from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.process import timing
from ratelimit_app.process.exchange import FAULTS, Exchange, News
from ratelimit_app.process.feature import Batch, Feature
from ratelimit_app.process.outbox import Outbox
from ratelimit_app.process.publication import (
    CALLERS,
    SETTINGS,
    Digests,
    Publication,
    PublishedSettings,
    RulebookReader,
    digests_of,
)
from ratelimit_app.request.engine import EVENTS_AT_ONCE, Engine
from ratelimit_app.request.route import Routes
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.background import Job
from ratelimit_app.stores.shared import SharedStore
from ratelimit_app.stores.steps import Steps

logger = logging.getLogger("ratelimit_app")

F = TypeVar("F", bound=Feature)
_MAX_WARNINGS = 1000


class ServerWatch(Protocol):
    """Is told of every request that a server hands to the process, whatever its route."""

    def begin(self, environ: dict[str, Any]) -> object: ...

    def end(self) -> None: ...


class Process:
    """An engine, the features, and the rulebook that they follow.

    `service.Service` is the process of a wrapper or of the Envoy service, `site.Runtime` Django's.
    """

    has_django = False

    def __init__(
        self, engine: Engine, proxies: Proxies, uses_threads: bool = True, is_enabled: bool = True
    ) -> None:
        self.engine, self.proxies, self.settings = engine, proxies, PublishedSettings()
        self.server_watch: ServerWatch | None = None  # A feature sets it, if it needs to know.
        self.exchange = (
            Exchange(engine.store.redis) if isinstance(engine.store, SharedStore) else None
        )
        self.outbox = Outbox()
        self.news: News | None = None  # From the last check-in, if that has worked.
        self.publication: Publication = {}  # The one in force.
        self.used_at = self.checked_at = self._batched_at = float("-inf")
        self.is_ending = False
        self._uses_threads, self._is_enabled = uses_threads, is_enabled
        self.fresh_seconds: float = 0  # How long a check-in lasts. 0 until the first request.
        self._keeper_is_slow_until = 0.0
        self._said: set[str] = set()
        self._reader = RulebookReader(self.adapt, knows_members=self.has_django)
        self._reading, self._taking, self._following = (threading.Lock() for _ in range(3))
        self.events_job = self.add_job("events", self.read_events, timing.EVENTS_SECONDS)
        self.exchange_job = self.add_job("exchange", self._take_turn, timing.CHECK_IN_SECONDS)
        self.regular_jobs = {self.events_job, self.exchange_job}  # They run while requests come.
        engine.on_many_events = self._on_many_events
        if isinstance(engine.store, SharedStore):
            engine.store.failover.has_requests = lambda: (
                time.time() - self.used_at < timing.IDLE_SECONDS
            )
        engine.prefetcher.may_take = lambda: self.has_threads and not self.is_ending
        self.features: list[Any] = [cls(self) for cls in features.classes(self.has_django)]
        self.follow(Rulebook())

    def feature(self, kind: type[F]) -> F:
        return next(each for each in self.features if isinstance(each, kind))

    def warn_once(self, message: str) -> None:
        if message not in self._said and len(self._said) < _MAX_WARNINGS:
            self._said.add(message)
            logger.warning("%s", message)

    def log_broken_rules(self, error: Exception) -> None:
        """Once for each error. A job would log nothing while it is failing for another reason."""
        if (said := repr(error)) not in self._said and len(self._said) < _MAX_WARNINGS:
            self._said.add(said)
            outcome = "the last ones stay in force" if self.publication else "nothing is limited"
            logger.error("The rules cannot be built, so %s: %s", outcome, said, exc_info=error)

    # Waking and sleeping.

    @property
    def ready(self) -> bool:
        """Each request asks this, and so keeps the process awake. If not, it calls `get_ready`."""
        self.used_at = now = time.time()
        return 0 <= now - self.checked_at < self.fresh_seconds

    @property
    def has_threads(self) -> bool:
        """Whether jobs can be relied on to run between requests."""
        return self._uses_threads and not self.engine.background.lacks_threads

    @property
    def is_awake(self) -> bool:
        is_in_use = time.time() - self.used_at < timing.IDLE_SECONDS or bool(self.outbox)
        return is_in_use and self.has_threads and not self.is_ending

    def add_job(self, name: str, work: Callable[[], None], pause: float) -> Job:
        """A job whose thread ends when the process is idle."""
        return self.engine.background.add(name, work, pause, is_needed=lambda: self.is_awake)

    def get_ready(self) -> None:
        """The process is new, or has been idle or paused. This may block."""
        self.wake()
        if not self.has_threads:
            for job in list(self.regular_jobs):
                if not job.is_busy:
                    job.run()
            self.engine.background.run_jobs_without_threads()
        elif not self.exchange_job.run_and_wait(timing.PATIENCE_SECONDS):
            self.checked_at = time.time()  # A job that hangs must not hold up every request.
        self.fresh_seconds = (
            timing.NEWS_FRESH_SECONDS
            if self.has_threads
            else timing.NEWS_FRESH_WITHOUT_THREADS_SECONDS
        )

    def wake(self, share: float = 1) -> None:
        """Keep the jobs running, for this share of the usual time. It is safe in a finalizer."""
        self.used_at = max(self.used_at, time.time() - timing.IDLE_SECONDS * (1 - share))
        for job in list(self.regular_jobs) if self.has_threads else ():
            job.start()

    def _on_many_events(self) -> None:
        self.wake()
        if self.has_threads:
            self.events_job.wake()
        else:
            self.read_events()

    def _take_turn(self) -> None:
        began, is_awake = time.time(), self.is_awake
        # A long request may end after the process has fallen idle. Its event then wakes that.
        self.engine.events_at_once = EVENTS_AT_ONCE if is_awake else 1
        if self.has_threads and not is_awake and self.engine.events:
            self.wake()
        try:
            self.check_in()
            if self.news and time.monotonic() - self._batched_at >= timing.BATCH_SECONDS:
                self.send()
            if self.outbox.has_unsent or not self.outbox.has_room or not self.news:
                for feature in self.features:
                    feature.trim()
        finally:
            is_asleep = self.has_threads and not is_awake
            # News is as old as the turn's start: the process may have been paused since.
            checked_at = began if self.news else time.time()
            self.checked_at = float("-inf") if is_asleep else checked_at

    # The rules.

    def check_in(self) -> None:
        """Learn from Redis what has been published, and what has been saved."""
        is_back = self.news is None
        try:
            self.news = self.fetch_news()
            if self.news:
                self._act_on(self.news, is_back)
        except FAULTS:  # Requests will meet the fault too, and report it.
            self.news = None

    def fetch_news(self) -> News | None:
        """Without a database to ask, a process follows the site that leads the services."""
        assert self.exchange
        try:
            self.exchange.site = self.exchange.site_to_follow() or self.exchange.site
        except ValueError as error:
            self.warn_once(str(error))
        return self.news_without_lease() if self.exchange.site else None

    def news_without_lease(self) -> News:
        assert self.exchange
        return self.exchange.check_in(self.outbox.name, self.outbox.last_sent, None, "")

    def is_newer(self, published: Digests) -> bool:
        return published != digests_of(self.publication)

    def adapt(self, rule: Rule) -> Rule | None:
        """The rule as this process applies it, if it does."""
        return rule

    def take_up(self, publication: Publication) -> None:
        """Put a publication in force."""
        with self._following:
            # Features know that a part is unchanged by its being the same object.
            before = self.publication
            same = {n: part for n, part in before.items() if part.digest == publication[n].digest}
            if len(same) < len(publication):
                publication = {**publication, **same}
                self.settings = self.settings_for(publication)
                self.engine.near_share = self.settings.near_share
                if publication.keys() - same.keys() - {CALLERS}:
                    self.follow(self._reader.read(publication, self.settings))
                self.publication = publication

    def try_to_take_up(self, publication: Publication) -> None:
        """For background work, which must go on with the batches whatever is wrong."""
        try:
            self.take_up(publication)
        except Exception as error:
            self.log_broken_rules(error)

    def settings_for(self, publication: Publication) -> PublishedSettings:
        return PublishedSettings(**publication[SETTINGS].data)

    def follow(self, rulebook: Rulebook) -> None:
        """Put a rulebook in force. Its routes are compiled as requests come."""
        for feature in self.features:
            feature.follow(rulebook)
        attachers = [feature.attach for feature in self.features]
        self.rulebook = rulebook
        self.engine.routes = Routes(rulebook, attachers, self._is_enabled)

    def _act_on(self, news: News, is_back: bool) -> None:
        assert self.exchange
        if self.outbox.confirm(news.saved):
            self._keeper_is_slow_until = 0.0
        if news.is_lost:
            self.outbox.send_again()
        is_newer = news.digests and self.is_newer(news.digests)
        if is_newer and (publication := self.exchange.read(news.digests, self.publication)):
            self.try_to_take_up(publication)
        for feature in self.features:
            feature.checked_in(self.exchange, is_back)

    # Counts and usage.

    def read_events(self) -> None:
        """Pass the events that wait to the features."""
        with self._reading:
            waiting = self.engine.events
            if events := [waiting.popleft() for _ in range(len(waiting))]:
                for feature in self.features:
                    feature.read(events)

    def make_batches(self, is_last: bool = False) -> None:
        """Move what the features hold to the outbox. While that is full, they add it up."""
        with self._taking:
            self._batched_at = time.monotonic()
            while is_last or self.outbox.has_room:
                batch: Batch = {}
                for feature in self.features:
                    batch |= {name: items for name, items in feature.take(is_last).items() if items}
                if batch:
                    self.outbox.add(batch)
                if not any(feature.has_more for feature in self.features):
                    return

    def send(self, is_last: bool = False) -> bool:
        """Leave all that the process holds in Redis. Returns whether that has worked."""
        if not (self.exchange and self.news):
            return False
        try:
            self.outbox.send(self.exchange)
            if is_last or not self.outbox.has_unsent:
                self.make_batches(is_last)
                self.outbox.send(self.exchange)
        except FAULTS:
            self.news = None
        return bool(self.news) and not self.outbox.has_unsent

    def ask(self, question: Any, sends_first: bool = True) -> Any:
        """The keeper's answer, once it has saved what waits. None if it is slow or cut off."""
        if time.monotonic() < self._keeper_is_slow_until or not (
            self.send() if sends_first else self.news
        ):
            return None
        assert self.exchange
        answer = None
        try:
            answer = self.wait_for_answer(self.exchange.ask(question))
            if answer is None:  # The next requests do not wait, unless a batch is saved.
                self._keeper_is_slow_until = time.monotonic() + timing.SLOW_KEEPER_SECONDS
        except FAULTS:
            self.news = None
        return answer

    def wait_for_answer(self, question_id: str) -> Any:
        assert self.exchange
        return self.exchange.answer_to(question_id, timing.PATIENCE_SECONDS)

    def save_if_need_be(self) -> Steps[None]:
        """After a request: where no job will, have what it has used leave the process."""
        raise NotImplementedError

    def log_lost(self) -> None:
        """For a process that is ending: give up what is not known to be in either store."""
        self.make_batches(is_last=True)
        self._log_lost(self.outbox.drop_unsent())
        if not self.news and (sent := self.outbox.drop_sent()):
            if any(batch.get("usage") for batch in sent):
                logger.warning(
                    "Redis failed before it confirmed this process's last batches, so their usage "
                    "is logged next as not saved. It may have been saved just before, or may be "
                    "yet if Redis has kept its data. Compare with the ledger before you bill it."
                )
            self._log_lost(sent)

    def _log_lost(self, batches: list[Batch]) -> None:
        for batch in batches:
            for feature in self.features:
                feature.log_lost(batch)
