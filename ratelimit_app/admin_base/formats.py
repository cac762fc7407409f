"""Times, waits and tiers as the pages show them."""

from datetime import datetime

from django.utils import timezone
from django.utils.formats import date_format
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED, CHALLENGED, VERIFIED_BROWSER


def moment(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, timezone.get_current_timezone())


def when(unix_time: float) -> str:
    at = moment(unix_time)
    return f"{date_format(at, 'SHORT_DATE_FORMAT')} {at:%H:%M:%S}"


def tier_name(tier: str) -> str:
    """A tier's name as pages show it. Only the built-in tiers are translated."""
    names = {
        ANONYMOUS: _("anonymous"),
        AUTHENTICATED: _("authenticated"),
        VERIFIED_BROWSER: _("verified-browser"),
        CHALLENGED: _("(challenged)"),
    }
    return names.get(tier, tier)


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
