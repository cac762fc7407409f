"""Alerts and metrics."""

import django
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ratelimit_app import api, signals
from ratelimit_app.features.history import alerts
from ratelimit_app.models import Alert
from ratelimit_app.process import runtime
from tests.helpers import OK, passed, stats
from tests.servers import free_port

pytestmark = pytest.mark.django_db


def check():
    """The kinds of alert so far, after a turn of the background check."""
    alerts.check(runtime.up_to_date().config.alerts)
    return [alert.kind for alert in Alert.objects.order_by("pk")]


def test_a_rule_that_blocks_much_is_one_incident(client, rule, configure):
    configure(ALERTS={"min_requests": 10})
    rule("7/hour")
    passed(client, "/page/", 10)
    assert check() == []
    for _ in range(2):
        passed(client, "/page/", 1)
        assert check() == ["blocks"]
    assert Alert.objects.get().text.startswith("Rule api blocked 36% of its 11 requests")
    Alert.objects.update(until=0)
    assert check() == ["blocks", "blocks"]


def test_too_few_requests_are_no_incident(client, rule):
    rule("0/hour")
    passed(client, "/page/", 99)
    assert check() == []


def test_a_quota_that_runs_low_is_told_once(client, rule, member):
    rule("10/hour", "10/day", paths=["/api/**"])
    headers = member("ada").headers
    for requests, kinds in [(8, []), (1, ["quota"]), (1, ["quota"])]:
        passed(client, "/api/items/", requests, headers=headers)
        assert check() == kinds
    assert Alert.objects.get().text == "ada has used at least 90% of 10/day in rule api."


def test_alerts_are_bounded(client, rule):
    rule("1/day")
    for n in range(40):
        client.get("/page/", REMOTE_ADDR=f"192.0.2.{n}")
        runtime.catch_up()
    assert len(check()) == alerts.MAX_AN_HOUR


def test_every_way_of_sending(
    client, admin_client, rule, configure, webhook, settings, mailoutbox, caplog
):
    settings.ADMINS = ["ops@example.com" if django.VERSION >= (6,) else ("Ops", "ops@example.com")]
    configure(ALERTS={"mail_admins": True, "webhook": f"http://127.0.0.1:{webhook.server_port}/"})
    rule("1/day", key=["field:email"], paths=["/hook/"])
    heard = []

    def receiver(alert, **kwargs):
        heard.append(alert.text)

    signals.alert_raised.connect(receiver)
    client.post("/hook/", {"email": "<!channel>"})
    check()
    text = "<!channel> has used at least 90% of 1/day in rule api."
    assert caplog.messages == [f"Alert: {text}"]
    assert heard == [mail.body for mail in mailoutbox] == [text]
    assert webhook.received[0]["text"].startswith("&lt;!channel&gt; has used")
    assert "&lt;!channel&gt;" in admin_client.get("/admin/ratelimit_app/alert/").text


def test_a_dead_webhook_is_logged_without_its_address(configure, caplog, mailoutbox):
    configure(ALERTS={"webhook": f"http://127.0.0.1:{free_port()}/secret"})
    alerts.act_on(alerts.outage("refused"), runtime.current().config.alerts)
    assert "not delivered (webhook)" in caplog.text
    assert "secret" not in caplog.text
    assert (Alert.objects.count(), mailoutbox) == (1, [])


def test_metrics_are_private_and_have_no_client_labels(client, admin_client, rule, configure):
    assert client.get("/metrics", headers={"Authorization": "Bearer None"}).status_code == 401
    configure(METRICS_TOKEN="long-secret")
    rule("2/hour", paths=["/page/"])
    passed(client, "/page/", 5)
    assert client.get("/metrics", headers={"Authorization": "Bearer é"}).status_code == 401
    assert admin_client.get("/metrics").status_code == OK
    text = client.get("/metrics", headers={"Authorization": "Bearer long-secret"}).text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert {(s.name, *sorted(s.labels.values())): s.value for s in samples} == {
        ("ratelimit_requests_total", "allowed", "api"): 2,
        ("ratelimit_requests_total", "api", "blocked"): 3,
        ("ratelimit_requests_total", "api", "would_block"): 0,
        ("ratelimit_outage",): 0,
        ("ratelimit_load_share",): 1,
        ("ratelimit_overloaded",): 0,
    }


def test_a_count_is_saved_only_when_it_is_final_so_the_counter_never_falls(client, rule, serve):
    def view(request):
        during.append(stats()["api"])
        api.charge(request, 5)

    during = []
    rule("2/hour")
    serve(view)
    client.get("/")
    assert [*during, stats()["api"]] == [(0, 0, 0), (0, 1, 0)]
