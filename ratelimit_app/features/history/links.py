"""Links to the dashboard, for code that has no request."""

from contextlib import suppress

from django.conf import settings
from django.urls import NoReverseMatch, get_resolver, reverse
from django.utils.http import urlencode

from ratelimit_app.features.history.models import Alert


def admin_sites() -> list[str]:
    """The names of the admin sites that the URLconf serves."""
    has_urls = getattr(settings, "ROOT_URLCONF", None)
    return get_resolver().app_dict.get("admin", []) if has_urls else []


def dashboard_path() -> str:
    """The dashboard's path, on the default admin site if possible. Empty if no site has it."""
    for site in sorted(admin_sites(), key=lambda name: name != "admin"):
        with suppress(NoReverseMatch):
            return reverse("admin:ratelimit_app_dashboard_changelist", current_app=site)
    return ""


def alert_query(alert: Alert) -> str:
    """The query string that narrows the dashboard to the alert's rule, if it is about traffic."""
    if not alert.sentence or alert.kind not in ("blocks", "overload", "quota"):
        return ""
    return urlencode({"rule": alert.sentence[1].get("rule", "")})


def link_to(alert: Alert, site_url: str | None) -> str:
    if not (site_url and (path := dashboard_path())):
        return ""
    return f"{site_url.rstrip('/')}{path}?{alert_query(alert)}".removesuffix("?")
