"""WebSockets through Channels' middleware and the ASGI wrapper, with no server."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from channels.auth import AuthMiddlewareStack
from channels.generic.websocket import AsyncWebsocketConsumer
from channels.routing import ProtocolTypeRouter, URLRouter
from channels.testing import WebsocketCommunicator
from django.urls import path

from ratelimit_app import api, asgi
from ratelimit_app.channels import RateLimitMiddleware
from ratelimit_app.models import AccessEntry, Count, Tier
from tests.helpers import command, grant, publish, stats

MESSAGES = {"unit": "messages", "paths": ["/ws/**"]}


class Echo(AsyncWebsocketConsumer):
    async def connect(self):
        await (self.close() if b"wrong" in self.scope["query_string"] else self.accept())

    async def receive(self, text_data):
        await self.send(text_data)


router = URLRouter([path("ws/", URLRouter([path("<room>/", Echo.as_asgi(), name="room")]))])
limited = AuthMiddlewareStack(RateLimitMiddleware(router))
application = ProtocolTypeRouter({"websocket": limited})
unlimited = ProtocolTypeRouter({"websocket": AuthMiddlewareStack(router)})


@pytest.fixture(autouse=True)
def _keep_the_tests_transaction(monkeypatch):
    """Channels would close the connection that it is on, also as a socket disconnects."""
    monkeypatch.setattr("channels.db.close_old_connections", lambda: None)


def run(main):
    return async_to_sync(main)()


@asynccontextmanager
async def opened(app=limited, url="/ws/a/", headers=(), **scope):
    pairs = [(name.lower().encode(), value.encode()) for name, value in dict(headers).items()]
    socket = WebsocketCommunicator(app, url, pairs)
    socket.scope.update({"client": ("192.0.2.1", 1), **scope})
    await socket.send_input({"type": "websocket.connect"})
    socket.answer = await socket.receive_output(20)
    try:
        yield socket
    finally:
        await socket.disconnect(timeout=20)


async def say(socket, times=1):
    """What comes back for each message, up to a close."""
    heard = []
    while len(heard) < times and all(each == "hi" for each in heard):
        await socket.send_to("hi")
        answer = await socket.receive_output(20)
        heard.append(answer.get("text") or (answer["code"], json.loads(answer["reason"])))
    return heard


def chat(times, **options):
    async def main():
        async with opened(**options) as socket:
            return await say(socket, times) if socket.answer["type"].endswith("accept") else None

    return run(main)


def test_the_handshake_is_a_get_of_its_path(each_store, rule):
    rule("2/minute", paths=["/ws/**"], methods=["GET"])

    async def main():
        answers = []
        for extensions in ({}, {}, {}, {"websocket.http.response": {}}):
            async with opened(extensions=extensions) as socket:
                answers.append(socket.answer)
        return answers, await socket.output_queue.get()

    (first, _, denied, told), body = run(main)
    assert (b"ratelimit", b'"api";r=1;t=30') in first["headers"]
    assert denied == {"type": "websocket.close"}
    assert (told["status"], dict(told["headers"])[b"retry-after"]) == (429, b"30")
    assert json.loads(body["body"])["violated-policies"] == ["api"]
    assert stats() == {"api": (2, 2, 0)}
    assert set(Count.objects.filter(rule="").values_list("route", flat=True)) == {"room"}


def test_a_refused_message_closes_the_socket_with_the_wait(each_store, rule):
    rule("2/minute", **MESSAGES)
    rule("9/minute", name="handshakes")
    assert chat(5) == ["hi", "hi", (1008, {"status": 429, "retry_after": 30})]
    assert chat(1) is None
    assert stats() == {"api": (3, 2, 0), "handshakes": (1, 0, 0)}


@pytest.mark.parametrize("is_async", [True, False])
def test_on_limit_answers_instead(rule, is_async):
    def tell(scope, send, decision):
        return send({"type": "websocket.send", "text": f"{scope['path']} {decision.retry_after}"})

    async def atell(*arguments):
        await tell(*arguments)

    async def main():
        async with opened(RateLimitMiddleware(router, atell if is_async else tell)) as socket:
            return [(await say(socket))[0] for _ in range(3)]

    rule("1/minute", **MESSAGES)
    assert run(main) == ["hi", "/ws/a/ 60", "/ws/a/ 60"]


def test_tiers_overrides_and_bills(each_store, rule, member, client, admin_client):
    ada, bob = member("ada", "pro"), member("bob")
    rule("1/day", {"tier": "pro", "rate": "3/day"}, **MESSAGES)
    client.force_login(ada)
    assert chat(9, headers={"Cookie": f"sessionid={client.session.session_key}"}).count("hi") == 3
    grant(admin_client, "bob", 2)
    assert chat(9, headers=bob.headers).count("hi") == 2
    assert [api.usage(user)[0]["used"] for user in (ada, bob)] == [3, 2]


def test_proxies_conditions_arguments_and_shadow_mode(rule, configure):
    configure(TRUSTED_PROXIES=1)
    rule("1/hour", key=["ip", "kwarg:room"], only_with=["query:v = 2"], **MESSAGES)
    rule("1/hour", name="trial", views=["room"], unit="messages", key=["global"], mode="shadow")
    senders = [("a/?v=2", 1), ("b/?v=2", 1), ("a/?v=2", 2), ("a/?v=1", 1)]
    heard = [
        chat(3, url=f"/ws/{u}", headers={"X-Forwarded-For": f"10.0.0.{n}"}) for u, n in senders
    ]
    assert [each.count("hi") for each in heard] == [1, 1, 1, 3]
    assert stats()["trial"][2] > 0


def test_a_slot_lasts_for_the_connection(each_store, rule):
    rule({"concurrent": 1}, paths=["/ws/**"])
    rule("1/hour", name="messages", key=["kwarg:room"], **MESSAGES)

    async def main():
        async with opened() as first:
            async with opened(url="/ws/b/") as second:
                pass
            await say(first, 2)
            async with opened(url="/ws/b/") as third:
                pass
        for _ in range(100):  # After a disconnect, a background job releases the slot.
            async with opened(url="/ws/b/") as fourth:
                if fourth.answer["type"].endswith("accept"):
                    break
            await asyncio.sleep(0.02)
        return [each.answer["type"] for each in (first, second, third, fourth)]

    assert [each.endswith("accept") for each in run(main)] == [True, False, True, True]


def test_a_guard_counts_handshakes_that_the_consumer_rejects(rule):
    rule("2/hour", key=["ip"], count=["403"])
    assert [chat(1, url=f"/ws/a/?{q}") for q in ("", "wrong", "", "wrong", "")] == [
        ["hi"],
        None,
    ] * 2 + [None]


@pytest.mark.parametrize("has_rule", [True, False])
def test_a_user_who_is_denied_is_cut_off_though_the_token_has_gone(rule, member, has_rule):
    ada = member("ada")
    if has_rule:
        rule("99/hour", **MESSAGES)

    def ban():
        ada.auth_token.delete()
        AccessEntry.objects.create(user=ada, action="deny")

    async def main():
        app = RateLimitMiddleware(router, on_limit=lambda *arguments: None)
        async with opened(app, headers=ada.headers) as socket:
            before = await say(socket)
            await sync_to_async(ban)()
            return before + await say(socket)

    assert run(main) == ["hi", (1008, {"status": 403, "retry_after": None})]


def test_an_open_socket_follows_new_rules_tiers_and_the_allow_list(rule, member, transactional_db):
    ada = member("ada")
    Tier.objects.create(name="pro")
    edits = [
        lambda: None,
        lambda: rule("1/hour", {"tier": "pro", "rate": "4/hour"}, **MESSAGES),
        lambda: Tier.objects.get().users.add(ada),
        lambda: AccessEntry.objects.create(user=ada, action="allow"),
    ]

    async def main():
        def tell(scope, send, decision):
            return send({"type": "websocket.send", "text": "no"})

        heard = []
        async with opened(RateLimitMiddleware(router, tell), headers=ada.headers) as socket:
            for edit in edits:
                await sync_to_async(edit)()
                heard.append([(await say(socket))[0] for _ in range(5)].count("hi"))
        return heard

    assert run(main) == [5, 1, 3, 5]


def test_the_wrapper_does_the_same_and_loses_no_message_to_a_timeout(rule, on_redis):
    async def impatient(scope, receive, send):
        await receive()
        await send({"type": "websocket.accept"})
        while True:
            waiting = asyncio.ensure_future(receive())
            for _ in range(3):
                await asyncio.sleep(0)
            if not waiting.cancel():
                if "text" not in (message := waiting.result()):
                    return
                await send({"type": "websocket.send", "text": message["text"]})

    rule("1/hour", {"tier": "authenticated", "rate": "3/hour"}, **MESSAGES)
    publish()
    service = asgi.RateLimitMiddleware(impatient, on_redis.url, identify=lambda scope: (7, None))
    assert chat(9, app=service) == ["hi"] * 3 + [(1008, {"status": 429, "retry_after": 1200})]
    assert chat(1, app=service) is None
    service.process.close()


def test_the_admin_knows_whether_sockets_are_limited(load, settings):
    text = '[[rules]]\nname = "a"\npaths = ["/ws/*/"]\nlimits = [{ rate = "0/hour" }]'
    settings.ASGI_APPLICATION = f"{__name__}.unlimited"
    assert "limits nothing. This WebSocket route is not behind" in load(text, dry_run=True)[-1]
    settings.ASGI_APPLICATION = f"{__name__}.application"
    assert not any("!" in line for line in load(text))
    assert "Route: room" in (told := command("explain", "GET", "/ws/a/"))
    assert told.startswith("Refused")
    settings.ASGI_APPLICATION = f"{__name__}.unlimited"
    assert command("explain", "GET", "/ws/a/").startswith("Admitted without limit. This WebSocket")


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ('unit = "message"', "Did you mean messages?"),
        ('unit = "messages"\nkey = "field:type"', "never a socket’s"),
    ],
)
def test_a_rule_that_would_miss_messages_gets_a_warning(load, fields, warning):
    text = f'[[rules]]\nname = "a"\npaths = ["/**"]\n{fields}\nlimits = [{{ rate = "1/hour" }}]'
    assert warning in load(text)[-1]
