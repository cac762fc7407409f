"""A scraper on many addresses, against the preset "Challenge crowds"."""

import random
from collections import Counter

import pytest
from django.contrib.syndication.views import Feed
from django.urls import path

from ratelimit_app.admin.presets import PRESETS
from ratelimit_app.features.challenge.preset import SEARCH_ENGINES, crowds_preset
from ratelimit_app.models import Rule, Tier
from ratelimit_app.process import runtime
from tests.features.challenge.browser import HTML, puzzle_in, solve
from tests.helpers import NO, OK, command, decisions_in, keep_rules_for_threads, save_preset

SCRAPERS = [f"100.{64 + number // 250}.{number % 250}.7" for number in range(1500)]
GOOGLEBOT = "66.249.66.1"
BURST, EACH_SECOND = 200, 20
sync_only = pytest.mark.parametrize("either_client", ["sync"], indirect=True)


@pytest.fixture
def saved(visit, admin_client, monkeypatch, tmp_path):
    Tier.objects.create(name=SEARCH_ENGINES)
    monkeypatch.setitem(PRESETS, "crowds", crowds_preset)
    save_preset(admin_client, "crowds")
    (tmp_path / "google.json").write_text('{"prefixes": [{"ipv4Prefix": "66.249.66.0/27"}]}')
    command("list", "googlebot", tmp_path / "google.json", "--tier", SEARCH_ENGINES)


@pytest.fixture
def enforced(saved, visit):
    Rule.objects.update(mode="enforce")
    visit(path="/robots.txt")
    keep_rules_for_threads()


@pytest.fixture
def crowded(enforced, visit):
    assert {visit(address).status_code for address in SCRAPERS[:BURST]} == {OK}


@sync_only
def test_as_saved_it_refuses_nobody(saved, visit):
    assert {visit(address).status_code for address in SCRAPERS[: BURST + 10]} == {OK}


def test_the_scraper_gets_the_shared_rate_and_people_and_googlebot_are_served(
    enforced, visit, clock
):
    people = [f"203.0.113.{number % 5}#{number}" for number in range(25)]
    arrivals = [*SCRAPERS, *people * 4, *[GOOGLEBOT] * 50]
    random.Random(1).shuffle(arrivals)
    held, challenges, scraped, seconds = {}, Counter(), 0, 10
    for who in arrivals:
        clock.sleep(seconds / len(arrivals))
        address = who.partition("#")[0]
        page = visit(address, held.get(who))
        if who in people and page.status_code == NO:
            challenges[who] += 1
            held[who] = solve(page)
            page = visit(address, held[who])
        if who in people or who == GOOGLEBOT:
            assert page.status_code == OK
        else:
            scraped += page.status_code == OK
    assert BURST < scraped <= BURST + EACH_SECOND * seconds
    assert set(challenges.values()) == {1}


@sync_only
def test_solving_puzzles_buys_one_address_only_so_much(crowded, visit):
    passes = [solve(visit()) for _ in range(7)]
    pages = [visit(held=held) for held in passes for _ in range(90)]
    assert sum(page.status_code == OK for page in pages) == 600
    assert puzzle_in(pages[-1]) == {}


@sync_only
def test_users_posts_and_files_are_not_under_the_shared_rate(crowded, visit, client, member):
    assert visit().status_code == NO
    assert visit(method="post").status_code == OK
    for each in ("/robots.txt", "/static/a.css", "/.well-known/security.txt", "/feed/"):
        assert visit(path=each).status_code != NO
    client.force_login(member("ada"))
    assert client.get("/page/", headers=HTML).status_code == OK


@pytest.mark.parametrize("held", [None, f"9999999999.{'0' * 16}.{'0' * 32}.1"])
@sync_only
def test_a_flood_costs_no_sql_and_no_redis_while_its_refusal_is_cached(
    crowded, visit, on_redis, django_assert_num_queries, held
):
    def flood():
        assert all(puzzle_in(visit(address, held)) for address in SCRAPERS[-50:])

    visit()
    with django_assert_num_queries(0):
        assert decisions_in(on_redis, flood) == 0


@sync_only
def test_busy_calm_pages_mostly_skip_redis(enforced, visit, on_redis):
    runtime.current().engine.prefetcher.may_take = lambda: True  # Off in a site's tests.
    assert decisions_in(on_redis, lambda: [visit(address) for address in SCRAPERS[:100]]) == 23


def test_the_sites_feeds_are_left_out(settings):
    settings.ROOT_URLCONF = type("URLs", (), {"urlpatterns": [path("news/<tag>/latest/", Feed())]})
    assert "/news/*/latest/" in crowds_preset()[0]["exclude"]
