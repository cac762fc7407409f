"""A limit admits what it says, across threads, workers and hosts; the counters agree."""

import time
from email.utils import parsedate_to_datetime

import pytest

from tests.deployment.responses import statuses, tally
from tests.deployment.sites import rule
from tests.deployment.web_servers import Gunicorn, Uvicorn


@pytest.mark.parametrize(
    ("server_class", "path"), [(Gunicorn, "/limited/sync/"), (Uvicorn, "/limited/async/")]
)
def test_exactly_100_of_1000_parallel_requests_pass_and_are_counted(site, server_class, path):
    site.import_rules(rule("100/hour"))
    with server_class(site) as server:
        responses = server.flood(path, 1000, at_once=32)
        time.sleep(2)
    # The workers were killed, so these counts were saved within 2 s of the last request.
    assert site.stats() == (100, 900)

    assert tally(responses) == {200: 100, 429: 900}
    assert len({response.headers["X-Worker"] for response in responses}) == 2
    remaining = [int(r.headers["X-RateLimit-Remaining"]) for r in responses if r.is_success]
    assert sorted(remaining) == list(range(100))


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_a_graceful_stop_right_after_the_last_response_loses_no_count(site, server_class):
    site.import_rules(rule("10/hour"))
    with server_class(site) as server:
        responses = server.flood("/limited/sync/", 30, at_once=2)
        server.stop()

    assert tally(responses) == {200: 10, 429: 20}
    assert site.stats() == (10, 20)
    assert "Traceback" not in server.output()


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_token_users_of_a_viewset_each_get_their_own_allowance(site, server_class):
    site.import_rules(rule("5/hour", by_tier={"anonymous": "2/hour"}))
    with server_class(site) as server:
        for username in ["ann", "bob"]:
            token = server.client().get(f"/sign-up/{username}/").json()["token"]
            headers = {"Authorization": f"Token {token}"}
            responses = server.flood("/limited/orders/", 16, at_once=8, headers=headers)
            assert tally(responses) == {200: 5, 429: 11}

        assert tally(server.flood("/limited/orders/", 4, at_once=2)) == {200: 2, 429: 2}


def test_hosts_whose_clocks_are_minutes_apart_count_as_one(site):
    # Ten minutes would refill more than one request, if a host's clock had any say.
    site.import_rules(rule("10/hour"))
    with (
        Gunicorn(site.but(CLOCK_OFFSET=-300)) as behind,
        Gunicorn(site.but(CLOCK_OFFSET=300)) as ahead,
    ):
        clients = [behind.client(), ahead.client()]
        responses = [client.get("/limited/sync/") for _ in range(10) for client in clients]

    early, late = (parsedate_to_datetime(each.headers["Date"]) for each in responses[-2:])
    assert (late - early).total_seconds() == pytest.approx(600, abs=30)
    assert statuses(responses) == [200] * 10 + [429] * 10
    for response in responses[-2:]:
        assert 330 < int(response.headers["Retry-After"]) <= 360
