"""Parallel attempts across real workers."""

import time
from concurrent.futures import ThreadPoolExecutor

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


class WideGunicorn(Gunicorn):
    threads = 64


def test_a_crowd_gets_in_under_the_preset_and_parallel_guesses_do_not(site):
    site = site.but(ROOT_URLCONF="tests.deployment.site.logins")
    site.shell("""
        from ratelimit_app.admin.presets import PRESETS
        from ratelimit_app.transfer.files import import_file
        from ratelimit_app.rules.rulefile import write_file
        import_file(write_file([], PRESETS["login"]()).encode())
    """)
    with WideGunicorn(site) as server, ThreadPoolExecutor(60) as pool:
        clients = [server.client(headers={"Accept": "text/html"}) for _ in range(60)]

        def post(client, name, password):
            data = {"username": name, "password": password}
            response = client.post("/login/", data=data)
            if response.headers.get("Retry-After") == "1":  # Only on a machine that stalls.
                assert "password" not in response.text
                time.sleep(1)
                return client.post("/login/", data=data)
            return response

        def together(names, password):
            return tally(list(pool.map(post, clients, names, [password] * len(names))))

        assert together([f"user{n}" for n in range(60)], "right") == {200: 60}
        assert together(["ada"] * 6, "right") == {200: 6}
        assert together(["ada"] * 30, "wrong") == {401: 5, 429: 25}
