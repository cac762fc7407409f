import gc
import json
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from asgiref.sync import async_to_sync
from django.core.cache import cache
from django.urls import path
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings
from rest_framework.authtoken.models import Token

from ratelimit_app.models import Tier
from ratelimit_app.process import runtime
from ratelimit_app.request.engine import Clock
from ratelimit_app.rules.rulefile import write_table
from ratelimit_app.testing import StillClock
from ratelimit_app.transfer import files
from tests.servers import RedisServer

hypothesis_settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Mix the files on real servers, which mostly wait, with the others, which keep a core busy."""
    files = dict.fromkeys(item.path for item in items)
    waiting = [file for file in files if file.parent.name in ("deployment", "stacks")]
    busy = [file for file in files if file not in waiting]
    # The long ones start early, so that the run does not end with one of them alone.
    place = {file: 0.7 * n / len(waiting) for n, file in enumerate(reversed(waiting))}
    place |= {file: n / len(busy) for n, file in enumerate(busy)}
    items.sort(key=lambda item: place[item.path])


def pytest_collection_finish():
    gc.freeze()  # Otherwise each garbage collection walks all the libraries and tests again.
    gc.set_threshold(20_000)  # Collecting less often saves about 4% of the CPU.


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(autouse=True)
def clock(request):
    """A fresh runtime whose clock stands still, so that no stall of the machine changes a wait."""
    clock = Clock() if request.node.get_closest_marker("real_clock") else StillClock()
    before = runtime.use_clock(clock)
    yield clock
    runtime.use_clock(before)


@pytest.fixture
def on_redis(settings, redis_server):
    redis_server.client.flushall()
    settings.CACHES = {
        "default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": redis_server.url}
    }
    # On a busy machine, a slow reply must not turn a test of Redis into a test of the failover.
    settings.RATELIMIT = {"TIMEOUT": 5}
    return redis_server


@pytest.fixture(params=["redis", "memory"])
def each_store(request, db):
    if request.param == "redis":
        request.getfixturevalue("on_redis")
    else:
        cache.clear()


@pytest.fixture
def configure(settings):
    def update(**values):
        settings.RATELIMIT = {**settings.RATELIMIT, **values}

    return update


@pytest.fixture
def load(db):
    """Import a rule file's text."""
    return lambda text, **options: files.import_file(textwrap.dedent(text).encode(), **options)


@pytest.fixture
def rule(load):
    """Add a rule. Each limit is a rate or a row; it covers the whole site unless told."""

    def add(*limits, name="api", **fields):
        if not fields.keys() & {"paths", "views", "scopes"}:
            fields["paths"] = ["/**"]
        rows = [{"rate": limit} if isinstance(limit, str) else limit for limit in limits]
        load(write_table("rules", {"name": name, **fields, "limits": rows}))

    return add


@pytest.fixture
def member(db, django_user_model):
    """Make a user, with `headers` that hold their token."""

    def make(name, tier=None):
        user = django_user_model.objects.create_user(name, f"{name}@example.com", "right")
        user.headers = {"Authorization": f"Token {Token.objects.create(user=user).key}"}
        if tier:
            Tier.objects.get_or_create(name=tier)[0].users.add(user)
        return user

    return make


@pytest.fixture
def serve(settings):
    """Make a view the site's only one, at `/`; or several, at `/0/`, `/1/` and so on."""

    def mount(*views):
        routes = [path(f"{n}/" if len(views) > 1 else "", view) for n, view in enumerate(views)]
        settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": routes})

    return mount


@pytest.fixture(params=["sync", "async"])
def either_client(request, client, async_client):
    """A client that goes through Django's sync handler, then one through its async handler."""
    if request.param == "sync":
        return client
    return SimpleNamespace(**{m: async_to_sync(getattr(async_client, m)) for m in ("get", "post")})


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.received.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
