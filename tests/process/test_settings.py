import re
from types import SimpleNamespace

import pytest
from django.core import checks
from django.core.cache import cache
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import transaction
from django.test import SimpleTestCase, TestCase, override_settings
from rest_framework import throttling as drf_throttling

from ratelimit_app import throttling
from ratelimit_app.callers.versions import REQUIRED, TESTED
from ratelimit_app.checks import check_versions
from ratelimit_app.conf import MIDDLEWARE, read_config
from ratelimit_app.middleware import RateLimitMiddleware
from ratelimit_app.models import Rule
from tests.docs import DOCS
from tests.helpers import NO, OK, passed
from tests.site.views import Echo


def problems():
    found = checks.run_checks(tags=["ratelimit_app"])
    assert all(message.hint for message in found)
    return found


def test_a_sound_site_has_no_problems():
    assert problems() == []


@pytest.mark.parametrize(
    "wrong",
    [
        {"ENABLE": True},
        {"ENABLED": "False"},
        {"STORE": "disk"},
        {"TIMEOUT": 0},
        {"TIMEOUT": "1"},
        {"TRUSTED_PROXIES": "10.0.0.0/8"},
        {"TRUSTED_PROXIES": ["10.0.0.0/33"]},
        {"TRUSTED_PROXIES": True},
        {"KEYS": {"org": "no.such.function"}},
        {"KEYS": {"ip": "os.getcwd"}},
        {"TIER": "os.sep"},
        {"TIER": "asyncio.sleep"},
        {"HISTORY_DAYS": 0},
        {"ALERTS": {"block_share": 30}},
        {"ALERTS": {"webhook": "file:///etc/hosts"}},
        {"CLUSTER_URL": "10.0.0.5:7000"},
        {"LOAD": "no.such.function"},
        {"LOAD_THRESHOLDS": {"cpu": [80, 60]}},
        {"LOAD_THRESHOLDS": {"cpu": 80}},
        {"LOAD_THRESHOLDS": {"disk": [60, 80]}},
    ],
)
def test_a_bad_setting_is_an_error_that_names_it(configure, wrong):
    configure(**wrong)
    (error,) = problems()
    assert error.is_serious()
    assert next(iter(wrong)) in error.msg
    with pytest.raises(ImproperlyConfigured):
        RateLimitMiddleware(lambda request: None)


def test_memory_is_never_chosen_silently(settings):
    settings.RATELIMIT = {}
    (error,) = problems()
    assert "django_redis.cache.RedisCache" in error.hint
    assert '"STORE": "memory"' in error.hint


def test_the_middlewares_place_is_checked(settings):
    page_cache = "django.middleware.cache.FetchFromCacheMiddleware"
    rest = [*settings.MIDDLEWARE[:-1], "corsheaders.middleware.CorsMiddleware"]
    settings.MIDDLEWARE = [page_cache, MIDDLEWARE, *rest]
    assert [message.id[-4:] for message in problems()] == ["E002", "W001", "W002", "W003"]


def test_djangos_own_redis_backend_serves_too(client, rule, on_redis, settings):
    backend = "django.core.cache.backends.redis.RedisCache"
    settings.CACHES = {"default": {"BACKEND": backend, "LOCATION": on_redis.url}}
    rule("2/hour")
    assert passed(client, "/page/", 3) == 2
    assert on_redis.client.dbsize() == 1


def test_the_migrations_are_complete(db):
    call_command("makemigrations", "ratelimit_app", check=True, dry_run=True)


class TestAHostsOwnTests(TestCase):
    def test_a_rule_takes_effect_at_once_and_goes_with_its_transaction(self):
        savepoint = self._enter_atomics()
        Rule.objects.create(name="shut", paths=["/**"], key=["ip"]).limits.create(rate="0/hour")
        with self.assertNumQueries(0):
            assert self.client.get("/page/").status_code == NO
        with override_settings(RATELIMIT={"ENABLED": False}):
            assert self.client.get("/page/").status_code == OK
        assert self.client.get("/page/").status_code == NO
        self._rollback_atomics(savepoint)
        assert self.client.get("/page/").status_code == OK


class TestAHostsTestsWithoutADatabase(SimpleTestCase):
    def test_requests_pass(self):
        assert self.client.get("/page/").status_code == OK


@pytest.mark.usefixtures("each_store")
def test_counters_go_with_a_tests_transaction(client, rule):
    rule("2/hour")
    for _ in range(2):
        with transaction.atomic():
            assert passed(client, "/page/", 3) == 2
            transaction.set_rollback(True)


def test_a_location_that_is_no_url_is_an_error(settings):
    settings.RATELIMIT = {}
    settings.CACHES = {"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": "host"}}
    (error,) = problems()
    assert "redis://" in error.msg


def swap_cache(settings, backend):
    settings.RATELIMIT = {}
    settings.CACHES = {"default": {"BACKEND": f"django.core.cache.backends.{backend}"}}


@pytest.mark.parametrize("backend", ["locmem.LocMemCache", "dummy.DummyCache"])
def test_a_test_that_swaps_the_cache_counts_in_memory(either_client, rule, settings, backend):
    swap_cache(settings, backend)
    assert passed(either_client, "/api/items/", 3) == 3
    rule("2/hour")
    assert passed(either_client, "/api/items/", 3) == 2
    assert problems() == []


@pytest.mark.parametrize(
    ("backend", "admitted"), [("locmem.LocMemCache", 2), ("dummy.DummyCache", 3)]
)
@pytest.mark.parametrize("module", [drf_throttling, throttling])
def test_the_drop_in_throttles_follow_a_swapped_cache_as_drfs_do(
    client, serve, settings, backend, admitted, module
):
    swap_cache(settings, backend)
    twice = type("Twice", (module.AnonRateThrottle,), {"rate": "2/hour"})
    serve(Echo.as_view(throttle_classes=[twice]))
    for _ in range(2):
        cache.clear()
        assert passed(client, "/", 3) == admitted


def test_the_deployment_check_warns_of_the_memory_store(configure):
    configure(STORE="memory", TRUSTED_PROXIES=0)
    messages = checks.run_checks(tags=["ratelimit_app"], include_deployment_checks=True)
    assert [message.id for message in messages] == ["ratelimit_app.W007"]


@pytest.mark.parametrize(
    "variable", ["AWS_LAMBDA_FUNCTION_NAME", "FUNCTIONS_WORKER_RUNTIME", "K_SERVICE", "VERCEL"]
)
def test_threads_are_off_where_the_platform_freezes_them(configure, monkeypatch, variable):
    assert read_config().threads
    monkeypatch.setenv(variable, "1")
    assert not read_config().threads
    configure(THREADS=True)
    assert read_config().threads


@pytest.mark.parametrize(("version", "ids"), [("1.2.2", ["E005"]), ("1.3.0", []), ("1.10", [])])
def test_a_package_that_is_too_old_is_refused(monkeypatch, version, ids):
    installed = {"django-ninja": [SimpleNamespace(version=version)]}
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: installed.get(name, []))
    assert [message.id[-4:] for message in check_versions()] == ids


def test_the_docs_state_the_lowest_versions():
    section = (DOCS / "reference/settings.md").read_text().partition("## Versions")[2]
    assert dict(re.findall(r"\| ([\w-]+) \| ([\d.]+) \|", section)) == REQUIRED | TESTED
