"""What named lists do to requests, and how they reach each process."""

import random
from datetime import timedelta
from ipaddress import ip_address, ip_network

import pytest
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from ratelimit_app import wsgi
from ratelimit_app.features.address_lists import loading, table
from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.address_lists.publishing import SavedAddressLists
from ratelimit_app.features.lists.steps import Lists
from ratelimit_app.frameworks.edge import Descriptor, Edge
from ratelimit_app.models import AccessEntry, Tier
from ratelimit_app.process import runtime, snapshot
from ratelimit_app.process.publication import RULES, Part
from tests.features.logins.test_logins import WAYS, attempts
from tests.features.shedding.test_early import EARLY, SERVED, overload, send  # noqa: F401
from tests.helpers import NO, command, commands_sent, find, passed, publish, statuses

BOT, OTHER = "66.249.66.1", "203.0.113.9"
ROWS = [
    {"tier": "anonymous", "rate": "1/hour"},
    {"tier": "authenticated", "rate": "2/hour"},
    {"tier": "crawlers", "rate": "4/hour"},
]


@pytest.fixture
def crawlers(db):
    Tier.objects.create(name="crawlers", rank=1)
    return loading.load("google", ["66.249.64.0/19", "2001:4860::/32"], "tier", "crawlers")


def deciding(address):
    listing = runtime.up_to_date().feature(Lists).deciding(ip_address(address))
    return listing and (listing.name or listing.action)


def test_the_table_finds_what_a_plain_search_finds():
    chance = random.Random(1)

    def address():
        if chance.random() < 0.5:
            return ip_address(chance.getrandbits(9) << 23 | chance.getrandbits(1))
        return ip_address(1 << 127 | chance.getrandbits(8) << 119)

    def network():
        own = address()
        length = chance.choice([*range(11), own.max_prefixlen])
        return ip_network((own, length), strict=False)

    lists = [{network() for _ in range(60)} for _ in range(3)]
    packed = table.pack("\n".join([*map(str, each), "junk", "1.2.3.4/99"]) for each in lists)
    for own in (address() for _ in range(300)):
        plain = [(n.prefixlen, i) for i, each in enumerate(lists) for n in each if own in n]
        assert list(table.matches(packed, own)) == sorted(plain, reverse=True)
    assert not list(table.matches(table.pack([]), address()))


def test_lists_deny_and_allow_until_they_end(either_client, rule):
    rule("1/hour")
    loading.load("office", ["127.0.0.0/8"], "allow")
    assert passed(either_client, "/page/", 3) == 3
    loading.load("feed", ["127.0.0.1"], "deny")
    assert statuses(either_client, "/page/", 1) == [403]
    assert "on the list “feed”" in command("explain", "GET", "/page/", "--ip", "127.0.0.1")
    AddressList.objects.filter(name="feed").update(ends=timezone.now() - timedelta(days=4000))
    assert passed(either_client, "/page/", 3) == 3
    AddressList.objects.all().delete()
    assert passed(either_client, "/page/", 3) == 1


def test_precedence(crawlers):
    Tier.objects.create(name="partners", rank=5)
    network = ["66.249.64.0/19"]
    assert (deciding(BOT), deciding("2001:4860::1"), deciding(OTHER)) == ("google", "google", None)
    loading.load("wide", ["66.0.0.0/8"], "allow")
    assert deciding(BOT) == "google"
    loading.load("wide", ["66.0.0.0/8"], "deny")
    assert deciding(BOT) == "wide"
    loading.load("exception", ["66.249.0.0/16"], "allow")
    assert deciding(BOT) == "google"
    for name, *does in [("higher", "tier", "partners"), ("good", "allow"), ("bad", "deny")]:
        loading.load(name, network, *does)
        assert deciding(BOT) == name
    AccessEntry.objects.create(network=network[0], action="allow")
    assert deciding(BOT) == "allow"
    loading.load("narrow", [BOT], "deny")
    assert deciding(BOT) == "narrow"
    AddressList.objects.filter(name="narrow").update(action="junk", tier="partners")
    assert deciding(BOT) == "allow"


@pytest.mark.parametrize(("rows", "admitted"), [(ROWS, 4), (ROWS[:2], 1)])
def test_an_anonymous_caller_gets_the_tiers_rows_or_stays_anonymous(
    crawlers, client, admin_client, rule, member, rows, admitted
):
    rule(*rows, paths=["/api/**"])
    assert passed(client, "/api/echo/", 6, REMOTE_ADDR=BOT) == admitted
    assert passed(client, "/api/echo/", 6, REMOTE_ADDR=OTHER) == 1
    assert passed(client, "/api/echo/", 6, REMOTE_ADDR=BOT, headers=member("ada").headers) == 2
    told = command("explain", "GET", "/api/echo/", "--ip", BOT)
    assert told.startswith("Refused by api")
    assert "Tier: crawlers (given to its address by a list)" in told
    page = find(admin_client, BOT)
    assert page.context["tier"] == "crawlers"


def test_a_global_rule_for_anonymous_visitors_spares_the_tier(crawlers, client, rule):
    rule(ROWS[0], {"tier": "crawlers", "rate": "unlimited"}, key=["global"])
    assert passed(client, "/page/", 3, REMOTE_ADDR=OTHER) == 1
    assert passed(client, "/page/", 3, REMOTE_ADDR=BOT) == 3


def test_a_guard_uses_it_before_authentication_unless_the_tier_has_members(
    crawlers, client, rule, member
):
    rule("1/hour", ROWS[2], key=["ip"], count=["404"])
    assert passed(client, "/nowhere/", 6, REMOTE_ADDR=BOT) == 4
    assert passed(client, "/nowhere/", 6, REMOTE_ADDR=OTHER) == 1
    assert runtime.current().rulebook.rules["api"].acts_before_authentication
    client.force_login(member("ada", "crawlers"))
    runtime.current().snapshot.expire()  # The members' marker waits for a commit.
    assert passed(client, "/nowhere/", 6, REMOTE_ADDR="198.51.100.1") == 4


def test_the_tier_is_shed_after_anonymous_callers(crawlers, rule, send, overload):  # noqa: F811
    rule(name="overload", shed_load=True)
    overload()
    assert send().outcome == EARLY
    loading.load("google", ["127.0.0.1"], "tier", "crawlers")
    assert send().outcome == send(is_wrapped=False).outcome == SERVED


@pytest.mark.parametrize(("path", "options"), WAYS)
@pytest.mark.parametrize("by", ["entry", "list"])
def test_being_allowed_lifts_no_rule_for_an_account(either_client, rule, by, path, options):
    rule("3/hour", name="login", key=["ip", "field:username"], count="failed_logins")
    rule("1/hour", name="by-address", key=["ip"], count="failed_logins")
    rule("1/hour")
    if by == "entry":
        AccessEntry.objects.create(network="127.0.0.1", action="allow")
    else:
        loading.load("office", ["127.0.0.1"], "allow")
    guesses = [*["ada:guess"] * 4, "eve:guess"]
    assert attempts(either_client, *guesses, path=path, **options) == [1, 1, 1, 0, 1]


def test_an_allowed_user_cannot_guess_at_another_account(rule, member):
    fields = {"key": ["ip", "field:username"], "count": "failed_logins", "lockout": ["1h"]}
    rule("3/hour", name="login", **fields)
    AccessEntry.objects.create(user=(eve := member("eve")), action="allow")
    (client := Client()).force_login(eve)
    assert attempts(client, *["ada:guess"] * 4) == [1, 1, 1, 0]


@pytest.fixture
def wrapper(on_redis):
    def application(environ, start_response):
        start_response("200 OK", [])
        return []

    def get(address):
        seen, environ = [], {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "REMOTE_ADDR": address}
        wrapped.process.check_in()
        list(wrapped(environ, lambda status, *_: seen.append(int(status[:3]))))
        return seen[0]

    wrapped = wsgi.RateLimitMiddleware(application, on_redis.url, threads=False, timeout=5)
    yield get
    wrapped.process.close()


def test_the_wrapper_and_the_edge_follow_the_lists(on_redis, crawlers, rule, wrapper):
    rule(*ROWS)
    rule(*ROWS, name="edge", edge=True)
    loading.load("feed", [OTHER], "deny")
    publish()
    assert [wrapper(BOT) for _ in range(5)] == [200] * 4 + [NO]
    assert wrapper(OTHER) == 403
    edge = Edge(None, on_redis.url, threads=False, timeout=5)

    def ask(address):
        entries = {"path": "/", "method": "GET", "remote_address": address}
        return edge.process.engine.drive(edge.decide([Descriptor(entries, 1)]))

    assert [ask(BOT).allowed for _ in range(5)] == [True] * 4 + [False]
    assert ask(OTHER).status == 403
    edge.process.close()


def test_an_entry_or_a_new_process_moves_no_list(on_redis, crawlers, wrapper):
    publish()
    assert wrapper(OTHER) == 200
    AccessEntry.objects.create(network=OTHER)
    with CaptureQueriesContext(connection) as queries:
        with commands_sent(on_redis) as commands:
            runtime.current().snapshot.expire()
            publish()
            assert wrapper(OTHER) == 403
        runtime.reset()
        assert deciding(BOT) == "google"
    assert not [query for query in queries if '"networks"' in query["sql"]]
    assert {words[0] for words in commands if "address-lists" in str(words[1:2])} == {"GETRANGE"}


def test_a_list_outlasts_an_old_keeper_and_an_eviction(on_redis, wrapper, db):
    loading.load("feed", [OTHER], "deny")
    publish()
    site = runtime.current()
    on_redis.client.delete(*on_redis.client.keys("*address-lists"))
    assert wrapper(OTHER) == 200
    site.feature(SavedAddressLists).check()
    assert wrapper(OTHER) == 403

    published = site.exchange.published()
    assert published.keys() == {"rules", "settings", "callers", "access", "overrides"}  # As in 0.3.
    assert site.exchange.publish({**site.publication, RULES: Part.of(snapshot._rules())}, published)
    assert wrapper(OTHER) == 403


def test_a_command_that_publishes_as_it_ends_shares_the_networks(
    on_redis, wrapper, db, monkeypatch
):
    loading.load("feed", [OTHER], "deny")
    ending = runtime.current()
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "_runtime", None)
        ending.keeper.publish()
    assert wrapper(OTHER) == 403
