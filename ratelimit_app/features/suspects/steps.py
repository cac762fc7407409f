"""Skips a rule on failures for clients that have not failed, so that it costs them no call."""

from collections.abc import Sequence
from functools import partial

from ratelimit_app.features.suspects.shared import SharedSuspects
from ratelimit_app.process.base import Process
from ratelimit_app.process.exchange import Exchange
from ratelimit_app.process.feature import Feature, SiteFeature
from ratelimit_app.request.route import Route
from ratelimit_app.rules.meters import MeterKind
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.stores.base import Call, Charge, Reading, Reply
from ratelimit_app.stores.shared import SharedStore
from ratelimit_app.stores.steps import Steps

MAX_OWN = 50_000

_TIDY_SECONDS = 10
_LONGEST_PROBATION = 3600  # Seconds for which a client stays shared after its refusal has ended.


class Suspects(Feature):
    """Tracks the suspects: clients that this process has seen fail, or that have reached a limit.

    While the process cannot hold or learn them all, every client is a suspect.
    """

    def __init__(self, process: Process) -> None:
        super().__init__(process)
        self._engine = engine = process.engine
        self._is_needed = False
        self._tidied_at = 0.0
        self._start_afresh()
        if self._shared:
            engine.split_by_suspicion = self._split
            engine.ask_of_suspects = self._ask

    def follow(self, rulebook: Rulebook) -> None:
        self._is_needed = any(rule.tests_only_suspects for rule in rulebook.rules.values())

    def attach(self, route: Route) -> None:
        # A decorator's rule is in no rulebook, so `follow` does not see it.
        self._is_needed |= any(rule.tests_only_suspects for rule in route.rules)

    def checked_in(self, exchange: Exchange, is_back: bool) -> None:
        if self._shared and self._is_needed:
            self._shared.exchange(now := self._engine.now())
            if not 0 <= now - self._tidied_at < _TIDY_SECONDS:
                self._tidied_at = now
                self._shared.drop_ended(now)
                for suspect, until in self._own.copy().items():
                    if until <= now:
                        self._own.pop(suspect, None)

    def _is_cut_off(self) -> bool:
        """Whether the last check-in has failed. Rules must then follow their `on_outage`."""
        return not self.process.news

    def _start_afresh(self) -> None:
        store = self._engine.store
        self._shared = SharedSuspects(store.redis) if isinstance(store, SharedStore) else None
        self._own: dict[str, float] = {}  # Until when each may have failures that still count.
        self._own_incomplete_until = 0.0

    def _split(self, charges: Sequence[Charge]) -> tuple[Sequence[Charge], Sequence[Charge]]:
        """Divide the charges into those that the store must test, and those that are skipped."""
        assert self._shared
        now = self._engine.now()
        own = self._own
        shared = self._shared.until
        knows_all = now > self._shared.incomplete_until and now > self._own_incomplete_until
        if not knows_all or self._is_cut_off():
            return charges, ()
        tested = []
        untested = []
        for charge in charges:
            meter, client = charge
            suspect = meter.suspects + client
            is_skipped = meter.suspects and not (meter.spends or meter.is_in_headers)
            if is_skipped and own.get(suspect, 0) <= now and shared.get(suspect, 0) <= now:
                untested.append(charge)
            else:
                tested.append(charge)
        return tested, untested

    def _ask(self, call: Call) -> Steps[Reply]:
        """Have the store answer the call, and learn from that who has failed."""
        assert self._shared
        reply = yield from self._engine.ask_of_stocks(call)
        now = self._engine.now()
        if self._note(reply.readings, now) and not self._engine.store.fault:
            yield partial(self._shared.exchange, now)
        return reply

    def _note(self, readings: Sequence[Reading], now: float) -> bool:
        """Remember who has failed. Returns whether the other processes must hear of a client."""
        assert self._shared
        has_news = False
        for reading in readings:
            meter = reading.meter
            if not meter.suspects or reading.remaining >= meter.capacity:
                continue
            suspect = meter.suspects + reading.client
            period = meter.period.seconds
            ends = now + reading.seconds
            others = meter.capacity - reading.remaining - 1  # Failures that still count then.
            if meter.kind is MeterKind.TOKEN_BUCKET:
                self._remember(suspect, ends + others * period / meter.amount)
            else:
                self._remember(suspect, ends + 2 * period if others else ends)
            is_new = meter.spends or reading.starts_lock
            is_known = self._shared.until.get(suspect, 0) >= ends - 1 and not is_new
            is_reached = reading.short or reading.remaining < meter.rule.cost
            if is_reached and not is_known:
                probation = 0 if meter.kind is MeterKind.LOCK else min(period, _LONGEST_PROBATION)
                self._shared.add(suspect, ends + probation + 2)
                has_news = has_news or is_new or now > self._shared.incomplete_until
        return has_news

    def _remember(self, suspect: str, until: float) -> None:
        if suspect in self._own or len(self._own) < MAX_OWN:
            self._own[suspect] = max(until, self._own.get(suspect, 0))
        else:
            self._own_incomplete_until = max(until, self._own_incomplete_until)


class SiteSuspects(SiteFeature, Suspects):
    """The same in Django. A site's tests have no check-ins, so each use reads the shared list."""

    def prepare_test(self) -> None:
        now = self._engine.now()
        if self._shared and self._is_needed and not 0 <= now - self._shared.read_at < 1:
            self._shared.exchange(now)

    def _is_cut_off(self) -> bool:
        if self.process.in_tests:
            return bool(self._engine.store.fault)
        return super()._is_cut_off()

    def forget(self) -> None:
        self._start_afresh()
