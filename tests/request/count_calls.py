"""Prints the Python calls that the limiter adds to a repeat caller's request.

It is a program of its own, because inside a test run, requests do the work of background threads.
"""

import gc
import json
import sys
from pathlib import Path

from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.http import HttpResponse
from django.test import RequestFactory
from django.urls import path

from tests.benchmarks import site
from tests.benchmarks.site import OURS, rule
from tests.servers import RedisServer

TIERS = [{"rate": "9/hour"}, {"tier": "pro", "rate": "9999/hour"}]
RULES = [
    rule("9999/hour"),
    rule(name="tiers", paths=["/drf/"], key=["user"], limits=TIERS),
    rule("1/hour", name="shut", paths=["/shut/"]),
    # These cover other routes.
    rule("9/hour", name="by-view", paths=[], views=["other"]),
    rule("9/hour", name="login", paths=["/login/"], key=["field:username"], count="failed_logins"),
    rule("9/month", name="quota", paths=["/quota/"], key=["user"]),
]
urlpatterns = []


def calls(middleware, url, status=200, **headers):
    """From the handler to the close of the response. The fewest, as a cached refusal expires."""
    settings.MIDDLEWARE = middleware
    handler, counts = WSGIHandler(), []
    for _ in range(20):
        request, events = RequestFactory().get(url, headers=headers), []
        sys.setprofile(lambda frame, event, argument, seen=events: seen.append(event))
        response = handler.get_response(request)
        response.close()
        sys.setprofile(None)
        counts.append(events.count("call"))
    assert response.status_code == status
    assert ("RateLimit" in response) == (bool(middleware) and url != "/free/")
    return min(counts)


def measure():
    from django.contrib.auth.models import Group, User
    from rest_framework.authentication import TokenAuthentication
    from rest_framework.authtoken.models import Token

    from ratelimit_app.process import runtime
    from ratelimit_app.throttling import RuleThrottle
    from tests.site.views import Echo

    for name in ("api/items", "free", "shut", "other"):
        urlpatterns.append(path(f"{name}/", lambda request: HttpResponse(), name=name))
    for name, throttles in (("drf", [RuleThrottle]), ("bare", [])):
        view = Echo.as_view(
            authentication_classes=[TokenAuthentication], throttle_classes=throttles
        )
        urlpatterns.append(path(f"{name}/", view))
    site.use_rules(*RULES, others=10, tiers=[{"name": "pro", "groups": ["pro"]}])
    user = User.objects.create(username="ada")
    user.groups.add(Group.objects.get(name="pro"))
    token = {"Authorization": f"Token {Token.objects.create(user=user).key}"}
    runtime.up_to_date()
    gc.disable()
    added = {
        "by address": calls([OURS], "/api/items/") - calls([], "/api/items/"),
        "token user": calls([OURS], "/drf/", **token) - calls([], "/bare/", **token),
        "no rule": calls([OURS], "/free/") - calls([], "/free/"),
        "refused": calls([OURS], "/shut/", 429) - calls([], "/shut/"),
    }
    assert runtime.current().engine.store.fault is None
    return added


if __name__ == "__main__":
    with RedisServer() as redis:
        site.set_up(Path(sys.argv[1]), redis)
        settings.ROOT_URLCONF, settings.RATELIMIT = __name__, {"TIMEOUT": 5}
        print(json.dumps(measure()))
