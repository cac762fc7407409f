"""Shedding in a Django process: timing the server's queue, and alerts."""

import time
from typing import Any

from django.core.signals import request_finished, request_started

from ratelimit_app.features.history import alerts
from ratelimit_app.features.history.models import Alert
from ratelimit_app.features.shedding import overloads
from ratelimit_app.features.shedding.load import Load
from ratelimit_app.features.shedding.queue_time import BEGAN
from ratelimit_app.features.shedding.steps import Shedding
from ratelimit_app.models.database import primary, writing
from ratelimit_app.process.feature import SiteFeature
from ratelimit_app.process.site import Runtime
from ratelimit_app.rules.words import Sentence, gettext_noop

_QUIET_SECONDS = 60  # An overload has ended when nobody has been shed for this long.
_ENDED = gettext_noop(
    "The site was overloaded, and that has ended. It affected %(tiers)s callers of rule %(rule)s."
)


class SiteShedding(SiteFeature, Shedding):
    """Shedding with alerts. It times each request from its start, before any middleware."""

    def __init__(self, process: Runtime) -> None:
        super().__init__(process)
        self.load = Load(process.config.load_thresholds, self.read_load, process.config.load)
        self._times_ends = False

    def watch_server(self) -> None:
        """Start timing requests. A receiver costs a little, so this waits for a shedding rule."""
        request_started.connect(self._begin)

    def prepare_test(self) -> None:
        if self.process.config.load:  # Tests must not depend on the machine's real load.
            self.load_job.run()

    def check(self) -> None:
        options = self.process.config.alerts
        ongoing = {}
        for shedding in overloads.current():
            for tier in shedding.tiers:  # Each tier that the overload reaches gets an alert.
                incident = f"overload {shedding.rule} {shedding.is_shadow:d} {tier}"
                text = shedding._replace(tiers=[tier]).sentence
                alerts.open_incident("overload", incident, text, alerts.CALM_SECONDS, options)
                ongoing[incident] = text
        _reword_alerts(ongoing)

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


def _reword_alerts(ongoing: dict[Any, Sentence]) -> None:
    """Make each overload's alert say whether it has ended. One may resume within its incident."""
    own = Alert.objects.using(primary()).filter(kind="overload")
    for alert in own.exclude(incident=None, text__startswith=_ENDED.partition("%")[0]):
        if not alert.sentence:
            continue
        has_ended = alert.until - alerts.CALM_SECONDS < time.time() - _QUIET_SECONDS
        text = Sentence(_ENDED, alert.sentence[1]) if has_ended else ongoing.get(alert.incident)
        if text and text.english != alert.text:
            with writing():
                own.filter(pk=alert.pk).update(text=text.english, sentence=text)
