"""OpenTelemetry, with its real instrumentations of Django, Redis and the database."""

import pytest

from tests.deployment.sites import rule
from tests.deployment.web_servers import GunicornWith, UvicornWith
from tests.servers import wait_until


@pytest.mark.parametrize(("server_class", "name"), [(GunicornWith, "wsgi"), (UvicornWith, "asgi")])
def test_a_request_is_described_and_background_work_is_not_traced(site, server_class, name):
    trial = rule("1/hour", name="trial", mode="shadow")
    site.import_rules(rule("2/hour", by_tier={"anonymous": "2/hour"}), trial)
    server = server_class(site, f"tests.deployment.site.traced:{name}")
    server.workers = 1
    with server:
        client = server.client()
        for _ in range(3):
            client.get("/limited/sync/")
        wait_until(lambda: site.stats() == (2, 1))
        roots = client.get("/spans/").json()

    assert {name.split()[0] for name, _ in roots} == {"GET"}
    assert not [name for name, attributes in roots if "db.system" in attributes]
    said = (
        {key.removeprefix("ratelimit."): value for key, value in each.items() if "ratelimit" in key}
        for _, each in roots
    )
    assert list(filter(None, said)) == [
        {"outcome": "allowed", "rule": "api,trial", "tier": "anonymous"},
        {"outcome": "would_block", "rule": "trial", "tier": "anonymous"},
        {"outcome": "blocked", "rule": "api", "tier": "anonymous"},
    ]
