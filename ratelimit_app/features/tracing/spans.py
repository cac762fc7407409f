"""Describes each request on its span, and keeps background work out of traces."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from ratelimit_app.features.history.journal import tier_of_request
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.request.blocks import BLOCKED, WOULD_BLOCK
from ratelimit_app.request.ticket import Ticket
from ratelimit_app.rules.rulebook import Rulebook


class Tracing(SiteFeature):
    """Adds the outcome to spans, if the site has set up a tracer provider. It imports nothing."""

    def follow(self, rulebook: Rulebook) -> None:
        trace = sys.modules.get("opentelemetry.trace")
        if trace and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            self._trace: Any = trace
            self.process.engine.on_request = self._describe
            self.process.engine.background.around_work = self._untraced

    def _describe(self, ticket: Ticket) -> None:
        span = self._trace.get_current_span()
        if not span.is_recording():
            return
        decision = ticket.decision
        if decision.blocked_by:
            outcome = BLOCKED
            rules = decision.blocked_by
        elif decision.shadowed_by:
            outcome = WOULD_BLOCK
            rules = decision.shadowed_by
        else:
            outcome = "allowed"
            rules = tuple(rule.name for rule in ticket.rules)
        said = {"outcome": outcome, "rule": ",".join(rules), "tier": tier_of_request(ticket.caller)}
        span.set_attributes({f"ratelimit.{name}": value for name, value in said.items() if value})

    @contextmanager
    def _untraced(self) -> Iterator[None]:
        """Run under an unsampled parent, which most samplers follow, and mute instrumentations."""
        trace = self._trace
        utils = sys.modules.get("opentelemetry.instrumentation.utils")
        parent = trace.NonRecordingSpan(trace.SpanContext(trace_id=1, span_id=1, is_remote=False))
        with trace.use_span(parent), utils.suppress_instrumentation() if utils else nullcontext():
            yield
