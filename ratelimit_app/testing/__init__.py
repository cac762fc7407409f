"""Helpers for a site's own tests. They do not need Redis."""

import textwrap
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any, Self

from django.conf import settings
from django.test import override_settings

from ratelimit_app.features.usage.models import DailyUsage
from ratelimit_app.process import runtime
from ratelimit_app.request.engine import Clock
from ratelimit_app.rules.meters import MICROSECONDS
from ratelimit_app.transfer import files


class StillClock(Clock):
    """A frozen clock, so that no test crosses a window's edge by chance. Sleeping advances it."""

    is_real = False

    def __init__(self) -> None:
        self.microseconds = int(time.time()) * MICROSECONDS

    def time(self) -> float:
        return self.microseconds / MICROSECONDS

    def monotonic(self) -> float:
        return self.time()

    def sleep(self, seconds: float) -> None:
        self.microseconds += round(seconds * MICROSECONDS)

    async def asleep(self, seconds: float) -> None:
        self.sleep(seconds)


class Limits:
    """A context manager that controls the limiter in a test.

    Inside it, counters start empty, are kept in memory, and follow a clock that the test advances.
    """

    def __init__(self, before_applying: Callable[[], object] = lambda: None) -> None:
        self._before_applying = before_applying
        self._clock = StillClock()
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._undo.callback(runtime.use_clock, runtime.use_clock(self._clock))
        # Undone last, so the settings end as they began even if other overrides end out of order.
        self._undo.enter_context(override_settings())
        self._set(STORE="memory")
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._undo.close()

    def off(self) -> None:
        """Limit nothing for the rest of the test."""
        self._set(ENABLED=False)

    def apply(self, toml: str) -> None:
        """Add or change tiers and rules in the test database, as `ratelimit import` does."""
        self._before_applying()
        self._set(ENABLED=True)
        files.import_file(textwrap.dedent(toml).encode())

    def advance(self, time: float | timedelta) -> None:
        """Move the limits' clock forward, by seconds or a `timedelta`."""
        self._clock.sleep(time.total_seconds() if isinstance(time, timedelta) else time)

    def clear(self) -> None:
        """Empty every counter. What is billed stays in the ledger."""
        with suppress(Exception):  # Each test runner forbids the database with its own exception.
            DailyUsage.objects.update(counted=0)
        runtime.reset()

    def _set(self, **values: Any) -> None:
        given = getattr(settings, "RATELIMIT", {})
        # A change of settings empties the counters, so change them only if a value differs.
        if not values.items() <= ({"ENABLED": True} | given).items():
            override = override_settings(RATELIMIT=given | values)
            override.enable()
            self._undo.callback(override.disable)


class RateLimitTestMixin:
    """A `TestCase` mixin: each test starts with empty counters, and has `self.limits`."""

    limits: Limits

    def run(self, result: Any = None) -> Any:
        # Not in `setUp`, which a test case may override without calling ours.
        with Limits() as self.limits:
            return super().run(result)  # type: ignore[misc]
