"""Erasing a person: by deleting the client, or with `ratelimit forget`."""

import time

import pytest
from django.apps import apps
from django.contrib.auth.models import Group, User
from django.core.management import CommandError
from django.db import connection, transaction
from django.db.models.signals import post_delete, pre_delete
from django.test.utils import CaptureQueriesContext

from ratelimit_app.clients import ClientKind
from ratelimit_app.features.history import erasing
from ratelimit_app.models import Alert, Record
from ratelimit_app.models.markers import Marker
from ratelimit_app.models.unsaved import Unsaved
from ratelimit_app.process import chores, runtime
from tests.helpers import command, failing_on, passed, stats

pytestmark = pytest.mark.django_db
HOME, OFFICE = "192.0.2.77", "2001:db8:1:2::9"
ADA = ("lovelace", "countess@example.com", HOME)
HISTORY = {"Record", "Alert", "Traffic"}


class Teams(ClientKind):
    model = Group

    def from_request(self, request):
        return Group.objects.filter(name=request.headers.get("Team")).first()


def tables_with(*texts):
    """Searches every column of every table of ours."""
    return {
        model._meta.concrete_model.__name__
        for model in apps.get_app_config("ratelimit_app").get_models(include_auto_created=True)
        for row in model._base_manager.values_list()
        if any(text.casefold() in str(row).casefold() for text in texts)
    }


def do_chores():
    active = runtime.up_to_date()
    Marker.objects.filter(name__in=["alerts", "roll-up"]).delete()
    chores.run(active.features, active.kinds, {})


def log_in(client, name, address):
    form = {"username": name, "password": "wrong"}
    passed(client, "/login/", 2, method="post", data=form, REMOTE_ADDR=address)


@pytest.fixture
def committed(django_capture_on_commit_callbacks):
    return lambda: django_capture_on_commit_callbacks(execute=True)


@pytest.fixture
def ada(on_redis, client, rule, member):
    rule("2/day", paths=["/api/**"])
    rule("1/day", name="pages", paths=["/page/"], key=["ip"])
    rule("1/day", name="logins", paths=["/login/"], key=["field:username"], count="failed_logins")
    for name in ("Lovelace", " COUNTESS@example.com"):  # Before she has an account.
        log_in(client, name, "198.51.100.1")
    ada = member("Lovelace")
    User.objects.update(email="Countess@example.com")
    ada.refresh_from_db()
    for user, address in ((ada, HOME), (member("babbage"), OFFICE)):
        passed(client, "/api/items/", 3, headers=user.headers, REMOTE_ADDR=address)
        passed(client, "/page/", 2, REMOTE_ADDR=address)
    do_chores()
    assert tables_with("lovelace") == tables_with(HOME) == HISTORY
    return ada


@pytest.mark.parametrize(
    "erase",
    [
        lambda ada: ada.delete(),
        lambda ada: User.objects.filter(pk=ada.pk).only("pk").delete(),
        lambda ada: command("forget", "--user", " countess@EXAMPLE.com "),
    ],
    ids=["instance", "queryset", "command"],
)
def test_a_person_is_erased_and_the_figures_stay(ada, erase, committed):
    usage = apps.get_model("ratelimit_app", "Usage").objects.values_list()
    before = stats(), list(usage.all())
    with committed():
        erase(ada)
    do_chores()
    assert tables_with(*ADA) == set()
    assert tables_with("babbage") == tables_with("2001:db8:1:2:") == HISTORY
    assert (stats(), list(usage.all())) == before
    assert before[1]


def test_what_arrives_late_is_erased_but_not_what_happens_later(ada, client, committed):
    late = list(Record.objects.all())
    with committed():
        ada.delete()
    do_chores()
    for record in late:
        record.pk = None
        record.save()
    do_chores()
    assert tables_with(*ADA) == set()
    record = next(each for each in late if each.username == "lovelace")
    record.pk, record.at = None, time.time() + 60
    record.save()
    do_chores()
    assert tables_with(*ADA) == {"Record"}


def test_a_user_who_was_never_blocked(on_redis, client, rule, member, committed):
    rule("100/hour", paths=["/api/**"])
    rule("100/hour", name="pages", paths=["/page/"], key=["ip"])
    ada = member("lovelace")
    client.get("/api/items/", headers=ada.headers, REMOTE_ADDR=HOME)
    client.get("/page/", REMOTE_ADDR=HOME)
    do_chores()
    assert tables_with(*ADA) == {"Traffic"}
    with committed():
        ada.delete()
    do_chores()
    assert tables_with(*ADA) == set()


def test_a_note_expires(ada, monkeypatch):
    command("forget", "--ip", HOME)
    do_chores()
    assert Unsaved.objects.exists()
    monkeypatch.setattr(erasing, "_NOTE_SECONDS", -60)
    do_chores()
    assert not Unsaved.objects.exists()


def test_a_delete_that_is_rolled_back_erases_nothing(ada, committed):
    with committed(), transaction.atomic():
        ada.delete()
        transaction.set_rollback(True)
    do_chores()
    assert tables_with("lovelace") == HISTORY


def test_the_name_of_a_user_who_has_gone(ada):
    ada.delete()  # It is never committed, so nothing hears of it.
    Alert.objects.update(sentence=None)  # As older versions have stored them.
    told = command("forget", "--user", "LOVELACE")
    assert told.startswith("Erased for LOVELACE: block records 6, alerts 3, learnt names ")
    assert tables_with("lovelace", HOME) == set()
    assert "nothing was found" in command("forget", "--user", "lovelace")


@pytest.mark.parametrize("typed", [" [2001:DB8:1:2:0::9]:443", "2001:db8:1:2::/64"])
def test_an_address(ada, typed):
    assert command("forget", "--ip", typed).startswith("Erased for 2001:db8:1:2::/64: ")
    assert tables_with("2001:db8") == set()
    assert tables_with(HOME) == HISTORY
    with pytest.raises(CommandError, match="is not an address"):
        command("forget", "--ip", "192.0.2")


def test_a_client_of_the_sites_own_kind(on_redis, client, rule, configure):
    configure(KEYS={"team": Teams})
    rule("2/day", key=["team"])
    for name, address in (("Analysts", HOME), ("Weavers", OFFICE)):
        Group.objects.create(name=name)
        passed(client, "/page/", 3, headers={"Team": name}, REMOTE_ADDR=address)
    do_chores()
    assert tables_with("Analysts") == HISTORY
    Group.objects.filter(name="Analysts").delete()
    do_chores()
    assert tables_with("Analysts", HOME) == set()
    assert tables_with("Weavers") == HISTORY


def test_the_sites_deletes_cost_one_insert_and_need_no_table_of_notes(committed):
    User.objects.bulk_create(User(username=f"user{n}") for n in range(51))
    with failing_on("ratelimit_app_unsaved"), committed():
        User.objects.first().delete()
    with CaptureQueriesContext(connection) as queries, committed():
        User.objects.all().delete()
    assert sum("ratelimit_app_unsaved" in query["sql"] for query in queries) == 1
    assert not User.objects.exists()
    session = apps.get_model("sessions", "Session")
    assert not any(signal.has_listeners(session) for signal in (pre_delete, post_delete))


def test_the_chores_ask_for_no_user(ada):
    with CaptureQueriesContext(connection) as queries:
        erasing.note_missing_clients(runtime.current().kinds)
    assert not [query for query in queries if "auth_user" in query["sql"]]
