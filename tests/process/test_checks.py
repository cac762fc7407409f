"""Whatever keeps a process from limiting must show in `manage.py check`."""

import threading
import warnings
from datetime import timedelta
from decimal import Decimal
from zoneinfo import available_timezones

import pytest
from django.core import checks
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone
from django.utils.deprecation import RemovedAfterNextVersionWarning, RemovedInNextVersionWarning

from ratelimit_app.conf import read_config
from ratelimit_app.features.lists.models import Override
from ratelimit_app.models import Rule
from ratelimit_app.process import snapshot
from ratelimit_app.process.publication import RulebookReader
from tests.helpers import command, commands_sent, failing_on, passed


def problems(databases=("default",)):
    found = checks.run_checks(tags=["ratelimit_app", "database"], databases=databases)
    return {each.id[-4:]: each for each in found}


def test_the_rules_are_built_in_every_zone(db, settings):
    config = read_config()
    publication = snapshot.Snapshot(config).read()
    for zone in sorted(available_timezones()):
        settings.TIME_ZONE = zone
        assert RulebookReader().read(publication, snapshot.settings_of(config)).zone.key == zone


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize("zone", ["Etc/GMT-8", "Etc/GMT+12", "Asia/Kathmandu", "Pacific/Chatham"])
def test_a_quota_limits_and_bills_in_any_zone(client, rule, member, settings, zone, use_tz):
    settings.TIME_ZONE = zone
    settings.USE_TZ = use_tz
    rule("5/month")
    assert passed(client, "/api/items/", 7, headers=member("ada").headers) == 5
    assert ",5," in command("usage")
    assert problems() == {}


@pytest.mark.parametrize("zone", [None, "", "Europe", "zone.tab"])
def test_a_time_zone_that_loads_but_names_no_zone_is_an_error(settings, zone):
    settings.TIME_ZONE = zone
    assert "TIME_ZONE" in problems(databases=())["E006"].hint


def test_a_share_may_be_a_decimal(client, rule, configure):
    configure(ALERTS={"quota_share": Decimal("0.8")})
    rule("2/hour")
    assert passed(client, "/page/", 3) == 2


def test_an_error_in_reading_the_settings_shows_without_a_database(monkeypatch):
    monkeypatch.setattr(snapshot, "language_prefixes", lambda: 1 / 0)
    assert "ZeroDivisionError" in problems(databases=())["E006"].msg


@pytest.fixture
def unreadable_override(db):
    Override.objects.create(clients=["a"], multiplier=2, ends=timezone.now() + timedelta(days=1))
    Override.objects.update(clients=7)


@pytest.mark.usefixtures("unreadable_override")
def test_a_stored_row_that_stops_the_rules_is_an_error_unless_the_database_is_down():
    assert problems()["E006"].is_serious()
    with failing_on("ratelimit_app"):
        assert problems() == {}


@pytest.mark.usefixtures("unreadable_override")
def test_it_does_not_stop_a_migration():
    MigrationRecorder(connection).migration_qs.filter(app="ratelimit_app").latest("name").delete()
    assert problems() == {}


def test_a_rule_that_is_left_out_is_a_warning(rule, configure):
    configure(KEYS={"country": "builtins.id"})
    rule("2/hour", key=["country"])
    configure(KEYS={})
    assert list(problems()) == ["W008"]
    Rule.objects.update(mode="off")
    assert problems() == {}


def test_the_checks_start_no_thread_and_leave_redis_alone(rule, on_redis, monkeypatch):
    rule("2/month", adaptive=True, shed_load=True)
    started = []
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread))
    with commands_sent(on_redis) as sent:
        assert problems() == {}
    assert (sent, started) == ([], [])


class Elsewhere:
    def __init__(self, *labels):
        self.labels = labels

    def db_for_write(self, model, **hints):
        return "other" if model._meta.label.startswith(self.labels) else None


class MigratesElsewhere(Elsewhere):
    db_for_write = Elsewhere().db_for_write

    def allow_migrate(self, db, app_label, **hints):
        return db == "other" if app_label in self.labels else None


class Replicas:
    def db_for_read(self, model, **hints):
        return "replica"


@pytest.mark.parametrize(
    ("router", "ids"),
    [
        (Elsewhere("ratelimit_app"), ["E007"]),
        (Elsewhere("ratelimit_app.Record"), ["E007"]),
        (Elsewhere("auth"), ["E007"]),
        (MigratesElsewhere("ratelimit_app"), ["E007"]),
        (Elsewhere("ratelimit_app", "auth"), []),
        (MigratesElsewhere("ratelimit_app", "auth"), []),
        (Elsewhere("sessions"), []),
        (Replicas(), []),
    ],
)
def test_the_app_must_share_the_users_database(settings, router, ids):
    settings.RATELIMIT = {"ENABLED": False}  # Deleting a user would fail all the same.
    settings.DATABASE_ROUTERS = [router]
    assert list(problems(databases=())) == ids


@pytest.mark.parametrize(
    "kind", [DeprecationWarning, RemovedInNextVersionWarning, RemovedAfterNextVersionWarning]
)
def test_a_deprecation_in_our_code_fails_the_tests(kind):
    with pytest.raises(kind):
        warnings.warn_explicit("It will go.", kind, "conf.py", 1, module="ratelimit_app.conf")
