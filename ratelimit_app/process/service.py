"""The process of a service without Django: a wrapper, or the Envoy service."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.process import exits, timing
from ratelimit_app.process.base import Process
from ratelimit_app.process.exchange import FAULTS, News
from ratelimit_app.request.engine import Engine
from ratelimit_app.rules.rule import FAILED_LOGINS, Mode, Rule
from ratelimit_app.stores.background import Background
from ratelimit_app.stores.redis import RedisStore
from ratelimit_app.stores.shared import SharedStore
from ratelimit_app.stores.steps import Steps


class Service(Process):
    """A process that cannot be the keeper, and so wakes a Django process when it needs one."""

    def __init__(
        self, redis: RedisStore, proxies: Proxies, at_edge: bool = False, threads: bool = True
    ) -> None:
        self._at_edge = at_edge
        background = Background()
        engine = Engine(SharedStore(redis, background), background=background)
        super().__init__(engine, proxies, threads)
        self._report_job = background.add("edge", self._report_edge, timing.EDGE_REPORT_SECONDS)
        exits.call_at_exit(self.close)

    def get_ready(self) -> None:
        super().get_ready()
        if self._at_edge:
            self._report_job.start()
        if not self.publication:
            self.warn_once("No Django site has published rules here, so nothing is limited yet.")

    def save_if_need_be(self) -> Steps[None]:
        if not self.has_threads:
            yield self._send_now

    def _send_now(self) -> None:
        self.collector.read_events()
        self.send()

    def leave(self) -> None:
        """Send the last counts, because the process is ending."""
        self.engine.prefetcher.give_back(everything=True)
        self.collector.read_events()
        if self.used_at > 0:
            self.check_in()
            if self.send(is_last=True) and self.outbox:
                self.check_in()  # It calls a keeper, if there is none.
        self.collector.log_lost()

    def close(self) -> None:
        self.is_ending = True
        self.leave()
        self.engine.close()

    def fetch_news(self) -> News | None:
        assert self.exchange
        before = self.news
        news = super().fetch_news()
        if not (news and news.digests) or (self.outbox and not news.keeper):
            self.exchange.call_keeper()
        if news and not (before and before.digests):  # Redis is back, or was flushed.
            self._report_job.wake()
        return news

    def wait_for_answer(self, question_id: str) -> Any:
        if self.exchange and self.news and not self.news.keeper:
            self.exchange.call_keeper()
        return super().wait_for_answer(question_id)

    def adapt(self, rule: Rule) -> Rule | None:
        if rule.mode is Mode.OFF or rule.edge != self._at_edge:
            return None
        cannot = f"Rule {rule.name!r} cannot be applied here"
        if lacking := [p.plain for p in rule.needed_parts if not p.kind.works_without_django]:
            self.warn_once(f"{cannot}: {lacking[0]} needs Django")
            return None
        if rule.count == FAILED_LOGINS:
            self.warn_once(f"{cannot}: only Django reports failed logins")
            return None
        if rule.views or rule.scopes:
            self.warn_once(f"{cannot} by its views or scopes.")
        return replace(rule, views=(), scopes=())

    def _report_edge(self) -> None:
        assert self.exchange
        with suppress(*FAULTS):
            self.exchange.report_edge()
