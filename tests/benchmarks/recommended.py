"""The site that the docs recommend: `startproject`'s middleware, and every preset."""

import itertools
import statistics
import threading
import time
from unittest import mock

from django.conf import settings
from django.contrib.auth.models import User
from rest_framework.authtoken.models import Token

from ratelimit_app.admin.presets import PRESETS
from ratelimit_app.stores.connections import Connections
from tests.benchmarks import site, timing
from tests.benchmarks.site import OURS, ROOMY, Caller
from tests.benchmarks.speed import PEERS, compare
from tests.benchmarks.timing import judge, report

BROWSER = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0"
STARTPROJECT = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
PAGE = "/free/"
ROUNDS = 30  # With many more, each address would reach the anonymous limit of "API plans".


def use_presets(crowds=None):
    """`crowds` is the mode of "Challenge crowds", which counts every anonymous page."""
    rules = {name: preset() for name, preset in PRESETS.items()}
    rules["api"] = [rule | {"mode": "enforce"} for rule in rules["api"]]
    rules["crowds"] = [_roomy(rule) | {"mode": crowds} for rule in rules["crowds"] if crowds]
    tiers = [{"name": "search-engines"}]
    site.use_rules(*itertools.chain(*rules.values()), others=0, tiers=tiers)


def _roomy(rule):
    """The benchmark sends more than the preset admits, and is to time a calm site."""
    is_shared = [row.get("tier") == "anonymous" for row in rule["limits"]]
    wide = {"tier": "anonymous", "rate": "100000/second"}
    rows = zip(is_shared, rule["limits"], strict=True)
    return rule | {
        "limits": [wide if shared and rule.get("challenge") else row for shared, row in rows]
    }


def browser(*limiter, headers=({},), **options):
    headers = [{"HTTP_USER_AGENT": BROWSER} | each for each in headers]
    return Caller(*STARTPROJECT, *limiter, headers=headers, **options)


def limits_with(checks, middleware="limits_middleware", **options):
    settings.BENCHMARK_RATES = ROOMY[:checks]
    return browser(f"{PEERS}.{middleware}", **options)


def tokens():
    users = User.objects.bulk_create(User(username=f"user{n}") for n in range(100))
    made = Token.objects.bulk_create(Token(key=Token.generate_key(), user=user) for user in users)
    return [{"HTTP_AUTHORIZATION": f"Token {token.key}"} for token in made]


def calls_to_redis(caller, requests):
    """The round trips that so many requests wait for. Background threads are left out."""
    threads = []

    def send(connections, commands, original=Connections.send):
        threads.append(threading.current_thread())
        return original(connections, commands)

    with mock.patch.object(Connections, "send", send):
        for _ in range(requests):
            caller()
    return threads.count(threading.current_thread())


def _against_limits(ours, checks, most_calls, **options):
    """Returns our time, as a share of that of so many `limits` checks."""
    bare = browser(**options)
    with_headers = limits_with(checks, "limits_with_headers_middleware", **options)
    added = compare(
        {
            "ours": (ours, bare),
            "limits": (limits_with(checks, **options), bare),
            "limits, with headers": (with_headers, bare),
        }
    )
    judge(calls_to_redis(ours, 1000) / 1000, "calls to Redis for each request", most_calls)
    report(added["ours"] / added["limits, with headers"], "of limits with headers")
    return added["ours"] / added["limits"]


def _refused():
    print(" a client that is already refused")
    # Any status, because the minute's limit admits one more request every few seconds.
    ours = browser(OURS, addresses=itertools.repeat("10.9.9.9"), status=mock.ANY)
    while ours().status_code != 429:
        pass
    rounds = timing.time_rounds({"refused": ours, "an empty page": browser(path=PAGE)})
    for name, times in rounds.items():
        print(f"  {name:<20}{statistics.median(times):7.1f} µs for the whole request")
    start, calls = time.monotonic(), 0
    while (seconds := time.monotonic() - start) < 3:
        calls += calls_to_redis(ours, 100)
    # One a second, and now and then one for the request that is admitted.
    judge(calls / seconds, "calls to Redis a second", 2)


def _page():
    print(" a page that no rate counts")
    share = _against_limits(browser(OURS, path=PAGE), checks=1, most_calls=0, path=PAGE)
    judge(share, "of one limits check", 0.6)


def _under_crowds(mode):
    print(f' an anonymous page, with "Challenge crowds" too, in {mode} mode')
    use_presets(crowds=mode)
    share = _against_limits(browser(OURS, path=PAGE), checks=1, most_calls=1, path=PAGE)
    report(share, "of one limits check")


def _anonymous():
    print(" an anonymous API call")
    judge(_against_limits(browser(OURS), checks=3, most_calls=1), "of three limits checks", 1.0)


def _token_user():
    print(" a token user's call to a DRF view with RuleThrottle")
    headers = tokens()
    ours = browser(OURS, path="/api/orders/", headers=headers)
    with mock.patch.object(timing, "CALLS_PER_ROUND", 50):
        share = _against_limits(ours, 3, most_calls=1, path="/api/unthrottled/", headers=headers)
    report(share, "of three limits checks")


def presets():
    """startproject's middleware and the presets"""
    settings.DATABASES["default"]["CONN_MAX_AGE"] = None
    use_presets()
    with mock.patch.object(timing, "ROUNDS", ROUNDS):
        _page()
        _anonymous()
        _token_user()
        _refused()
        _under_crowds("shadow")
        _under_crowds("enforce")


CASES = [presets]
