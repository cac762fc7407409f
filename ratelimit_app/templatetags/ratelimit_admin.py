"""Filters for the console's templates."""

from datetime import datetime
from typing import Any

from django import template
from django.utils import timezone
from django.utils.formats import date_format
from django.utils.http import urlencode
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimit_app.features.history.counting import CHALLENGED
from ratelimit_app.features.history.links import alert_query
from ratelimit_app.features.history.models import Record
from ratelimit_app.features.history.search import query_for
from ratelimit_app.rules.meters import Kind
from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED, VERIFIED_BROWSER
from ratelimit_app.stores.base import Reading

register = template.Library()
register.filter(alert_query)


def moment(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, timezone.get_current_timezone())


@register.filter
def when(unix_time: float) -> str:
    at = moment(unix_time)
    return f"{date_format(at, 'SHORT_DATE_FORMAT')} {at:%H:%M:%S}"


@register.filter
def tier_name(tier: str) -> str:
    """A built-in tier's name is translated. The site's own tiers keep theirs."""
    names = {
        ANONYMOUS: _("anonymous"),
        AUTHENTICATED: _("authenticated"),
        VERIFIED_BROWSER: _("verified-browser"),
        CHALLENGED: _("(challenged)"),
    }
    return names.get(tier, tier)


@register.simple_tag
def narrowed(figures: Any, label: str, name: str) -> str:
    """The query string of the figures' period and filters, and one more."""
    return urlencode({"period": figures.period, **figures.only, label: name})


@register.filter
def client_query(record: Record) -> str:
    return urlencode(query_for(record))


@register.filter
def duration(seconds: int) -> str:
    """A waiting time as text, rounded up so that it is never too short."""
    if seconds <= 120:
        return _("%d s") % seconds
    minutes = -(-seconds // 60)
    if minutes <= 120:
        return _("%d min") % minutes
    if minutes <= 48 * 60:
        return _("%(hours)d h %(minutes)d min") % {"hours": minutes // 60, "minutes": minutes % 60}
    days = -(-minutes // (24 * 60))
    return ngettext("%d day", "%d days", days) % days


@register.filter
def used(reading: Reading) -> int:
    return max(0, reading.meter.capacity - reading.remaining)


@register.filter
def is_resettable(reading: Reading) -> bool:
    return used(reading) > 0 and reading.meter.kind not in (Kind.SLOTS, Kind.CLOSED)
