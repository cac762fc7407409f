"""An outcome that repeats the values of an earlier one is not counted again."""

import asyncio

import pytest

from ratelimit_app import asgi, wsgi
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, basic, decisions_in, publish, save_preset, statuses
from tests.servers import RedisCluster

TOKENS = {"key": ["ip"], "count": ["401"], "distinct": ["header:Authorization"]}
URL = "/status/401/"


def token(text):
    return {"Authorization": f"Token {text}"}


def tried(client, texts, **options):
    return [client.get(URL, headers=token(text), **options).status_code for text in texts]


@pytest.fixture
def preset(admin_client):
    save_preset(admin_client, "login")


def test_a_tab_with_an_expired_token_shuts_nobody_out(each_store, preset, client, member, clock):
    valid = member("ada").headers
    for _ in range(100):
        assert client.get("/api/private/", headers=token("expired")).status_code in (401, 403)
        assert client.get("/api/private/", headers=valid).status_code == OK
        clock.sleep(1)


@pytest.mark.parametrize("guess", [token, lambda n: basic("ada", n)])
def test_different_guesses_are_still_stopped(each_store, preset, client, guess):
    answers = [client.get("/api/private/", headers=guess(n)).status_code for n in range(40)]
    assert answers.index(NO) == 30


@pytest.mark.parametrize("prefetch", [False, True])
def test_each_value_counts_once(each_store, either_client, rule, prefetch):
    rule("3/hour", **TOKENS, prefetch=prefetch)
    assert tried(either_client, "aaabbabca") == [401] * 8 + [NO]


def test_an_outcome_without_the_part_always_counts(each_store, client, rule):
    rule("2/hour", **TOKENS)
    assert statuses(client, URL, 3) == [401, 401, NO]


def test_a_value_counts_for_each_client_and_in_each_period(each_store, client, rule, clock):
    rule("2/minute", **TOKENS)
    for _ in range(2):
        for address in ("10.0.0.1", "10.0.0.2"):
            assert tried(client, "aabc", REMOTE_ADDR=address) == [401, 401, 401, NO]
        clock.sleep(61)


def test_other_processes_know_the_repeat(on_redis, client, rule):
    rule("2/hour", **TOKENS, prefetch=True)
    for _ in range(4):
        runtime.reset()
        assert tried(client, "a") == [401]


def test_on_a_cluster(db, settings, client, rule):
    with RedisCluster() as cluster:
        settings.RATELIMIT = {"CLUSTER_URL": cluster.nodes[0].url, "TIMEOUT": 5}
        rule("3/hour", **TOKENS, prefetch=True)
        assert tried(client, "aabbabca") == [401] * 7 + [NO]
        assert sum(len(node.client.keys("*seen")) for node in cluster.nodes) == 3
        runtime.reset()


def test_the_wrappers_share_their_repeats(db, on_redis, rule):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 401, "headers": []})
        await send({"type": "http.response.body"})

    async def hear(message):
        heard.extend([message["status"]] if "status" in message else [])

    rule("3/hour", **TOKENS)
    publish()
    heard = []
    first = wsgi.RateLimitMiddleware(lambda _, start: start("401 No", []) or [], on_redis.url)
    second = asgi.RateLimitMiddleware(app, on_redis.url)
    for text in "aabc":
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "HTTP_AUTHORIZATION": text}
        list(first(environ, lambda status, *_: heard.append(int(status[:3]))))
        headers = [(b"authorization", text.encode())]
        scope = {"type": "http", "method": "GET", "path": "/", "headers": headers}
        asyncio.run(second(scope, None, hear))
    first.process.close()
    second.process.close()
    assert heard == [401] * 7 + [NO]


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_markers_are_few_and_end(on_redis, client, rule, mode):
    rule("3/hour", **TOKENS, mode=mode)
    tried(client, [f"secret{n}" for n in range(20)])
    markers = on_redis.client.keys("*seen")
    assert [0 < on_redis.client.ttl(key) <= 3600 for key in markers] == [True] * 3
    assert not on_redis.client.keys("*secret*")


def test_a_marker_depends_on_the_secret_key(on_redis, client, rule, settings):
    rule("3/hour", **TOKENS)
    for settings.SECRET_KEY in ("one", "two"):
        tried(client, "a")
    assert len(on_redis.client.keys("*seen")) == 2


def test_polling_tabs_soon_cost_their_neighbours_nothing(on_redis, client, rule, clock):
    rule("30/10 minutes", **TOKENS, prefetch=True)
    tried(client, "ab")
    clock.sleep(41)
    assert decisions_in(on_redis, lambda: tried(client, "ab")) == 2
    assert decisions_in(on_redis, lambda: statuses(client, "/page/", 5, headers=token("c"))) == 0


@pytest.mark.parametrize("content_type", [{}, {"content_type": "application/json"}])
def test_failed_logins_count_accounts(each_store, either_client, rule, member, content_type):
    rule("3/hour", key=["ip"], count="failed_logins", distinct=["field:username"], lockout=["1h"])

    def login(name, password="wrong"):
        data = {"username": name, "password": password}
        return either_client.post("/api/token/", data, **content_type).status_code

    assert login(member("c").username, "right") == OK  # It leaves no marker.
    assert [login(name) for name in "abAbbacd"] == [400] * 7 + [NO]


def test_a_user_can_be_a_part(each_store, client, rule, member):
    rule("2/hour", key=["ip"], count=["404"], distinct=["user"])
    ada = member("ada")
    client.force_login(ada)
    assert statuses(client, "/status/404/", 3) == [404] * 3
    client.logout()
    assert statuses(client, "/status/404/", 2) == [404, NO]
