"""The admin's forms, its figures and its alerts, with two workers on PostgreSQL."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from email import message_from_bytes
from types import SimpleNamespace

import django
import pytest
from aiosmtpd.controller import Controller

from tests.deployment.responses import limits_seen, statuses, tally
from tests.deployment.sites import rule
from tests.deployment.web_servers import Gunicorn
from tests.helpers import rule_form
from tests.servers import free_port, wait_until

ADMIN = "/admin/ratelimit_app/"
PATH = "/limited/sync/"
FAR = "127.0.0.9"


class Operator:
    """A signed-in admin whose requests all go to one worker."""

    def __init__(self, client):
        self.client = client
        client.get("/admin/login/")
        self.post("/admin/login/", username="admin", password="secret")

    def post(self, path, **form):
        token = self.client.cookies["csrftoken"]
        return self.client.post(path, data={**form, "csrfmiddlewaretoken": token})

    def rule_form(self, rate, **fields):
        """The first rule's form as it is now, with another rate."""
        page = self.client.get(f"{ADMIN}rule/1/change/").text
        version, row = (
            re.search(rf'name="{name}" value="([^"]+)"', page)[1]
            for name in ("version", "limits-0-id")
        )
        form = rule_form({"id": row, "rate": rate}, paths="/limited/**", version=version, **fields)
        return form | {"limits-INITIAL_FORMS": 1}


@pytest.fixture
def site(site, site_postgresql):
    site = site.but(DATABASES={"default": site_postgresql.database})
    site.shell("User.objects.create_superuser('admin', password='secret')")
    return site


def at_once(*functions):
    with ThreadPoolExecutor(len(functions)) as pool:
        return [each.result() for each in [pool.submit(function) for function in functions]]


def test_edits_in_one_worker_and_counts_from_both(site):
    with Gunicorn(site) as server:
        one, other = map(Operator, server.client_per_worker())
        callers = server.client_per_worker(address=FAR)
        form = rule_form({"rate": "1000/day"}, paths="/limited/**", mode="shadow")
        assert one.post(f"{ADMIN}rule/add/", **form).status_code == 302

        enforcing = other.rule_form("20/day", mode="shadow", _enforce="")
        stale = one.rule_form("999/day")
        assert other.post(f"{ADMIN}rule/1/change/", **enforcing).status_code == 302
        assert "Someone has changed this" in one.post(f"{ADMIN}rule/1/change/", **stale).text
        wait_until(lambda: limits_seen(callers) == ["20", "20"])

        assert tally(server.flood(PATH, 50, at_once=8, address="127.0.0.8")) == {200: 20, 429: 30}
        for operator in (one, other):
            figures = f"{ADMIN}dashboard/?csv=1"
            wait_until(lambda o=operator, f=figures: "127.0.0.8,,30," in o.client.get(f).text)
        assert site.stats()[1] == 30

        one.post(f"{ADMIN}dashboard/act/?address=127.0.0.8", action="reset")
        freed = server.client_per_worker(address="127.0.0.8")
        wait_until(lambda: statuses(each.get(PATH) for each in freed) == [200, 200])

        other.post(f"{ADMIN}accessentry/add/", action="deny", addresses=FAR, length="4 hours")
        wait_until(lambda: statuses(each.get("/open/") for each in callers) == [403, 403])
        site.manage("ratelimit", "allow", FAR)
        wait_until(lambda: statuses(each.get("/open/") for each in callers) == [200, 200])
        assert limits_seen(callers) == [None, None]
        assert "Traceback" not in server.output()


def test_of_two_clicks_at_once_only_one_counts(site):
    site.import_rules(rule("10/day"))
    with Gunicorn(site) as server:
        operators = list(map(Operator, server.client_per_worker()))

        def both(path, forms):
            pairs = zip(operators, forms, strict=True)
            return at_once(*(lambda o=o, f=f: o.post(path, **f) for o, f in pairs))

        for round_ in range(5):
            forms = [each.rule_form(f"{round_}{n}1/day") for n, each in enumerate(operators)]
            assert sorted(statuses(both(f"{ADMIN}rule/1/change/", forms))) == [200, 302]
            act = f"{ADMIN}dashboard/act/?address=192.0.2.{round_}"
            both(act, [{"action": "override", "multiplier": 2, "seconds": 3600}] * 2)
            both(act, [{"action": "deny", "seconds": 0}] * 2)
        site.shell("assert (Override.objects.count(), AccessEntry.objects.count()) == (5, 5)")


def test_lists_and_overrides_that_are_saved_in_one_worker_and_then_in_the_other(site):
    site.import_rules(rule("1000/day"))
    with Gunicorn(site) as server:
        one, other = map(Operator, server.client_per_worker())
        callers, entries = server.client_per_worker(address=FAR), f"{ADMIN}accessentry/"

        def answers():
            return statuses(each.get(PATH) for each in callers)

        one.post(
            f"{ADMIN}dashboard/act/?address={FAR}", action="override", multiplier=2, seconds=3600
        )
        wait_until(lambda: limits_seen(callers) == ["2000", "2000"])
        ends = re.search(
            r'name="ends" value="([^"]+)"', other.client.get(f"{ADMIN}override/1/change/").text
        )[1]
        other.post(f"{ADMIN}override/1/change/", multiplier=3, ends=ends, length="2 days")
        wait_until(lambda: limits_seen(callers) == ["3000", "3000"])
        site.shell(
            "import time; assert Override.objects.get().ends.timestamp() > time.time() + 2 * 86400"
        )

        allow = {"action": "allow", "addresses": FAR, "note": "office"}
        one.post(f"{entries}add/", **allow)
        wait_until(lambda: limits_seen(callers) == [None, None])
        other.post(f"{entries}add/", action="deny", addresses=FAR, length="1h")
        wait_until(lambda: answers() == [403, 403])
        assert one.post(f"{entries}1/change/", **allow).status_code == 302
        feed = {
            "action": "deny",
            "addresses": "\n".join(f"45.0.{n}.0/24" for n in range(100)),
            "length": "1d",
        }
        for _ in range(2):
            at_once(*(lambda o=o: o.post(f"{entries}add/", **feed) for o in (one, other)))
        time.sleep(1)
        assert answers() == [403, 403]
        site.shell("assert AccessEntry.objects.count() == 102")
        other.post(f"{entries}2/delete/", post="yes")
        wait_until(lambda: answers() == [200, 200])
        assert "Traceback" not in server.output()


@pytest.fixture
def mail():
    async def handle(server, session, envelope):
        received.append(message_from_bytes(envelope.content))
        return "250 OK"

    received, port = [], free_port()
    server = Controller(SimpleNamespace(handle_DATA=handle), "127.0.0.1", port)
    server.start()
    yield SimpleNamespace(port=port, received=received)
    server.stop()


def test_each_alert_is_sent_once_and_a_restart_does_not_bring_redis_back(
    site, site_redis, mail, webhook
):
    def heard():
        posted = [each["text"] for each in webhook.received]
        mailed = [each.get_payload(decode=True).decode().strip() for each in mail.received]
        return [" ".join(text.split()[:3]) for text in posted] if posted == mailed else None

    site = site.but(
        ADMINS=["ops@example.com" if django.VERSION >= (6,) else ["Ops", "ops@example.com"]],
        EMAIL_HOST="127.0.0.1",
        EMAIL_PORT=mail.port,
        RATELIMIT={
            "ALERTS": {"mail_admins": True, "webhook": f"http://127.0.0.1:{webhook.server_port}/"}
        },
    )
    site.import_rules(rule("10/hour"))
    alerts = ["Rule api blocked", "Redis failed, so", "Redis is back,"]
    with Gunicorn(site) as server:
        server.flood(PATH, 120, at_once=8)
        wait_until(lambda: heard() == alerts[:1], seconds=30)
        site_redis.kill()
        server.flood(PATH, 8, at_once=8, address=FAR)  # No cached refusal answers for it.
        wait_until(lambda: heard() == alerts[:2], seconds=30)
        server.stop()

    site.shell("Alert.objects.filter(kind='redis_down').update(until=0)")  # It has gone quiet.
    with Gunicorn(site) as server:
        time.sleep(7)  # Longer than the pause between two checks.
        assert heard() == alerts[:2]
        site_redis.start()
        wait_until(lambda: heard() == alerts, seconds=30)
    assert [each["To"] for each in mail.received] == ["ops@example.com"] * 3


def test_a_script_manages_a_client_inside_a_transaction(site):
    def in_transaction(call, is_rolled_back=False):
        site.shell(
            "from datetime import timedelta\n"
            "from django.db import transaction\n"
            "from ratelimit_app import api\n"
            f"with transaction.atomic(): api.{call}; transaction.set_rollback({is_rolled_back})"
        )

    site.import_rules(rule("20/day"))
    with Gunicorn(site) as server:
        callers = server.client_per_worker(address=FAR)
        in_transaction(f"deny('{FAR}')", is_rolled_back=True)
        in_transaction(f"override('{FAR}', ends=timedelta(hours=1), multiplier=2)")
        wait_until(lambda: limits_seen(callers) == ["40", "40"])
        in_transaction(f"deny('{FAR}')")
        wait_until(lambda: [each.get(PATH).status_code for each in callers] == [403, 403])
