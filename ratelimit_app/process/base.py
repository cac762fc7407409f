"""What every process does: follow the published rules, and leave its batches for the keeper."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ratelimit_app import features
from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.process import timing
from ratelimit_app.process.collector import Collector
from ratelimit_app.process.exchange import FAULTS, Exchange, News
from ratelimit_app.process.feature import Feature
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
        self.engine = engine
        self.proxies = proxies
        self.settings = PublishedSettings()
        self.server_watch: ServerWatch | None = None  # A feature sets it, if it needs to know.
        self.exchange: Exchange | None = None  # None without Redis.
        self.collector = Collector(self)
        self.outbox = Outbox()
        self.news: News | None = None  # From the last check-in, if that has worked.
        self.publication: Publication = {}  # The one in force.
        self.used_at = float("-inf")
        self.checked_at = float("-inf")
        self.fresh_seconds: float = 0  # How long a check-in lasts. 0 until the first request.
        self.is_ending = False
        self._uses_threads = uses_threads
        self._is_enabled = is_enabled
        self._keeper_is_slow_until = 0.0
        self._logged: set[str] = set()
        self._reader = RulebookReader(self.adapt, knows_members=self.has_django)
        self._following = threading.Lock()
        self.events_job = self.add_job("events", self.collector.read_events, timing.EVENTS_SECONDS)
        self.exchange_job = self.add_job("exchange", self._take_turn, timing.CHECK_IN_SECONDS)
        self.regular_jobs = {self.events_job, self.exchange_job}  # They run while requests come.
        engine.on_many_events = self._on_many_events
        if isinstance(engine.store, SharedStore):
            self.exchange = Exchange(engine.store.redis)
            engine.store.failover.has_requests = self._has_requests
        engine.prefetcher.may_take = lambda: self.has_threads and not self.is_ending
        self.features: list[Any] = [cls(self) for cls in features.classes(self.has_django)]
        self.follow(Rulebook())

    def feature(self, kind: type[F]) -> F:
        return next(each for each in self.features if isinstance(each, kind))

    def warn_once(self, message: str) -> None:
        if self._is_new_in_log(message):
            logger.warning("%s", message)

    def log_broken_rules(self, error: Exception) -> None:
        """Log each such error once. A job logs nothing while it is failing for another reason."""
        if self._is_new_in_log(repr(error)):
            outcome = "the last ones stay in force" if self.publication else "nothing is limited"
            logger.error("The rules cannot be built, so %s: %r", outcome, error, exc_info=error)

    def _is_new_in_log(self, text: str) -> bool:
        is_new = text not in self._logged and len(self._logged) < _MAX_WARNINGS
        if is_new:
            self._logged.add(text)
        return is_new

    # Waking and sleeping.

    @property
    def ready(self) -> bool:
        """Whether the last check-in is recent. Each request asks, which keeps the process awake."""
        self.used_at = now = time.time()
        return 0 <= now - self.checked_at < self.fresh_seconds

    @property
    def has_threads(self) -> bool:
        """Whether jobs can be relied on to run between requests."""
        return self._uses_threads and not self.engine.background.lacks_threads

    @property
    def is_awake(self) -> bool:
        """Whether the regular jobs should run: requests are coming, or batches are not saved."""
        is_in_use = self._has_requests() or bool(self.outbox)
        return is_in_use and self.has_threads and not self.is_ending

    def _has_requests(self) -> bool:
        return time.time() - self.used_at < timing.IDLE_SECONDS

    def add_job(self, name: str, work: Callable[[], None], pause: float) -> Job:
        """Add a job whose thread ends when the process is idle."""
        return self.engine.background.add(name, work, pause, is_needed=lambda: self.is_awake)

    def get_ready(self) -> None:
        """Start the jobs and check in, for a request that finds `ready` false. This may block."""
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
        if self.has_threads:
            for job in list(self.regular_jobs):
                job.start()

    def _on_many_events(self) -> None:
        self.wake()
        if self.has_threads:
            self.events_job.wake()
        else:
            self.collector.read_events()

    def _take_turn(self) -> None:
        """One turn of the `exchange` job: check in, and send a batch if one is due."""
        began = time.time()
        is_awake = self.is_awake
        # A long request may end after the process has fallen idle. Its event then wakes that.
        self.engine.events_at_once = EVENTS_AT_ONCE if is_awake else 1
        if self.has_threads and not is_awake and self.engine.events:
            self.wake()
        try:
            self.check_in()
            if self.news and self.collector.is_batch_due:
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
        """Check in with the site that leads the services. None if there is no such site."""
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
        """Like `take_up`, but log any error, so that background work goes on with the batches."""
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

    # Batches and questions.

    def send(self, is_last: bool = False) -> bool:
        """Leave all that the process holds in Redis. Returns whether that has worked."""
        if not (self.exchange and self.news):
            return False
        try:
            self.outbox.send(self.exchange)
            if is_last or not self.outbox.has_unsent:
                self.collector.make_batches(is_last)
                self.outbox.send(self.exchange)
        except FAULTS:
            self.news = None
        return bool(self.news) and not self.outbox.has_unsent

    def ask(self, question: Any, sends_first: bool = True) -> Any:
        """The keeper's answer, once it has saved what waits. None if it is slow or cut off."""
        if time.monotonic() < self._keeper_is_slow_until:
            return None
        if not (self.send() if sends_first else self.news):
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
        """After a request: send or save its usage now, if no job will do that later."""
        raise NotImplementedError
