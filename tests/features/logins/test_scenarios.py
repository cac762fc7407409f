"""The preset "Protect login" against guessers on many networks, and beside people in a crowd."""

import random

import pytest
from django.contrib.auth import authenticate, login
from django.contrib.auth.views import LoginView
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from django.views import View

from ratelimit_app.features.logins.browsers import COOKIE
from ratelimit_app.models import Alert, Record, Rule
from ratelimit_app.process import runtime
from tests.helpers import NO, OK, act, command, decisions_in, find, save_preset
from tests.site import urls

IN = 302


def check_password(request):
    name = request.POST["username"]
    user = authenticate(request, username=name.split("@")[0], password=request.POST["password"])
    if user:
        login(request, user)
    return HttpResponse(status=IN if user else OK)


class SlowLogin(View):
    """Runs the next of `meanwhile` before it answers, so that all of those are in flight."""

    meanwhile = []

    def post(self, request):
        if self.meanwhile:
            self.meanwhile.pop(0)()
        return check_password(request)


def mount(settings, *routes):
    settings.ROOT_URLCONF = type("URLconf", (), {"urlpatterns": [*routes, *urls.urlpatterns]})


@pytest.fixture(autouse=True)
def _site(on_redis, member, admin_client, settings):
    member("ada"), member("eve")
    mount(settings, path("either/", check_password, name="login"))
    save_preset(admin_client, "login")


def sign_in(browser, name="ada", password="right", at="/login/", **options):
    return browser.post(at, {"username": name, "password": password}, **options).status_code


def checked(guesses, name="ada", at="/login/", browser=None, seed=0):
    """How many guesses from 40 networks reach the view."""
    networks = [f"198.{51 + seed}.{n % 40}.7" for n in range(guesses)]
    random.Random(seed).shuffle(networks)
    answers = [sign_in(browser or Client(), name, "x", at, REMOTE_ADDR=each) for each in networks]
    return guesses - answers.count(NO)


def known(*names, **options):
    browser = Client()
    assert all(sign_in(browser, name, **options) in (OK, IN) for name in names)
    return browser


def lockouts():
    runtime.catch_up()
    return Record.objects.filter(event="locked_out").count()


def alerts():
    runtime.catch_up()
    for feature in runtime.current().features:
        feature.check()
    return list(Alert.objects.values_list("text", flat=True))


def test_guesses_from_many_networks_are_bounded_and_the_owner_gets_in(clock):
    owner = known("ada")
    assert checked(200) == 30
    (alert,) = alerts()
    assert "Passwords are being guessed: rule login-by-account" in alert
    assert [sign_in(Client()), sign_in(owner, " ADA", "typo"), sign_in(owner)] == [NO, OK, IN]
    assert checked(3, seed=1) == 0
    clock.sleep(3600)
    assert checked(40, seed=2) == 30


def test_a_login_from_a_new_device_gives_guessers_no_new_allowance():
    assert (checked(20), sign_in(Client()), checked(20, seed=1)) == (20, IN, 10)


@pytest.mark.parametrize("at", ["/api/token/", "/api/jwt/"])
def test_a_token_view_makes_a_browser_known(at):
    owner = known("ada", at=at)
    assert (checked(31, at=at), sign_in(Client(), at=at), sign_in(owner, at=at)) == (30, NO, OK)


def test_a_login_on_a_route_without_rules_makes_a_browser_known(settings, either_client):
    mount(settings, path("second-step/", check_password))
    assert sign_in(either_client, at="/second-step/") == IN
    assert (checked(31), sign_in(either_client)) == (30, IN)


def test_one_browser_is_known_for_several_accounts_by_either_name():
    shared, names = known("ada", "eve"), ["ada@example.com", "eve"]
    assert [checked(31, name, "/either/") for name in names] == [30, 30]
    assert [sign_in(shared, name, at="/either/") for name in names] == [IN, IN]
    assert not any(name in shared.cookies[COOKIE].value for name in ("ada@", "eve"))


@pytest.mark.parametrize("password", ["", "x"])
def test_no_cookie_comes_without_a_login(client, password):
    for at in ("/login/", "/api/token/", "/api/jwt/"):
        sign_in(client, password=password, at=at)
    assert COOKIE not in client.cookies


def test_a_cookie_is_useless_for_another_account(django_user_model):
    django_user_model.objects.filter(username="eve").update(email="ada")
    eves, spliced, junk = known("eve"), Client(), Client()
    spliced.cookies[COOKIE] = "a" * 20 + known("ada").cookies[COOKIE].value[20:]
    junk.cookies[COOKIE] = "é.." * 500
    assert checked(31) == 30
    assert [sign_in(browser) for browser in (eves, spliced, junk)] == [NO] * 3
    django_user_model.objects.filter(username="eve").update(email="")
    assert sign_in(eves) == NO


def test_a_known_name_is_no_cover_for_another_in_the_same_body():
    eves = known("eve")
    assert checked(31) == 30
    assert sign_in(eves, ["eve", "ada"]) == NO


def test_a_browser_stays_known_while_the_secret_key_is_rotated(settings):
    owner = known("ada")
    settings.SECRET_KEY_FALLBACKS, settings.SECRET_KEY = [settings.SECRET_KEY], "new"
    assert (checked(31), sign_in(owner)) == (30, IN)


def test_a_stolen_cookie_is_limited_too_and_support_can_free_it(admin_client):
    stolen = known("ada")
    assert (checked(32, browser=stolen), sign_in(Client()), sign_in(stolen)) == (30, IN, NO)
    page = find(admin_client, "ada")
    assert "ada, in a known browser" in page.text
    act(admin_client, page, "reset")
    assert sign_in(stolen) == IN


@pytest.mark.parametrize("name", ["ada", "ada@example.com"])
def test_a_reset_lets_a_new_device_in(name):
    assert checked(30, name, "/either/") == 30
    command("reset", "--user", "ada")
    assert sign_in(Client(), name, at="/either/") == IN


def test_without_the_rule_there_is_no_cookie():
    Rule.objects.filter(known_browsers=True).delete()
    assert COOKIE not in known("ada").cookies


@pytest.fixture
def together(settings):
    """Start each login while all the earlier ones are in flight, and return the responses."""
    mount(settings, path("login/", SlowLogin.as_view()))

    def run(*passwords):
        responses = []

        def attempt(password):
            data = {"username": "ada", "password": password}
            responses.append(Client().post("/login/", data, headers={"Accept": "text/html"}))

        SlowLogin.meanwhile = [lambda each=each: attempt(each) for each in passwords[1:]]
        attempt(passwords[0])
        return responses[::-1]

    return run


def test_a_login_that_finds_no_room_in_two_seconds_is_not_accused(together, clock):
    start = clock.time()
    *early, last = together(*["right"] * 6)
    assert [response.status_code for response in early] == [IN] * 5
    assert (last.status_code, last["Retry-After"], clock.time() - start) == (NO, "1", 2)
    assert "password" not in last.text
    assert (sign_in(Client()), alerts()) == (IN, [])


def test_a_typo_in_a_crowd_locks_nobody_out(together):
    assert [r.status_code for r in together(*["right"] * 4, "typo")] == [IN] * 4 + [OK]
    assert sign_in(Client()) == IN
    assert lockouts() == 0


def test_parallel_guesses_stay_within_the_limit_and_the_last_starts_the_lockout(together, clock):
    assert [r.status_code for r in together(*["x"] * 6)] == [OK] * 5 + [NO]
    start, (refusal,) = clock.time(), together("right")
    assert ("Too many wrong passwords" in refusal.text, clock.time()) == (True, start)
    assert lockouts() == 1


def test_calls_to_redis(on_redis):
    """Two spends, and then one pipeline: their refunds, or two releases and two looks."""
    assert decisions_in(on_redis, lambda: sign_in(Client())) == 4
    assert decisions_in(on_redis, lambda: sign_in(Client(), password="x")) == 6


def test_explain_shows_only_the_limits():
    said = command("explain", "POST", "/login/", "--ip", "192.0.2.1")
    assert ("50/hour" in said, "30 seconds" in said) == (True, False)


def test_the_preset_reads_the_view_that_serves_a_path(admin_client, settings):
    Rule.objects.all().delete()
    mount(settings, path("admin/login/", LoginView.as_view(prefix="own")))
    save_preset(admin_client, "login")
    assert Rule.objects.get(key=["ip", "field:own-username"]).paths == ["/admin/login/"]
    assert "/admin/login/" not in Rule.objects.get(key=["ip", "field:username"]).paths
    assert admin_client.get("/admin/ratelimit_app/rule/").context["notices"] == []


def test_the_preset_covers_a_route_on_which_a_login_has_failed(admin_client, settings):
    mount(settings, path("door/", check_password))
    assert checked(1, at="/door/") == 1
    Rule.objects.all().delete()
    runtime.catch_up()
    save_preset(admin_client, "login")
    assert checked(40, at="/door/") == 30
