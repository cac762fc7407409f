"""Background work that can be slow, and that one worker does for the whole site."""

import time
from collections.abc import Mapping
from datetime import timedelta

from django.db.models import Q
from django.utils import timezone

from ratelimit_app.conf import Config
from ratelimit_app.features.history import alerts, totals
from ratelimit_app.features.history.models import Alert, follow_rename
from ratelimit_app.features.learning import traffic
from ratelimit_app.features.lists.models import AccessEntry, Override
from ratelimit_app.models.database import primary, writing
from ratelimit_app.models.markers import Marker
from ratelimit_app.models.rules import Rule, Tier
from ratelimit_app.rules.rates import DAY
from ratelimit_app.stores.base import Store

_ALERT_SECONDS = 5
_ROLL_UP_SECONDS = 60


def run(config: Config, markers: Mapping[str, str], fault: str | None, store: Store) -> bool:
    """Returns whether this process had the turn of the chores that are done once a minute."""
    if fault:
        alerts.report_outage(fault, config.alerts)
    if claim(Marker.ALERTS, markers.get(Marker.ALERTS), _ALERT_SECONDS):
        follow_renames()
        alerts.check(config.alerts, lambda: store.latency() is not None or config.store == "memory")
    if has_turn := claim(Marker.ROLL_UP, markers.get(Marker.ROLL_UP), _ROLL_UP_SECONDS):
        totals.roll_up(config.history_days, time.time())
        traffic.roll_up(config.history_days, time.time())
        prune(config.history_days)
    return has_turn


def claim(name: str, last: str | None, seconds: int) -> bool:
    """Claim a job that runs once every `seconds`. Returns True in only one process.

    The job's marker row stores the number of the last interval in which it ran. The process that
    changes the row from `last` to the current interval gets the job.
    """
    turn = int(time.time()) // seconds
    # A marker slightly in the future was set by a host with a fast clock. Leave the job to it.
    if last is not None and 0 <= (int(last) - turn) * seconds < 600:
        return False
    markers = Marker.objects.using(primary())
    with writing():
        if last is None:
            return markers.get_or_create(name=name, defaults={"value": str(turn)})[1]
        return bool(markers.filter(name=name, value=last).update(value=str(turn)))


def follow_renames() -> None:
    """Workers save a second or so of history under the last name of a renamed rule or tier."""
    recent = Q(start__gte=time.time() - 2 * _ROLL_UP_SECONDS, span__in=(0, totals.MINUTE))
    for model in (Rule, Tier):
        if renamed := list(model.objects.using(primary()).exclude(last_name="")):
            with writing():
                for row in renamed:
                    follow_rename(row, primary(), within=recent)


def prune(days: int) -> None:
    """Delete old alerts, and list entries and overrides that expired over `days` days ago.

    They contain names and addresses, which must not be kept longer than the history.
    """
    long_ago = timezone.now() - timedelta(days=days)
    for old in (
        Alert.objects.filter(at__lt=time.time() - days * DAY),
        AccessEntry.objects.filter(ends__lt=long_ago),
        Override.objects.filter(ends__lt=long_ago),
    ):
        if old.using(primary()).exists():
            with writing():
                old.using(primary()).delete()
