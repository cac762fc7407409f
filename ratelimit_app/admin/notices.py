"""What staff should know of the set-up, shown above our pages."""

from collections.abc import Iterator

from django.http import HttpRequest
from django.utils.html import format_html
from django.utils.translation import gettext as _

from ratelimit_app.conf import MIDDLEWARE, middleware_position
from ratelimit_app.models import Marker
from ratelimit_app.services import identity, runtime


def notices(request: HttpRequest) -> Iterator[str]:
    runtime.catch_up()
    active = runtime.current()
    if not active.config.enabled:
        yield _('Nothing is limited: RATELIMIT["ENABLED"] is False in the settings.')
    rules = active.snapshot.policy.rules.values()
    idle = [rule.name for rule in rules if rule.needs_response and rule.covers_requests]
    if idle and middleware_position(MIDDLEWARE) is None:
        yield _("These rules need RateLimitMiddleware, which is missing: %s") % ", ".join(idle)
    if fault := active.engine.store.fault:
        yield _("Redis is not answering, so each rule follows its outage setting. %s") % fault
    if (load := active.engine.load).share < 1 and active.snapshot.policy.adaptive:
        causes = {
            "cpu": _("CPU use is %.0f%%"),
            "memory": _("memory use is %.0f%%"),
            "redis": _("Redis takes %.0f ms"),
            "LOAD": _("the LOAD function says %.2f"),
        }
        yield _("Adaptive rules are at ×%(share)g on this server: %(causes)s.") % {
            "share": load.share,
            "causes": ", ".join(causes[cause.source] % cause.reading for cause in load.causes),
        }
    if active.config.trusted_proxies is None:
        seen = Marker.objects.filter(name=Marker.PROXY).values_list("value", flat=True).first()
        if proxy := identity.untrusted_proxy(request, active) or seen:
            yield format_html(
                _(
                    "Requests come through a proxy at {proxy}, so all clients share its address. "
                    "If it is yours, add to your settings: <code>{setting}</code>"
                ),
                proxy=proxy,
                setting=identity.proxy_setting(proxy),
            )
