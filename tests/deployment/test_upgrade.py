"""A site that ran an earlier release upgrades. That release's code comes from the git history."""

import json
import os
from itertools import count

import pytest

from tests.deployment.audit import BY_HEADER, PATH, billed
from tests.deployment.edge import Service
from tests.deployment.responses import limits_seen, tally
from tests.deployment.sites import REPOSITORY, Site, redis_caches, rule, run, sqlite_databases
from tests.deployment.test_services import Flask
from tests.deployment.web_servers import Gunicorn
from tests.servers import PostgresServer, wait_until

MIGRATIONS = {"952bc26": 1, "df11e13": 6}  # By the commits of 0.1.1 and 0.2.0.
ORDERS = "/limited/orders/"
RULES = [
    rule("5/month", by_tier={"pro": "20/month"}, paths=[ORDERS]),
    rule("4/day", name="by-address", paths=["/limited/sync/"], key=["ip"], lockout=["1h"]),
    rule("1/hour", name="trial", mode="shadow", exclude=["/limited/sync/"], methods=["GET"]),
    rule(
        "5/15m", name="login", paths=["/in/"], key=["ip", "field:username"], count="failed_logins"
    ),
]
PEOPLE = """
    from datetime import timedelta
    from django.utils import timezone
    from ratelimit_app.core.callers import user_client

    ada, bob, eve = (User.objects.get(username=name) for name in ("ada", "bob", "eve"))
    Tier.objects.get().users.add(ada)
    AccessEntry.objects.create(user=eve, note="fraud")
    AccessEntry.objects.create(network="127.0.0.9/32")
    AccessEntry.objects.create(network="127.0.0.8/32", action="allow")
    for n in range(30):
        AccessEntry.objects.create(network=f"127.0.9.{n}", note="feed")
    clients, ends = [user_client(str(bob.pk))], timezone.now() + timedelta(days=1)
    Override.objects.create(who="bob", user=bob, clients=clients, multiplier=2, ends=ends)
"""
THIRD_RELEASE = "ed70c8d"
TOP_UP_AND_PASTE = """
    from ratelimit_app import api
    from ratelimit_app.features.lists.listing import entries_for

    api.grant(User.objects.create(pk=1), "api", 20, id="evt_1")
    pasted = entries_for("deny", ["127.0.9.1", "127.0.9.2"], None, "feed", None)
    AccessEntry.objects.bulk_create(pasted)
"""
BLOCKED = "print(*sorted({r.who for r in Record.objects.filter(event='blocked')}))"


class SiteOnOldRelease(Site):
    @property
    def environment(self):
        return super().environment | {
            "PYTHONPATH": f"{self.folder / 'old'}{os.pathsep}{REPOSITORY}"
        }


@pytest.fixture(params=["sqlite", "postgresql"])
def databases(request, tmp_path):
    if request.param == "sqlite":
        yield sqlite_databases(tmp_path / "db.sqlite3")
    else:
        with PostgresServer() as server:
            yield {"default": server.database}


def old_and_new(release, tmp_path, **settings):
    """One site, as it runs on that release and on this one."""
    archive = tmp_path / "old.tar"
    run(
        "git",
        "archive",
        "--prefix=old/",
        "-o",
        archive,
        release,
        "ratelimit_app",
        cwd=REPOSITORY,
    )
    run("tar", "xf", archive, cwd=tmp_path)
    return SiteOnOldRelease(tmp_path, **settings), Site(tmp_path, **settings)


@pytest.mark.parametrize("release", MIGRATIONS)
def test_nothing_is_lost(tmp_path, databases, site_redis, release):
    settings = {"DATABASES": databases, "CACHES": redis_caches(site_redis.url)}
    old, new = old_and_new(release, tmp_path, **settings)
    assert old.manage("migrate").count("Applying ratelimit_app.") == MIGRATIONS[release]
    old.import_rules(*RULES, tiers=[{"name": "pro", "groups": ["paying"], "rank": 3}])

    def admitted(server, times, name=None, address=None):
        client = server.client(address, headers=tokens.get(name))
        return tally(client.get(ORDERS if name else "/limited/sync/") for _ in range(times))[200]

    with Gunicorn(old) as server:
        sign_up = (
            server.client().get(f"/sign-up/{name}/") for name in ("ada", "bob", "eve", "joe")
        )
        tokens = {
            each.url.path.split("/")[2]: {"Authorization": f"Token {each.json()['token']}"}
            for each in sign_up
        }
        server.stop()
    old.shell(PEOPLE)
    with Gunicorn(old) as server:
        assert [admitted(server, 7, name) for name in tokens] == [7, 7, 0, 5]
        assert admitted(server, 5, address="127.0.0.2") == 4
        server.stop()
    exported, blocked = old.manage("ratelimit", "export"), old.manage("shell", "-v0", "-c", BLOCKED)
    counted = json.loads(old.manage("ratelimit", "stats", "--json"))
    assert "joe" in blocked
    assert counted["rules"]["api"]["allowed"] == 19

    old_service = Service(old)
    old_service.environment["PYTHONPATH"] = old.environment["PYTHONPATH"]
    with Flask(old_service) as wrapper:
        assert admitted(wrapper, 1, address="127.0.0.3") == 1
        new.manage("migrate")
        assert new.manage("ratelimit", "export") == exported
        assert json.loads(new.manage("ratelimit", "stats", "--json")) == counted
        assert new.manage("shell", "-v0", "-c", BLOCKED) == blocked
        new.shell("assert AddressList.objects.get(name='feed').size == 30")
        (file := tmp_path / "exported.toml").write_text(exported)
        assert "Nothing to change." in new.manage("ratelimit", "import", "--prune", str(file))

        with Gunicorn(new) as server:
            assert [admitted(server, 20, name) for name in tokens] == [13, 3, 0, 0]
            addresses = ("127.0.0.2", "127.0.0.8", "127.0.0.9", "127.0.9.9")
            assert [admitted(server, 6, address=each) for each in addresses] == [0, 6, 0, 0]

            # The old wrapper keeps its last rules, and shares the site's counters.
            new.import_rules(RULES[1] | {"limits": [{"rate": "6/day"}]})
            new_clients = (server.client(f"127.0.{n // 250 + 1}.{n % 250 + 1}") for n in count())
            wait_until(lambda: limits_seen([next(new_clients)]) == ["6"])
            assert admitted(server, 1, address="127.0.0.3") == 1
            assert admitted(wrapper, 5, address="127.0.0.3") == 2
            if release != "952bc26":
                wait_until(lambda: "newer release" in wrapper.output())


def test_a_top_up_and_a_paste_outlast_a_rolling_upgrade(tmp_path, databases, site_redis):
    def admitted(server, times, user="1"):
        return tally(server.flood(PATH, times, 2, headers={"X-User": user})).get(200, 0)

    settings = {"DATABASES": databases, "CACHES": redis_caches(site_redis.url)}
    old, new = old_and_new(THIRD_RELEASE, tmp_path, RATELIMIT=BY_HEADER, **settings)
    old.manage("migrate")
    old.import_rules(rule("5/month"))
    SiteOnOldRelease(tmp_path, **settings).shell(TOP_UP_AND_PASTE)
    with Gunicorn(old) as old_server:
        assert admitted(old_server, 12) == 12
        wait_until(lambda: billed(old) == {"1": 12})
        new.manage("migrate")
        with Gunicorn(new) as server:
            # Each release has its own keeper.
            assert admitted(server, 7, user="2") == 5
            wait_until(lambda: billed(old) == {"1": 12, "2": 5})
            old_server.stop()
            assert admitted(server, 20) == 13
            assert server.client("127.0.9.2").get(PATH).status_code == 403
            wait_until(lambda: billed(new) == {"1": 25, "2": 5})
        assert "Traceback" not in server.output() + old_server.output()
    Site(tmp_path, **settings).shell("""
        from ratelimit_app import api
        assert not api.grant(1, "api", 20, id="evt_1")
        assert (Grant.objects.get().used, Override.objects.count()) == (20, 0)
        assert AddressList.objects.get(name="feed").size == 2
    """)


@pytest.mark.parametrize(("first", "scans"), [("team", True), ("Teams", False)])
def test_only_a_kind_that_was_a_function_is_moved(site, site_redis, first, scans):
    def with_key(name):
        return site.but(RATELIMIT={"KEYS": {"team": f"tests.deployment.site.plans.{name}"}})

    def admitted(name, times):
        with Gunicorn(with_key(name)) as server:
            answers = tally(server.client().get("/limited/sync/?name=red") for _ in range(times))
            server.stop()
        return answers[200]

    def has_scanned():
        return "cmdstat_scan" in site_redis.client.info("commandstats")

    limits = [{"tier": tier, "rate": "5/week"} for tier in ("anonymous", "authenticated")]
    with_key(first).import_rules(rule("5/week", key=["team"], limits=limits))
    site.shell("from django.contrib.auth.models import Group; Group.objects.create(name='red')")
    assert admitted(first, 3) == 3
    assert not has_scanned()
    assert admitted("Teams", 3) == 2
    assert has_scanned() == scans
