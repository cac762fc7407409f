"""A session user on an async view, while Redis is slow."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deployment.responses import tally
from tests.deployment.sites import redis_caches, rule
from tests.deployment.slow_proxy import SlowProxy
from tests.deployment.web_servers import Uvicorn


class OneEventLoop(Uvicorn):
    workers = 1


@pytest.fixture
def proxy(site_redis):
    with SlowProxy(site_redis.port, delay=0.05) as proxy:
        yield proxy


@pytest.fixture
def slow_site(site, proxy):
    site.import_rules(rule("20/hour", by_tier={"anonymous": "2/hour"}))
    # The proxy runs in the test's process, whose pauses must not turn slow into down.
    caches = redis_caches(f"redis://127.0.0.1:{proxy.port}/0")
    return site.but(CACHES=caches, RATELIMIT={"TIMEOUT": 30})


def session_of(server, username):
    return server.client().get(f"/sign-up/{username}/").cookies


def test_the_count_is_exact_while_redis_is_slow(slow_site):
    with Uvicorn(slow_site) as server:
        responses = server.flood("/limited/async/", 96, cookies=session_of(server, "ann"))

    assert tally(responses) == {200: 20, 429: 76}


def test_other_requests_are_answered_while_one_waits_for_redis(slow_site, proxy):
    with OneEventLoop(slow_site) as server, ThreadPoolExecutor() as pool:
        user = server.client(cookies=session_of(server, "ann"))
        assert user.get("/limited/async/").headers["X-RateLimit-Remaining"] == "19"

        with proxy.holding_replies() as reply_held:
            waiting = pool.submit(user.get, "/limited/async/")
            assert reply_held.wait(10)
            assert tally(server.flood("/open/", 20, at_once=4)) == {200: 20}
            assert not waiting.done()

        assert waiting.result().headers["X-RateLimit-Remaining"] == "18"
