"""Parallel attempts across real workers."""

import pytest

from tests.deployment.responses import tally
from tests.deployment.sites import rule
from tests.deployment.web_servers import Gunicorn, Uvicorn


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_a_burst_of_guesses_checks_five_passwords_and_starts_one_lockout(site, server_class):
    site.import_rules(rule("5/5m", key=["ip"], count="failed_logins", lockout=["10m", "1d"]))
    with server_class(site) as server:
        responses = server.flood("/limited/guess/", 100, at_once=32)
        assert tally(responses) == {401: 5, 429: 95}
        assert 500 < int(server.client().get("/limited/guess/").headers["Retry-After"]) <= 600
        server.stop()
    assert server.output().count("locked_out:") == 1
