"""Filters for the console's templates."""

from typing import Any

from django import template
from django.utils.http import urlencode

from ratelimit_app.admin_base.formats import duration, tier_name, when
from ratelimit_app.features.history.links import alert_query
from ratelimit_app.features.history.search import client_query
from ratelimit_app.rules.meters import MeterKind
from ratelimit_app.stores.base import Reading

register = template.Library()
for function in (alert_query, client_query, duration, tier_name, when):
    register.filter(function)


@register.simple_tag
def narrowed(figures: Any, label: str, name: str) -> str:
    """The query string of the figures' period and filters, and one more."""
    return urlencode({"period": figures.period, **figures.only, label: name})


@register.filter
def used(reading: Reading) -> int:
    return max(0, reading.meter.capacity - reading.remaining)


@register.filter
def is_resettable(reading: Reading) -> bool:
    return used(reading) > 0 and reading.meter.kind not in (MeterKind.SLOTS, MeterKind.CLOSED)
