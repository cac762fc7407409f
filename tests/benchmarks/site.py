"""A Django site whose views are empty, called through the real handlers."""

import io
import itertools
import time

import django
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command

OURS = "ratelimit_app.middleware.RateLimitMiddleware"
PATH = "/api/items/"
ADDRESSES = [f"10.0.{number // 250}.{number % 250}" for number in range(1000)]
ROOMY = ["1000000/minute", "10000000/hour", "100000000/day"]
folder = redis = None


def set_up(own_folder, own_redis):
    global folder, redis
    folder, redis = own_folder, own_redis
    contrib = ["admin", "auth", "contenttypes", "messages", "sessions"]
    settings.configure(
        ALLOWED_HOSTS=["127.0.0.1", "testserver"],
        CACHES={"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": redis.url}},
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db"}},
        INSTALLED_APPS=[
            *(f"django.contrib.{name}" for name in contrib),
            *("rest_framework.authtoken", "ratelimit_app"),
        ],
        # Log records are made as on any site, and then dropped.
        LOGGING={
            "version": 1,
            "handlers": {"none": {"class": "logging.NullHandler"}},
            "root": {"handlers": ["none"]},
            "disable_existing_loggers": False,
        },
        MIDDLEWARE=[OURS],
        ROOT_URLCONF="tests.benchmarks.urls",
        SECRET_KEY="only-for-benchmarks",
        STATIC_URL="/static/",
        TEMPLATES=[
            {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
        ],
    )
    django.setup()
    call_command("migrate", verbosity=0)


def rule(*rates, **fields):
    limits = [{"rate": rate} for rate in rates]
    return {"name": "api", "paths": ["/api/**"], "key": ["ip"], "limits": limits, **fields}


def use_rules(*rules, others=1000, tiers=()):
    """Put these rules in force, among `others` that cover neighbouring paths."""
    from ratelimit_app.process import runtime
    from ratelimit_app.rules.rulefile import write_file
    from ratelimit_app.transfer import files

    rest = [rule("9/s", name=f"r{n}", paths=[f"/api/other{n}/*/"]) for n in range(others)]
    files.import_file(write_file(tiers, [*rules, *rest]).encode(), prune=True)
    time.sleep(0.1)
    return runtime.up_to_date().rulebook


def script_calls():
    scripts = redis.client.info("commandstats").get("cmdstat_evalsha", {})
    return scripts.get("calls", 0) - scripts.get("failed_calls", 0)


class Caller:
    """Each call is a whole request through `middleware`, from the next address in turn."""

    def __init__(self, *middleware, path=PATH, addresses=None, status=200, headers=({},)):
        settings.MIDDLEWARE = list(middleware)
        self.handler = WSGIHandler()
        settings.MIDDLEWARE = [OURS]
        self.path, self.status = path, status
        self.addresses = itertools.cycle(ADDRESSES) if addresses is None else iter(addresses)
        self.headers = itertools.cycle(headers)

    def before_round(self):
        pass

    def __call__(self):
        environ = {
            "REQUEST_METHOD": "GET",
            "PATH_INFO": self.path,
            "REMOTE_ADDR": next(self.addresses),
            "SERVER_NAME": "127.0.0.1",
            "SERVER_PORT": "80",
            "wsgi.input": io.BytesIO(),
            "wsgi.url_scheme": "http",
            **next(self.headers),
        }
        response = self.handler(environ, lambda status, headers: None)
        response.close()
        assert response.status_code == self.status, response
        return response
