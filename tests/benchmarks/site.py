"""A Django site with one empty view, called through the real WSGI handler."""

import io
import itertools

import django
import tomli_w
from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.core.management import call_command
from django.http import HttpResponse
from django.urls import path

PATH = "/api/items/"
ADDRESSES = [f"198.51.100.{number}" for number in range(1, 201)]

urlpatterns = [path(PATH.lstrip("/"), lambda request: HttpResponse("ok"))]


def set_up(folder, redis_url):
    settings.configure(
        ALLOWED_HOSTS=["127.0.0.1"],
        CACHES={"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": redis_url}},
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": folder / "db"}},
        INSTALLED_APPS=["django.contrib.auth", "django.contrib.contenttypes", "ratelimit_app"],
        MIDDLEWARE=["ratelimit_app.middleware.RateLimitMiddleware"],
        ROOT_URLCONF=__name__,
        SECRET_KEY="only-for-benchmarks",
    )
    django.setup()
    call_command("migrate", verbosity=0)


def import_rules(folder, rules):
    file = folder / "rules.toml"
    file.write_text(tomli_w.dumps({"rules": rules}))
    call_command("ratelimit", "import", str(file), "--prune", stdout=io.StringIO())


class Caller:
    """Each call is a whole request through `middleware`, from the next address in turn."""

    def __init__(self, *middleware):
        settings.MIDDLEWARE = list(middleware)
        self.handler = WSGIHandler()
        self.addresses = itertools.cycle(ADDRESSES)

    def __call__(self):
        environ = {
            "REQUEST_METHOD": "GET",
            "PATH_INFO": PATH,
            "REMOTE_ADDR": next(self.addresses),
            "SERVER_NAME": "127.0.0.1",
            "SERVER_PORT": "80",
            "wsgi.input": io.BytesIO(),
            "wsgi.url_scheme": "http",
        }
        response = self.handler(environ, lambda status, headers: None)
        response.close()
        assert response.status_code == 200, response
