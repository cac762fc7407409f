"""What a request costs in calls, and what compiled routes cost in memory."""

import gc
import json
import subprocess
import sys

import pytest

from ratelimit_app.frameworks.django.target import Target
from ratelimit_app.process import runtime
from ratelimit_app.request import route
from tests.helpers import NO

BUDGETS = {"by address": 100, "token user": 140, "no rule": 15, "refused": 80}


@pytest.fixture(scope="module")
def added_calls(tmp_path_factory):
    command = [sys.executable, "-m", "tests.request.count_calls", tmp_path_factory.mktemp("site")]
    return json.loads(subprocess.check_output(command, timeout=120))


@pytest.mark.parametrize("case", BUDGETS)
def test_python_calls_added_to_a_request(added_calls, case):
    assert 0 < added_calls[case] <= BUDGETS[case]


def alive():
    """How many routes and targets the rulebook in force has. Earlier tests may have left others."""
    gc.collect()
    objects, routes = gc.get_objects(), runtime.current().engine.routes
    return (
        sum(type(each) is route.Route and each.rulebook is routes.rulebook for each in objects),
        sum(type(each) is Target and each.routes is routes for each in objects),
    )


def test_invented_paths_and_methods_compile_nothing_new(client, rule, monkeypatch):
    monkeypatch.setattr(route, "_MAX_PATHS", 20)
    rule("0/hour", key=["ip"])
    rule("9/hour", name="pages", views=["user"])
    # In a site's tests, paths are forgotten before each request.
    monkeypatch.setattr(runtime.up_to_date(), "get_ready", lambda: None)

    def invent(numbers):
        for n in numbers:
            for method, url in (("GET", f"/users/{n}/"), ("GET", f"/{n}"), (f"M{n}", "/page/")):
                assert client.generic(method, url).status_code == NO
        return alive()

    first = invent(range(30))
    assert all(first)
    assert invent(range(30, 130)) == first
    paths = runtime.current().engine.routes.by_path
    assert len(paths) == 20
    paths.clear()
    assert client.get("/" + "long" * 100).status_code == NO
    assert not paths
