"""Edits reach every worker in time. They are made in a process that serves no requests."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deployment.responses import limits_seen, statuses
from tests.deployment.sites import rule, sleep_until
from tests.deployment.web_servers import Gunicorn, Runserver, Uvicorn


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn, Runserver])
def test_every_worker_follows_a_save_and_a_bulk_update_within_a_second(site, server_class):
    site.import_rules(rule("100/hour"))
    with server_class(site) as server:
        workers = server.client_per_worker()
        assert set(limits_seen(workers)) == {"100"}

        committed = site.shell("""
            limit = Limit.objects.get()
            limit.rate = "200/hour"
            limit.save()
        """)
        sleep_until(committed + 1)
        assert set(limits_seen(workers)) == {"200"}

        committed = site.shell("Limit.objects.update(rate='300/hour')")
        sleep_until(committed + 1)
        assert set(limits_seen(workers)) == {"300"}

        committed = site.shell("Rule.objects.update(mode='off')")
        sleep_until(committed + 1)
        assert set(limits_seen(workers)) == {None}


def test_no_worker_ever_follows_a_save_that_is_rolled_back(site):
    site.import_rules(rule("100000/hour"))
    with Gunicorn(site) as server, ThreadPoolExecutor() as pool:
        workers = server.client_per_worker()
        editing = pool.submit(
            site.shell,
            """
            import time
            from django.db import transaction

            with transaction.atomic():
                limit = Limit.objects.get()
                limit.rate = "200000/hour"
                limit.save()
                time.sleep(1.2)
                transaction.set_rollback(True)
            """,
        )
        seen = set()
        while not editing.done():
            seen.update(limits_seen(workers))
        sleep_until(editing.result() + 1)
        seen.update(limits_seen(workers))

    assert seen == {"100000"}


def test_raising_a_limit_frees_the_difference_and_no_more(site):
    site.import_rules(rule("2/hour"))
    with Gunicorn(site) as server:
        workers = server.client_per_worker()
        assert statuses(each.get("/limited/sync/") for each in workers * 2) == [200, 200, 429, 429]

        sleep_until(site.shell("Limit.objects.update(rate='5/hour')") + 1)
        assert statuses(each.get("/limited/sync/") for each in workers * 2) == [200, 200, 200, 429]


@pytest.mark.parametrize("server_class", [Gunicorn, Uvicorn])
def test_a_change_of_tier_shows_on_every_worker_within_two_seconds(site, server_class):
    site.import_rules(
        rule("100/hour", by_tier={"pro": "500/hour"}), tiers=[{"name": "pro", "groups": ["paying"]}]
    )
    with server_class(site) as server:
        workers = server.client_per_worker(cookies=server.client().get("/sign-up/ann/").cookies)
        assert set(limits_seen(workers)) == {"100"}

        committed = site.shell("User.objects.get().groups.add(Group.objects.get(name='paying'))")
        sleep_until(committed + 2)
        assert set(limits_seen(workers)) == {"500"}

        committed = site.shell("User.objects.get().groups.clear()")
        sleep_until(committed + 2)
        assert set(limits_seen(workers)) == {"100"}
