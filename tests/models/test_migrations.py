"""Rows that the first release stored open whole after the migrations."""

import time
from datetime import date, datetime, timedelta

import pytest
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from ratelimit_app import api
from ratelimit_app.features.usage.carry_over import HAD_ANY_FUNCTION, HAD_FIRST_RELEASE
from ratelimit_app.models import AccessEntry, AddressList, Grant, Marker, Override, Usage
from ratelimit_app.request.caller import user_client
from ratelimit_app.rules.rates import MONTH, parse_rate
from tests.helpers import command, find, passed, stats

APP = "ratelimit_app"
EXPORTED = """\
[[tiers]]
name = "pro"

[[rules]]
name = "api"
paths = ["/api/**"]
limits = [
  { rate = "1/month" },
  { tier = "pro", rate = "2/month" },
]
"""


@pytest.fixture
def migrate(transactional_db):
    def to(name=None):
        executor = MigrationExecutor(connection)
        targets = [(APP, name)] if name else executor.loader.graph.leaf_nodes(APP)
        return executor.migrate(targets).apps

    yield to
    to()


def test_from_the_first_release(migrate, member, client, admin_client):
    ada, eve, released = member("ada"), member("eve"), migrate("0001_initial")

    def create(model, **fields):
        return released.get_model(APP, model).objects.create(**fields)

    create("Tier", name="pro").users.add(ada.pk)
    rule = create("Rule", name="api", paths=["/api/**"])
    for tier, rate in (("", "1/month"), ("pro", "2/month")):
        create("Limit", rule=rule, tier=tier, rate=rate)
    create("AccessEntry", network="9.9.9.9")
    create("AccessEntry", user_id=eve.pk)
    counted_as, ends = user_client(str(ada.pk)), timezone.now() + timedelta(days=1)
    create("Override", who="ada", user_id=ada.pk, clients=[counted_as], multiplier=3, ends=ends)
    now = int(time.time())
    create("Count", start=now, rule="api", allowed=7, blocked=4)
    block = {"event": "blocked", "client": counted_as, "who": "ada", "count": 4, "meters": []}
    create("Record", start=now, at=now, until=now, rule="api", **block)

    migrate()
    assert command("export") == EXPORTED
    assert stats() == {"api": (7, 4, 0)}
    assert [record.count for record in find(admin_client, "ada").context["records"]] == [4]
    assert passed(client, "/api/items/", 9, headers=ada.headers) == 6
    for denied in ({"headers": eve.headers}, {"REMOTE_ADDR": "9.9.9.9"}):
        assert client.get("/api/items/", **denied).status_code == 403


@pytest.mark.parametrize(
    ("days_on_first_release", "has_rules", "expected"),
    [(0, False, set()), (0, True, {HAD_ANY_FUNCTION}), (1, False, {HAD_FIRST_RELEASE})],
)
def test_former_counters_are_noted(migrate, days_on_first_release, has_rules, expected):
    released = migrate("0011_alert_sentence")
    Marker.objects.all().delete()
    recorded = MigrationRecorder(connection).migration_qs.filter(app=APP)
    recorded.update(applied=(now := timezone.now()))
    recorded.filter(name="0001_initial").update(applied=now - timedelta(days_on_first_release))
    if has_rules:
        released.get_model(APP, "Rule").objects.create(name="api")
    migrate()
    assert set(Marker.objects.values_list("name", flat=True)) == expected


@pytest.mark.parametrize(
    ("rate", "multiplier", "days", "left"),
    [
        # Each day is so many days ago, with what was counted on it, and the overage of that.
        ("2000/month", 1, [], 1000),
        ("2000/month", 1, [(0, 1500, 0)], 1000),
        ("2000/month", 1, [(0, 2300, 0)], 700),
        ("2000/month", 1, [(0, 4700, 2700)], 1000),
        ("2000/month", 1, [(0, 3050, 50)], 0),
        ("1000/month", 2, [(0, 2300, 0)], 700),
        ("2000/day", 1, [(1, 900, 0), (0, 2300, 0)], 700),
    ],
)
@pytest.mark.real_clock
def test_running_top_ups_become_grants(migrate, member, rate, multiplier, days, left):
    ada, released, today = member("ada", "pro"), migrate("0015_abuse_fields"), timezone.localdate()

    def create(model, **fields):
        return released.get_model(APP, model).objects.create(**fields)

    rule = create("Rule", name="plans", counted_as="api", paths=["/api/**"], unit="tokens")
    create("Limit", rule=rule, rate="5/month")
    create("Limit", rule=rule, tier="pro", rate=rate, overage=True)
    client, zone = user_client(str(ada.pk)), timezone.get_default_timezone()
    ends = datetime.fromtimestamp(parse_rate(rate).period.edge(time.time(), zone, 1), zone)
    whose = {"who": "ada", "user_id": ada.pk, "clients": [client]}
    top_up = {**whose, "rules": ["plans"], "granted_on": today}
    create("Override", **top_up, extra=5, ends=timezone.now())
    create("Override", **top_up, extra=200, ends=ends, note="sorry")
    create("Override", **top_up, extra=800, ends=ends)
    create("Override", **whose, multiplier=multiplier, ends=ends)
    account = {"client": client, "rule": "api", "unit": "tokens", "owner": f"user:{ada.pk}"}
    month = [date.fromtimestamp(MONTH.edge(time.time(), zone, n) + 43200) for n in range(3)]
    for ago, counted, overage in days:
        day = today - timedelta(ago)
        create("DailyUsage", **account, day=day, used=counted, counted=counted, overage=overage)
    if days:
        create("Usage", **account, start=month[0], end=month[1], next_end=month[2], tier="pro")

    migrate()
    assert [each.multiplier for each in Override.objects.all()] == [multiplier]
    assert [(g.units, g.note, g.ends) for g in Grant.objects.order_by("pk")] == [
        (200, "sorry", ends.date()),
        (800, "", ends.date()),
    ]
    assert api.balance(ada, "plans") == left
    assert sum(Usage.objects.values_list("granted", flat=True)) == 1000 - left
    of_the_quota = max(0, 2000 - days[-1][1]) if days else 2000
    assert api.Limiter(rule="plans").peek(ada).remaining == of_the_quota + left
    create("Override", **top_up, extra=1, ends=ends)  # As a worker of the last release would.
    Override.objects.create(**whose, ends=ends)


def test_pastes_become_lists_and_no_ban_is_lifted(migrate):
    entry = migrate("0013_unknowns").get_model(APP, "AccessEntry")
    tomorrow, yesterday = (timezone.now() + timedelta(days) for days in (1, -1))
    unflagged = [f"45.0.0.{n}" for n in range(30)]

    def add(networks, note="", is_from_list=True, **fields):
        for network in networks:
            entry.objects.create(network=network, note=note, is_from_list=is_from_list, **fields)

    add(["1.0.0.1/32"], "older exception", False, action="allow")
    add(["1.0.0.2"], "ended exception", False, action="allow", ends=yesterday)
    add(["1.0.0.1", "1.0.0.2", "1.0.0.3", "1.0.0.4"], "feed", ends=tomorrow)
    add(["1.0.0.3"], "ban", False)
    add(["1.0.0.4"], "newer exception", False, action="allow")
    add(["2.0.0.1", "::ffff:2.0.0.2"], "feed", action="allow")
    add(["2.0.0.2", "2.0.0.3", "nonsense"], "Feed")
    add(unflagged, is_from_list=False)

    migrate()
    assert {r.name: (r.action, r.ends, r.networks.split()) for r in AddressList.objects.all()} == {
        "feed (3)": ("deny", tomorrow, ["1.0.0.2", "1.0.0.3", "1.0.0.4"]),
        "feed (2)": ("allow", None, ["2.0.0.1", "2.0.0.2"]),
        "Feed": ("deny", None, ["2.0.0.3"]),
        "pasted": ("deny", None, unflagged),
    }
    assert [str(each) for each in AccessEntry.objects.order_by("pk")] == [
        *("Allow 1.0.0.1/32", "Allow 1.0.0.2", "Deny 1.0.0.1", "Deny 1.0.0.3", "Allow 1.0.0.4"),
        *("Deny 2.0.0.2", "Deny nonsense"),
    ]
    add(["3.0.0.1"])  # As a worker of the last release would.
    AccessEntry.objects.create(network="3.0.0.2")

    migrate("0013_unknowns")
    newest = dict(entry.objects.order_by("pk").values_list("network", "action"))
    allowed = {network for network, action in newest.items() if action == "allow"}
    assert allowed - {"1.0.0.1/32"} == {"1.0.0.4", "2.0.0.1"}
    assert set(unflagged) < set(newest)
