"""Rates that are learnt from traffic."""

import json
import random
from datetime import UTC, datetime

import pytest
from django.core.management import CommandError

from ratelimit_app.api import Limiter
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.features.learning import traffic
from ratelimit_app.features.learning.learner import Learning
from ratelimit_app.features.learning.peaks import KEPT
from ratelimit_app.models import Rule, Tier, Traffic
from ratelimit_app.process import runtime
from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import NO_LIMITS
from ratelimit_app.request.events import Event
from ratelimit_app.rules.rates import DAY, ROUND_AMOUNTS, parse_rate
from tests.helpers import command, statuses


def suggested(name="api"):
    return json.loads(command("suggest", name, "--json"))["tiers"]


def address(number):
    return f"11.{number >> 16}.{number >> 8 & 255}.{number & 255}"


def learn(requests, workers=3):
    """Deal (seconds, client) to workers, which save every 10 s, with a merge each minute."""
    active, chance = runtime.up_to_date(), random.Random(0)
    rule, start = active.rulebook.rules["api"], active.engine.clock.time() - DAY
    learners, saved_at = [Learning(active) for _ in range(workers)], 0
    for at, client in [*sorted(requests), (10**9, None)]:
        if at // 10 > saved_at // 10:
            traffic.save(sample for each in learners for sample in each.take(True)["samples"])
            if client is not None and at // 60 > saved_at // 60:
                traffic.roll_up(30, start + at)
            saved_at = at
        if client is not None:
            caller = Caller(origin_of(address(client)), tier="anonymous")
            chance.choice(learners).read([Event(start + at, (rule,), caller, NO_LIMITS, {})])


def bursts(*groups):
    """For each (clients, requests): so many clients each send so many at once."""
    sizes = [size for clients, size in groups for _ in range(clients)]
    return [(client % 300, client) for client, size in enumerate(sizes) for _ in range(size)]


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_it_learns_each_tier_from_requests_even_refused_ones(mode, rule, member, client, clock):
    ada = member("ada", "pro")
    rule("3/minute", "1000/day", {"tier": "pro", "rate": "5/hour"}, mode=mode)
    assert suggested() == {}
    assert "Too little traffic" in command("suggest", "api")
    for number in range(99):
        statuses(client, "/page/", 7 if number < 5 else 2, REMOTE_ADDR=address(number))
    clock.sleep(120)
    statuses(client, "/page/", 7, REMOTE_ADDR=address(0))
    statuses(client, "/api/echo/", 4, headers=ada.headers)
    assert suggested() == {
        "anonymous": {"clients": 99, "rate": None},
        "pro": {"clients": 1, "rate": None},
    }
    statuses(client, "/page/", 60, REMOTE_ADDR="203.0.113.9")
    assert suggested()["anonymous"] == {"clients": 100, "rate": "10/minute"}
    assert "Far above the rest: 203.0.113.9, with 60/minute." in command("suggest", "api")

    for row in (Rule.objects.get(), Tier.objects.get()):
        row.name = "renamed"
        row.save()
    assert list(suggested("renamed")) == ["anonymous", "renamed"]
    clock.sleep(8 * DAY)
    assert suggested("renamed") == {}


@pytest.mark.parametrize(
    ("groups", "amount"),
    [
        ([(150, 8), (1, 150), (1, 500), (1, 2000)], 10),
        ([(480, 8), (20, 400)], 10),
        ([(1980, 4), (18, 40), (2, 1000)], 50),  # 18 are too many to be exceptions.
        ([(1998, 4), (2, 9)], 5),
        ([(96, 1), (4, 9)], 10),
        ([(90, 1), (10, 90)], 100),
    ],
)
def test_clients_far_above_the_rest_do_not_drag_it_up(groups, amount, rule):
    rule("1/minute")
    learn(bursts(*groups))
    clients = sum(count for count, _ in groups)
    assert suggested() == {"anonymous": {"clients": clients, "rate": f"{amount}/minute"}}


def test_a_burst_counts_whole_across_workers_minutes_and_merges(rule):
    rule("1/minute")
    steady = [(at, 999) for at in range(0, 900, 5)]
    learn([(client * 7 + at, client) for client in range(100) for at in range(0, 22, 2)] + steady)
    assert suggested()["anonymous"]["rate"] == "20/minute"
    assert Traffic.objects.filter(is_closed=True).count() in (1, 2)


@pytest.mark.parametrize(("seed", "clients"), [(1, 1500), (2, 3000), (3, 20_000)])
def test_it_is_within_a_step_of_replay(seed, clients, rule, tmp_path):
    chance, requests = random.Random(seed), []
    for client in range(clients):
        at, pace = chance.uniform(0, 600), chance.choice([0.3, 2, 10])
        for _ in range(min(400, int(chance.lognormvariate(0, 1.3)) + 1)):
            requests.append((int(at := at + chance.expovariate(1 / pace)), client))
    rule("1/minute")
    learn(requests)
    log = tmp_path / "log"
    with log.open("w") as file:
        for at, client in sorted(requests):
            time = datetime.fromtimestamp(1_700_000_000 + at, UTC).strftime("%d/%b/%Y:%H:%M:%S %z")
            file.write(f'{address(client)} - - [{time}] "GET /page/ HTTP/1.1" 200 2\n')
    exact = json.loads(command("replay", log, "--json"))["details"]["api"]["suggestion"]["rate"]
    learnt = suggested()["anonymous"]
    steps = [ROUND_AMOUNTS.index(parse_rate(rate).amount) for rate in (exact, learnt["rate"])]
    assert abs(steps[0] - steps[1]) <= 1
    assert learnt["clients"] == pytest.approx(clients, rel=0.07)
    sizes = (len(json.loads(row.peaks)["closed"]) for row in Traffic.objects.all())
    assert max(sizes) <= 2 * KEPT


def test_slow_and_steady_clients_count_among_many(rule):
    rule("1/hour")
    many = [(client % 1800, client) for client in range(20_000)] * 3
    learn(many + [(at, 10**5 + n) for n in range(200) for at in range(900, 1800, 60)])
    assert suggested()["anonymous"]["rate"] == "20/hour"


def test_a_worker_that_cannot_save_keeps_level_memory(rule):
    rule("1/second")
    active = runtime.up_to_date()
    learner, callers = Learning(active), [Caller(origin_of(address(n))) for n in range(50)]
    for second in range(1000):
        for caller in callers:
            learner.read([Event(second, (active.rulebook.rules["api"],), caller, NO_LIMITS, {})])
    [(*_, peaks)] = learner.take(is_last=True)["samples"]
    assert len(peaks["halves"]) <= 50 * 32


def test_filling_in_for_the_signed_in_leaves_other_tiers_as_they_are(rule, admin_client):
    Tier.objects.create(name="pro")
    rule("600/minute")
    url = f"/admin/ratelimit_app/rule/{Rule.objects.get().pk}/change/"
    page = admin_client.get(url, {"tier": "authenticated", "fill": "10/minute"})
    forms = page.context["inline_admin_formsets"][0].formset.forms
    assert [(form["tier"].value(), form["rate"].value()) for form in forms] == [
        ("", "600/minute"),
        ("authenticated", "10/minute"),
        ("pro", "600/minute"),
    ]


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_costs_units_and_statuses(mode, each_store, rule, client, admin_client):
    rule("1000/day", name="tokens", unit="tokens", paths=[], mode=mode)
    rule("100/hour", name="cost", paths=["/page/"], cost=30, key=["ip"], mode=mode)
    rule("9/minute", name="missing", key=["ip"], count=["404"], mode=mode)
    limiter = Limiter(rule="tokens")
    for number in range(100):
        limiter.spend(number, cost=900)
        limiter.settle(number, 150, reserved=900)
        for url in ("/page/", "/nowhere/", "/nowhere/"):
            client.get(url, REMOTE_ADDR=address(number))
    assert suggested("tokens")["authenticated"]["rate"] == "200/day"
    assert suggested("cost") == {"": {"clients": 100, "rate": "50/hour"}}
    assert suggested("missing")[""]["rate"] == "5/minute"


def test_the_command_names_what_is_wrong(rule):
    rule("5/minute", name="login", count="failed_logins")
    for name, message in (("logn", "Did you mean 'login'"), ("login", "failed logins")):
        with pytest.raises(CommandError, match=message):
            command("suggest", name)


@pytest.mark.parametrize(
    ("rows", "filled"),
    [
        ([{"tier": "anonymous", "rate": "99/minute", "burst": 2}], [("anonymous", "10/minute")]),
        ([{"tier": "anonymous", "rate": "unlimited"}], [("anonymous", "10/minute")]),
        (
            [{"rate": "99/minute"}, {"rate": "500/day"}],
            [
                ("", "99/minute"),
                ("", "500/day"),
                ("anonymous", "10/minute"),
                ("anonymous", "500/day"),
            ],
        ),
    ],
)
def test_a_click_fills_in_the_form_and_saves_nothing(rows, filled, rule, admin_client):
    rule(*rows)
    learn(bursts((150, 8), (1, 500)))
    url, before = f"/admin/ratelimit_app/rule/{Rule.objects.get().pk}/change/", command("export")
    page = admin_client.get(url).text
    assert f"?address={address(150)}" in page
    assert "?tier=anonymous&amp;fill=10%2Fminute" in page

    page = admin_client.get(url, {"tier": "anonymous", "fill": "10/minute"})
    forms = page.context["inline_admin_formsets"][0].formset.forms
    assert [(form["tier"].value(), form["rate"].value()) for form in forms] == filled
    assert not any(form["burst"].value() for form in forms)
    assert command("export") == before
    assert admin_client.get(url, {"tier": "<", "fill": "nonsense"}).status_code == 200


def test_a_quota_of_billions_is_charted_and_suggested(rule, admin_client):
    quota = {"rate": "50000000000/day", "algorithm": "fixed_window"}
    rule(quota, name="tokens", unit="tokens", paths=[])
    limiter = Limiter(rule="tokens")
    for number in range(100):
        limiter.spend(number, cost=3 * 10**9)
    assert suggested("tokens")["authenticated"]["rate"] == "5000000000/day"
    page = admin_client.get(f"/admin/ratelimit_app/rule/{Rule.objects.get().pk}/change/").text
    assert "≤5G" in page
