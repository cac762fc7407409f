"""Real WebSocket clients, against Channels on uvicorn and daphne, and against FastAPI."""

import json
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.deployment.edge import Service
from tests.deployment.sites import rule, sleep_until
from tests.deployment.test_services import FastAPI
from tests.deployment.web_servers import Daphne, Gunicorn, UvicornWith
from tests.docs import block
from tests.servers import wait_until

CHAT = "tests.deployment.site.chat"
each_server = pytest.mark.parametrize("server_class", [UvicornWith, Daphne])
SIGN_IN = """
from django.test import Client
(client := Client()).force_login(User.objects.create(username="ada"))
print(client.session.session_key)
"""


def opened(server, headers=None):
    url = f"ws://127.0.0.1:{server.port}/ws/a/"
    return connect(url, additional_headers=headers, proxy=None, open_timeout=30)


def refusal(server, headers=None):
    try:
        with opened(server, headers):
            return None
    except InvalidStatus as error:
        return error.response


def echoes(socket, most):
    """How many messages come back before the socket closes, and its close frame."""
    for count in range(most):
        try:
            socket.send("hi")
            assert socket.recv(30) == "hi"
        except ConnectionClosed as closed:
            return count, closed.rcvd
    return most, None


def cookie_of_ada(site):
    return {"Cookie": f"sessionid={site.manage('shell', '-v0', '-c', SIGN_IN).strip()}"}


@each_server
def test_handshakes_slots_and_messages(on_postgresql, server_class):
    site = on_postgresql
    page = block("WebSockets", "toml", "websockets.md", level=1).replace("/minute", "/day")
    site.import_rules(*tomllib.loads(page)["rules"])
    ada, is_daphne = cookie_of_ada(site), server_class is Daphne
    with server_class(site, f"{CHAT}:application") as server, ExitStack() as stack:
        sockets = [stack.enter_context(opened(server, ada)) for _ in range(3)]
        fourth = refusal(server, ada)
        assert fourth.status_code == (403 if is_daphne else 429)
        assert is_daphne or json.loads(fourth.body)["violated-policies"] == ["sockets.concurrent"]
        sockets.pop().close()
        wait_until(lambda: refusal(server, ada) is None)

        with ThreadPoolExecutor(2) as pool:
            counts, frames = zip(*pool.map(lambda each: echoes(each, 99), sockets), strict=True)
        assert sum(counts) == 30
        assert {frame.code for frame in frames} == {4008 if is_daphne else 1008}
        if not is_daphne:
            wait = int(refusal(server, ada).headers["Retry-After"])
            assert 0 <= json.loads(frames[0].reason)["retry_after"] - wait < 30

        assert [refusal(server) is None for _ in range(11)] == [True] * 10 + [False]
        usage = "print(*(r['used'] for r in api.usage(User.objects.get()) if r['rule'] == 'chat'))"
        code = f"from ratelimit_app import api; {usage}"
        wait_until(lambda: site.manage("shell", "-v0", "-c", code).strip() == "30")
        assert "Traceback" not in server.output()


@each_server
def test_on_limit_keeps_a_socket_open_until_its_user_is_denied(site, site_redis, server_class):
    site.import_rules(rule("1/hour", paths=["/ws/**"], unit="messages"))
    ada = cookie_of_ada(site)
    with server_class(site, f"{CHAT}:patient") as server, opened(server, ada) as socket:
        assert echoes(socket, 1) == (1, None)
        for _ in range(2):
            socket.send("hi")
            assert 3500 < json.loads(socket.recv(30))["retry_after"] <= 3600
        ban = "AccessEntry.objects.create(user=User.objects.get(), action='deny')"
        sleep_until(site.shell(ban) + 1)
        site_redis.kill()
        count, frame = echoes(socket, 1)
        assert (count, frame.code % 1000) == (0, 8)
        assert refusal(server, ada).status_code == 403
        with opened(server) as other:
            assert echoes(other, 1) == (1, None)
        assert "Traceback" not in server.output()


def test_fastapi(site):
    messages = rule("3/hour", name="chat", paths=["/ws/**"], unit="messages")
    site.import_rules(rule("2/hour", paths=["/ws/**"]), messages)
    with Gunicorn(site), FastAPI(Service(site)) as service:
        ada = {"X-User": "1 authenticated"}
        with opened(service, ada) as socket:
            assert socket.response.headers["X-RateLimit-Remaining"] == "1"
            count, frame = echoes(socket, 9)
        assert (count, frame.code) == (3, 1008)
        assert refusal(service, ada).status_code == 429
        assert "ASGI application" not in service.output()
