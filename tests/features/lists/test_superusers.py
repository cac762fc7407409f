"""The addresses that superusers sign in from."""

import time

from ratelimit_app.features.lists import superusers
from ratelimit_app.models import Marker


def sign_in(client, user):
    client.post("/admin/login/", {"username": user.username, "password": "password"})
    assert superusers.addresses() == ["127.0.0.1"]


def test_they_go_with_their_user(client, admin_user):
    sign_in(client, admin_user)
    admin_user.delete()
    assert superusers.addresses() == []


def test_they_go_when_the_session_has_ended(client, admin_user, settings, monkeypatch):
    sign_in(client, admin_user)
    later = time.time() + settings.SESSION_COOKIE_AGE + 1
    monkeypatch.setattr(time, "time", lambda: later)
    superusers.drop_expired()
    assert not Marker.objects.filter(value__contains="127.0.0.1").exists()
