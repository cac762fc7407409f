"""Edge rules, as the Django site treats them."""

import pytest

from ratelimit_app.api import Limiter
from ratelimit_app.process import runtime
from ratelimit_app.process.exchange import Exchange
from ratelimit_app.rules.rulefile import RuleFileError
from tests.helpers import command, passed, rule_form

WARNING = "These edge rules limit nothing"


def test_django_does_not_enforce_them(each_store, rule, client):
    rule("1/hour", edge=True)
    assert passed(client, "/page/", 3) == passed(client, "/api/echo/", 3) == 3
    assert all(Limiter(rule="api").spend(7) for _ in range(3))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"key": ["field:username"]}, "cannot know field:username"),
        ({"key": ["route"]}, "cannot know route"),
        ({"only_with": ["kwarg:pk"]}, "cannot know kwarg:pk"),
        ({"key": ["country"]}, "cannot know country"),
        ({"count": ["404"]}, "never sees a status"),
        ({"count": "failed_logins"}, "never sees a status"),
        ({"unit": "tokens"}, "how many tokens"),
        ({"views": ["page"]}, "no views"),
        ({"scopes": ["item.list"]}, "no scopes"),
        ({"paths": []}, "needs a path"),
        ({"adaptive": True}, "load"),
        ({"shed_load": True}, "load"),
        ({"row": {"concurrent": 2}}, "when a request ends"),
        ({"row": {"rate": "5/s", "algorithm": "leaky_bucket", "burst": 5}}, "no queue"),
    ],
)
def test_what_the_edge_cannot_know_is_refused(fields, cause, rule, configure):
    configure(KEYS={"country": "tests.helpers.basic"})
    fields = dict(fields)
    with pytest.raises(RuleFileError, match=f"The edge .*{cause}"):
        rule(fields.pop("row", "5/minute"), edge=True, **fields)


def test_the_form_shows_the_cause_at_its_field(admin_client):
    for row, fields in (({"rate": "5/s"}, {"unit": "tokens"}), ({"concurrent": 2}, {})):
        form = rule_form(row, edge="on", **fields)
        assert "The edge never" in admin_client.post("/admin/ratelimit_app/rule/add/", form).text


def test_the_admin_warns_while_no_service_reports(on_redis, rule, admin_client):
    def is_warned():
        return WARNING in admin_client.get("/admin/ratelimit_app/rule/").text

    rule("1/hour", edge=True, mode="off")
    assert not is_warned()
    rule("0/hour", edge=True, paths=["/another-service/**"])
    assert is_warned()
    explained = command("explain", "GET", "/another-service/")
    assert explained.startswith("Admitted.")
    assert "no Envoy service has reported" in explained

    Exchange(runtime.current().engine.store.redis).report_edge()
    assert not is_warned()
    assert command("explain", "GET", "/another-service/").startswith("Refused by api")
    assert command("explain", "GET", "/x/../another-service/").startswith("Refused by api")
    rule("0/hour", edge=True)
    as_staff = ("explain", "GET", "/admin/ratelimit_app/rule/", "--user", "admin")
    assert command(*as_staff).startswith("Refused by api")
    assert admin_client.get("/api/limits/").json()["limits"] == []
    [key] = on_redis.client.keys("*{site}edge")
    assert 50 < on_redis.client.ttl(key) <= 60
