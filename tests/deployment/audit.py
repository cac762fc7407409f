"""Steady traffic, whose responses are compared with the ledger and the totals."""

import json
import threading
from collections import Counter
from contextlib import suppress

import httpx
import psutil

from tests.deployment.sites import rule
from tests.deployment.web_servers import http_client
from tests.servers import wait_until

PATH = "/limited/sync/"
BY_HEADER = {"KEYS": {"user": "tests.deployment.site.customers.ByHeader"}}
RULE = rule("1000000/month", limits=[{"rate": "1000000/month"}, {"rate": "8/second"}])
# The first user pays 2 requests from a quota of their own, 5 from one grant, and then from another.
BALANCES = """
    from ratelimit_app import api
    api.set_quota(User(pk=1), "api", 2)
    api.grant(User(pk=1), "api", 100_000, rolls_over=True)
    api.grant(User(pk=1), "api", 5)
"""


def billed(site):
    """By user's id."""
    rows = json.loads(site.manage("ratelimit", "usage", "--since", "2020-01-01", "--json"))
    return {row["id"]: row["used"] for row in rows}


def saved(postgresql):
    """The ledger's total as the database has it, with no command that would first save the rest."""
    return postgresql.query("SELECT coalesce(sum(used), 0) FROM ratelimit_app_dailyusage")[0][0]


def workers_of(server):
    return psutil.Process(server.process.pid).children()


class Audit:
    """Inside the block, four users send requests, each on a new connection."""

    def __init__(self, server):
        self.responses = []  # Each is the user and the status.
        self._server = server
        self._is_over = threading.Event()
        self._threads = [threading.Thread(target=self._send, args=[user]) for user in "1234"]

    @property
    def admitted(self):
        return Counter(user for user, status in list(self.responses) if status == 200)

    def go_on(self, requests=40):
        wanted = len(self.responses) + requests
        wait_until(lambda: len(self.responses) >= wanted, seconds=30)

    def check(self, postgresql):
        """The workers must have saved all by themselves."""
        statuses = Counter(status for _, status in self.responses)
        assert statuses.keys() <= {200, 429}
        totals = "SELECT sum(allowed), sum(blocked) FROM ratelimit_app_count WHERE rule = 'api'"
        with suppress(AssertionError):
            wait_until(lambda: postgresql.query(totals) == [(statuses[200], statuses[429])], 30)
            wait_until(lambda: saved(postgresql) == statuses[200])
        assert (postgresql.query(totals), saved(postgresql)) == (
            [(statuses[200], statuses[429])],
            statuses[200],
        )
        assert billed(self._server.site) == self.admitted
        assert self._server.site.stats() == (statuses[200], statuses[429])
        assert "Traceback" not in self._server.output()

    def check_balances(self, postgresql):
        """After `check`, on a site that was given `BALANCES`."""
        granted = self.admitted["1"] - 2
        grants = postgresql.query("SELECT used FROM ratelimit_app_grant ORDER BY id")
        assert grants == [(granted - 5,), (5,)]
        assert postgresql.query("SELECT sum(granted) FROM ratelimit_app_usage") == [(granted,)]

    def _send(self, user):
        headers = {"X-User": user, "Connection": "close"}
        with http_client(self._server.url, headers=headers) as client:
            while not self._is_over.wait(0.04):
                with suppress(httpx.ConnectError):
                    self.responses.append((user, client.get(PATH).status_code))

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        self.go_on()
        return self

    def __exit__(self, *exc_info):
        self._is_over.set()
        for thread in self._threads:
            thread.join()
