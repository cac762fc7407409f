"""Who the client is, behind a real proxy. Each 127.0.0.x is a different client."""

import re

import pytest

from tests.deployment.responses import statuses
from tests.deployment.sites import rule
from tests.deployment.web_servers import (
    Gunicorn,
    GunicornOnUnixSocket,
    Nginx,
    NginxWithUwsgiPass,
    UwsgiBehindNginx,
)
from tests.docs import DOCS


@pytest.fixture(autouse=True)
def two_an_hour_for_each_address(site):
    site.import_rules(rule("2/hour", key=["ip"]))


def send_as(client, *claimed_addresses):
    return statuses(
        client.get("/limited/sync/", headers={"X-Forwarded-For": address})
        for address in claimed_addresses
    )


def test_with_no_trusted_proxy_a_new_forwarded_address_gains_nothing(site):
    with Gunicorn(site) as upstream, Nginx(upstream) as proxy:
        claims = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
        assert send_as(proxy.client(), *claims) == [200, 200, 429]
        assert send_as(upstream.client(), "192.0.2.4") == [429]

    warnings = [line for line in upstream.output().splitlines() if line.startswith("Requests seem")]
    assert 1 <= len(warnings) <= upstream.workers
    assert "TRUSTED_PROXIES" in warnings[0]


def test_a_unix_socket_is_not_trusted_unasked(site):
    with GunicornOnUnixSocket(site) as upstream, Nginx(upstream, None) as proxy:
        assert send_as(proxy.client(), "192.0.2.1", "192.0.2.2", "192.0.2.3") == [200, 200, 429]
    assert '{"TRUSTED_PROXIES": 1}' in upstream.output()


def dashboard(client):
    token = client.get("/admin/login/").cookies["csrftoken"]
    form = {"username": "root", "password": "right", "csrfmiddlewaretoken": token}
    assert client.post("/admin/login/", data=form).status_code == 302
    return client.get("/admin/ratelimit_app/dashboard/").text


def test_uwsgi_pass_needs_the_line_that_the_admin_and_the_docs_give(site):
    site = site.but(RATELIMIT={"TRUSTED_PROXIES": 1})
    site.shell("User.objects.create_superuser('root', password='right')")
    line = re.search(r"`(uwsgi_param HTTP_X_FORW.*?)`", (DOCS / "proxies.md").read_text())[1]
    with UwsgiBehindNginx(site, "django.core.wsgi:get_wsgi_application()") as upstream:
        with NginxWithUwsgiPass(upstream) as proxy:
            page = dashboard(proxy.client("127.0.0.2"))
            assert "Clients can choose their own address" in page
            assert line in page
        with NginxWithUwsgiPass(upstream, line) as proxy:
            assert "uwsgi_param" not in dashboard(proxy.client("127.0.0.2"))
            for address in ("127.0.0.2", "127.0.0.3"):
                claims = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
                assert send_as(proxy.client(address), *claims) == [200, 200, 429]


def test_the_admin_notices_a_proxy_that_sets_no_header(site):
    site.shell("User.objects.create_superuser('root', password='right')")
    warning = "Requests seem to come through a proxy at 127.0.0.1"
    with Gunicorn(site) as upstream, Nginx(upstream, None) as proxy:
        assert warning in dashboard(proxy.client("127.0.0.2"))
        assert warning not in dashboard(upstream.client())


def test_behind_a_unix_socket_each_client_has_its_own_counter(site):
    site = site.but(RATELIMIT={"TRUSTED_PROXIES": 1})
    with GunicornOnUnixSocket(site) as upstream, Nginx(upstream) as proxy:
        claims = ["192.0.2.1", "192.0.2.2", "192.0.2.3"]
        assert send_as(proxy.client("127.0.0.2"), *claims) == [200, 200, 429]
        assert send_as(proxy.client("127.0.0.3"), *claims) == [200, 200, 429]

        # A request on the socket itself has no address at all.
        assert upstream.client().get("/limited/sync/").status_code == 200


@pytest.mark.parametrize("trusted", [["127.0.0.1/32"], 1], ids=["network", "hops"])
def test_a_trusted_proxy_that_appends_the_port_gives_one_counter_per_client(site, trusted):
    with (
        Gunicorn(site.but(RATELIMIT={"TRUSTED_PROXIES": trusted})) as upstream,
        Nginx(upstream, "$http_x_forwarded_for, $remote_addr:$remote_port") as proxy,
    ):
        for address in ["127.0.0.2", "127.0.0.3"]:
            # Each new connection comes from a new port.
            answers = [send_as(proxy.client(address), f"192.0.2.{n}") for n in range(3)]
            assert answers == [[200], [200], [429]]


def test_every_spelling_of_an_ipv6_client_shares_one_counter(site):
    # The test plays an outer proxy, so the address that it forwards is believed.
    with (
        Gunicorn(site.but(RATELIMIT={"TRUSTED_PROXIES": ["127.0.0.1/32"]})) as upstream,
        Nginx(upstream) as proxy,
    ):
        spellings = ["2001:db8::1", "2001:0DB8:0:0:0:0:0:1", "[2001:db8::1]:4711", "2001:db8::2"]
        assert send_as(proxy.client(), *spellings) == [200, 200, 429, 429]
        assert send_as(proxy.client(), "2001:db8:0:1::1") == [200]
