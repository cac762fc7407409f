"""Shedding in a Django process: timing the server's queue, and alerts."""

import time
from typing import Any

from django.core.signals import request_finished, request_started

from ratelimit_app.features.history import alerts
from ratelimit_app.features.shedding import overloads
from ratelimit_app.features.shedding.load import Load
from ratelimit_app.features.shedding.queue_time import BEGAN
from ratelimit_app.features.shedding.steps import Shedding
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.site import Runtime


class SiteShedding(SiteFeature, Shedding):
    """It times a request as that starts, so that the time in other middleware does not count."""

    def __init__(self, process: Runtime) -> None:
        super().__init__(process)
        self.load = Load(process.config.load_thresholds, self.read_load, process.config.load)
        self._times_ends = False

    def watch_server(self) -> None:
        """Not before a rule sheds load, since receivers cost every request a little."""
        request_started.connect(self._begin)

    def prepare_test(self) -> None:
        if self.process.config.load:  # Tests must not depend on the machine's real load.
            self.load_job.run()

    def check(self) -> None:
        for shedding in overloads.current():
            for tier in shedding.tiers:  # So there is a new alert when an overload reaches another.
                incident = f"overload {shedding.rule} {shedding.is_shadow:d} {tier}"
                text, options = shedding._replace(tiers=[tier]).sentence, self.process.config.alerts
                alerts.open_incident("overload", incident, text, alerts.CALM_SECONDS, options)

    def close(self) -> None:
        request_started.disconnect(self._begin)
        request_finished.disconnect(self._end)

    def _begin(self, environ: Any = None, scope: Any = None, **kwargs: Any) -> None:
        if scope is not None:
            scope.setdefault(BEGAN, time.monotonic())  # `EarlyRefusals` may have seen it first.
        elif environ is not None:
            self.timer.begin(environ)
            if not self._times_ends and self.timer.reads_header:
                request_finished.connect(self._end)
                self._times_ends = True

    def _end(self, **kwargs: Any) -> None:
        self.timer.end()
