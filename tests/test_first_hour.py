"""Runs the tutorial. `deployment/test_wheel.py` runs its settings, in a new project."""

import re
import shlex

import polib
from django.contrib.auth.models import User
from django.urls import path
from rest_framework.authtoken.models import Token

from tests.docs import DOCS, block
from tests.helpers import NO, command, passed
from tests.site.views import Echo

PAGE = "first-hour.md"


def run_commands_of(step):
    """Each prints what the page shows, where … stands for the rest."""
    _, *commands = re.split(r"(?m)^\$ manage.py ratelimit ", block(step, "console", PAGE))
    for typed, _, shown in (each.partition("\n") for each in commands):
        start, is_cut, _ = shown.partition("…")
        printed = command(*shlex.split(typed))
        assert (printed[: len(start)] if is_cut else printed) == start


def headers_of(name):
    token = Token.objects.create(user=User.objects.create(username=name))
    return {"Authorization": f"Token {token.key}"}


def test_the_tutorial(db, on_redis, client, clock, tmp_path, monkeypatch, settings):
    orders = path("api/orders/", Echo.as_view())
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": [orders]})
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "rules.toml").write_text(block("4. ", "toml", PAGE))
    run_commands_of("4. ")

    ada = headers_of("ada")
    assert passed(client, "/api/orders/", 300, headers=ada) == 300
    for number in range(120):
        passed(client, "/api/orders/", 14 if number < 10 else 2, headers=headers_of(f"u{number}"))
    run_commands_of("5. ")
    run_commands_of("6. ")

    file.write_text(block("7. ", "toml", PAGE))
    command("import", file)
    clock.sleep(60)
    assert passed(client, "/api/orders/", 25, headers=ada) == 20
    run_commands_of("If a customer")
    assert client.get("/api/orders/", headers=ada).status_code != NO


def test_the_tutorial_names_what_the_admin_shows():
    package = DOCS.parent / "ratelimit_app"
    catalogue = polib.pofile(package / "locale/zh_Hans/LC_MESSAGES/django.po")
    shown = {re.sub(r" %.*", "", entry.msgid) for entry in catalogue}
    named = re.findall(r"\*\*(.+?)\*\*", (DOCS / PAGE).read_text())
    assert {label for each in named for label in each.split(" → ")} <= shown
