"""The catalogues, and pages in other languages."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import django
import polib
import pytest

import ratelimit_app
from ratelimit_app.features.history import alerts
from ratelimit_app.models import Alert, Limit, Rule
from ratelimit_app.process import runtime
from tests.helpers import command, find, rule_form, statuses

PACKAGE = Path(ratelimit_app.__file__).parent
REFUSALS_ONLY = ["de", "es", "fr", "ja", "pt_BR"]
each_language = pytest.mark.parametrize("language", ["zh_Hans", *REFUSALS_ONLY])
ADMIN = "/admin/ratelimit_app/"


def catalogue(folder, language, suffix="po"):
    path = folder / "locale" / language / "LC_MESSAGES" / f"django.{suffix}"
    return polib.pofile(path) if suffix == "po" else polib.mofile(str(path))


def by_message(entries):
    return {
        (each.msgctxt, each.msgid, each.msgid_plural): each.msgstr or each.msgstr_plural
        for each in entries
    }


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """The messages that the code and the templates have now."""
    folder = tmp_path_factory.mktemp("marked") / "package"
    shutil.copytree(PACKAGE, folder, ignore=shutil.ignore_patterns("locale", "__pycache__"))
    (folder / "locale").mkdir()
    extract = [sys.executable, "-I", "-m", "django", "makemessages", "-l", "xx"]
    subprocess.run(extract, cwd=folder, env={"PATH": os.environ["PATH"]}, check=True)
    return catalogue(folder, "xx")


def is_on_refusal_page(entry):
    places = ("templates/ratelimit_app/", "frameworks/django/refusals.py")
    return any(place.startswith(places) for place, _ in entry.occurrences)


@each_language
def test_no_catalogue_is_stale(marked, language):
    """If this fails, run `make messages`, translate what is new, and run it again."""
    needed = filter(is_on_refusal_page, marked) if language in REFUSALS_ONLY else marked
    written = catalogue(PACKAGE, language)
    assert by_message(written.translated_entries()).keys() == by_message(needed).keys()
    assert by_message(catalogue(PACKAGE, language, "mo")) == by_message(written)
    subprocess.run(["msgfmt", "--check", "-o", os.devnull, written.fpath], check=True)


def test_no_message_is_inside_an_f_string():
    """Most releases of xgettext do not look there."""
    assert [path for path in PACKAGE.rglob("*.py") if "{_(" in path.read_text()] == []


@each_language
def test_djangos_own_translations_are_left_as_they_are(language):
    """An app's catalogue goes before Django's, for the whole site."""
    theirs = by_message(catalogue(Path(django.__file__).parent / "conf", language, "mo"))
    ours = by_message(catalogue(PACKAGE, language))
    assert {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]} == set()


@pytest.mark.parametrize(
    ("asked", "said", "text"),
    [
        ("de", "de", "Bitte versuchen Sie es in 60 Minuten erneut."),
        ("es", "es", "60 minutos"),
        ("fr", "fr", "dans 60 minutes"),
        ("ja", "ja", "60分後"),
        ("pt-br", "pt-br", "em 60 minutos"),
        ("zh-hans", "zh-hans", "请在 60 分钟后重试。"),
        ("it", "en", "Please try again in 60 minutes."),
    ],
)
def test_a_refusal_page_is_in_the_language_that_it_states(
    client, rule, settings, asked, said, text
):
    settings.LANGUAGES = [(asked, asked), ("en", "English")]
    rule("1/hour")
    headers = {"Accept-Language": asked}
    client.get("/page/")
    page = client.get("/page/", headers=headers | {"Accept": "text/html"}).text
    assert f'<html lang="{said}">' in page
    assert text in page
    assert client.get("/page/", headers=headers).json()["detail"] == "Try again in 3600 seconds."


@pytest.fixture
def in_chinese(settings):
    settings.LANGUAGES, settings.LANGUAGE_CODE = [("zh-hans", "Chinese")], "zh-hans"


def english_in(page):
    """Three English words in a row. Names and settings are shorter, or are set as code."""
    text = re.sub(r"(?s)<(script|code|pre|style|textarea)\b.*?</\1>|<[^>]*>", "|", page.text)
    return re.findall(r"\b[A-Za-z]+ [a-z]+ [a-z]+\b", text)


def test_the_admin_is_all_in_chinese(in_chinese, admin_client, client, rule, member):
    ada = member("ada", "pro")
    rule("1/day", {"concurrent": 3}, paths=["/api/**"], lockout=["1m", "1h"])
    rule(name="overload", shed_load=True)
    statuses(client, "/api/echo/", 3, headers=ada.headers)
    alerts.act_on(alerts.outage(""), runtime.current().config.alerts)
    lists = ("dashboard", "dashboard/address", "rule", "tier", "record", "alert", "usage")
    forms = ("rule", "tier", "accessentry")
    rule_page = f"{ADMIN}rule/{Rule.objects.first().pk}/change/"
    mistakes = rule_form({"rate": "9/x"}, {"burst": 1}, name="a b", paths="/a/*b", key="nobody")
    pages = [
        *(admin_client.get(f"{ADMIN}{each}/") for each in lists),
        *(admin_client.get(f"{ADMIN}{each}/add/") for each in forms),
        admin_client.get(rule_page),
        admin_client.get(f"{ADMIN}dashboard/", REMOTE_ADDR=""),
        admin_client.post(rule_page, mistakes),
        admin_client.post(rule_page, rule_form({"concurrent": 1}, edge="on", prefetch="on")),
        admin_client.post(
            f"{ADMIN}dashboard/explain/", {"method": "GET", "path": "/api/echo/", "user": "ada"}
        ),
        find(admin_client, "ada"),
    ]
    assert {page.status_code for page in pages} == {200}
    djangos_own = {"Change or view", "Select an option"}
    assert {found for page in pages for found in english_in(page)} <= djangos_own
    assert "Redis 发生故障，各规则" in pages[0].text


def test_logs_and_commands_stay_in_english(in_chinese, client, rule, caplog):
    rule("1/hour")
    assert command("explain", "GET", "/page/").startswith("Admitted")
    alerts.act_on(alerts.outage(""), runtime.current().config.alerts)
    assert Alert.objects.get().text.startswith("Redis failed")
    Limit.objects.update(rate="often")
    Rule.objects.get().save()
    client.get("/page/")
    assert "'often' is not a rate" in caplog.text
