"""Round trips to Redis on the site that the docs recommend: every preset, as the admin saves it."""

from types import SimpleNamespace

import pytest
from django.contrib.auth import hashers

from ratelimit_app.admin.presets import PRESETS
from ratelimit_app.models import Rule
from ratelimit_app.transfer import files
from tests.helpers import NO, OK, basic, decisions_in, save_preset, statuses

BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64) Firefox/140.0"}


@pytest.fixture(scope="module")
def saved():
    """The presets as a rule file, once the first test has saved them in the slow admin."""
    return SimpleNamespace(text="")


@pytest.fixture(autouse=True, params=["as saved", "enforced"])
def _presets(request, on_redis, admin_client, load, saved):
    if saved.text:
        load(saved.text)
    else:
        for name in PRESETS:
            save_preset(admin_client, name)
        saved.text = files.export()
    enforced = (
        Rule.objects.all() if request.param == "enforced" else Rule.objects.filter(name="api")
    )
    enforced.update(mode="enforce")


@pytest.fixture
def cost(on_redis, either_client):
    """The statuses of ten requests, and their calls to Redis."""

    def measure(path, headers):
        seen = set()
        calls = decisions_in(
            on_redis, lambda: seen.update(statuses(either_client, path, 10, headers=headers))
        )
        return seen, calls

    return measure


def test_a_page_that_no_rate_counts_makes_no_call(cost):
    Rule.objects.filter(name="crowds").update(mode="off")
    assert cost("/page/", BROWSER) == ({OK}, 0)


def test_a_page_that_is_counted_with_the_crowd_makes_one(cost):
    """A site's tests prefetch nothing, so this is the most that a page costs."""
    assert cost("/page/", BROWSER) == ({OK}, 10)


def test_an_anonymous_api_call_makes_one(cost):
    assert cost("/api/items/", BROWSER) == ({OK}, 10)


def test_a_token_users_call_makes_one(cost, member):
    headers = member("ada").headers
    cost("/api/items/", headers)  # A quota's first request is checked against the ledger.
    assert cost("/api/items/", headers) == ({OK}, 10)


def test_a_refused_client_makes_one_a_second(cost, clock):
    cost("/api/items/", BROWSER), cost("/api/items/", BROWSER)
    for _ in range(2):
        assert cost("/api/items/", BROWSER) == ({NO}, 1)
        clock.sleep(1)


def test_a_refused_address_has_no_password_checked(cost, rule, member, clock, monkeypatch):
    member("ada")
    rule("10/hour", name="by-address", key=["ip"], paths=["/api/**"])
    path, right = "/api/basic-unthrottled/", basic("ada", "right")
    assert [cost(path, right)[0] for _ in range(2)] == [{OK}, {NO}]
    checked = []
    monkeypatch.setattr(hashers, "verify_password", lambda *args, **kwargs: checked.append(args))
    for headers in (right, basic("ada", "wrong")):
        clock.sleep(5)
        assert cost(path, headers) == ({NO}, 1)
    assert checked == []
