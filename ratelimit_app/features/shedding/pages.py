"""What the admin says of load and overload."""

from collections.abc import Iterator

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest
from django.utils.html import format_html, format_html_join
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from ratelimit_app.features.shedding import anonymity, overloads, queue_time
from ratelimit_app.features.shedding.early import IGNORING
from ratelimit_app.features.shedding.steps import Shedding
from ratelimit_app.process.site import Runtime


def notices(request: HttpRequest, active: Runtime) -> Iterator[str]:
    if (load := active.feature(Shedding).load).share < 1 and active.rulebook.adaptive:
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
    yield from (each.translated for each in overloads.current())
    if active.rulebook.sheds and not _shows_queue(request, active):
        yield _queue_time_advice()


def early_refusals_advice(request: HttpRequest, active: Runtime) -> Iterator[str]:
    """Advice on `EarlyRefusals` for a shedding rule's form, if this request came through ASGI."""
    if not isinstance(request, ASGIRequest):
        return
    if IGNORING not in request.scope:
        problem = _(
            "Under ASGI, a refusal costs as much as a request, so a large flood still overwhelms "
            "this site. In asgi.py, add ratelimit_app.middleware.EarlyRefusals:"
        )
        line = "application = EarlyRefusals(get_asgi_application())"
        yield format_html('{} <code class="rl-line">{}</code>', problem, line)
    elif unknown := anonymity.unknown_code(active.config, request.scope[IGNORING]):
        yield _(
            "EarlyRefusals refuses nothing, because this code might recognise a caller: %s. "
            "List middleware that does not in its “ignoring” argument."
        ) % ", ".join(unknown)


def _shows_queue(request: HttpRequest, active: Runtime) -> bool:
    """Whether overload shows on the server that this request has come through."""
    environ = request.META
    # ASGI servers and `runserver` start each request at once, so any queue is inside the process.
    if "wsgi.version" not in environ or "WSGIServer" in environ.get("SERVER_SOFTWARE", ""):
        return True
    return queue_time.can_be_known(environ, active.proxies)


def _queue_time_advice() -> SafeString:
    problem = _(
        "A rule sheds load, but this server does not say how long requests wait for a worker, so "
        "most overloads will go unseen. Either run gunicorn on a TCP port on Linux, or set "
        "TRUSTED_PROXIES and have the proxy send the time. For nginx, add:"
    )
    line = 'proxy_set_header X-Request-Start "t=${msec}";'
    if_uwsgi = _("With uwsgi_pass, add this instead:")
    other = 'uwsgi_param HTTP_X_REQUEST_START "t=${msec}";'
    code = '{} <code class="rl-line">{}</code>'
    return format_html_join(" ", code, ((problem, line), (if_uwsgi, other)))
