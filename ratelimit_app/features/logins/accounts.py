"""Which account a login is about."""

import re
from contextlib import suppress
from itertools import groupby
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.db import Error
from django.db.models import Q

from ratelimit_app.callers import allauth
from ratelimit_app.rules.keys import field_text

_ALSO_FOLD_TO = {"s": "ßẞ", "\N{GREEK SMALL LETTER SIGMA}": "\N{GREEK SMALL LETTER FINAL SIGMA}"}


def only_account_named(name: str) -> Any:
    """The primary key of the account with this username or e-mail address. None unless just one.

    Counters ignore case, so `ADA` must not be able to clear the guesses at `ada`.
    """
    model = get_user_model()
    fields = {field.name for field in model._meta.fields}
    own = fields & {model.USERNAME_FIELD, model.get_email_field_name()}
    places = [(model._default_manager.all(), "pk", field) for field in own]
    if (addresses := allauth.email_addresses()) is not None:
        places.append((addresses, "user", "email"))
    with suppress(Error, ValueError):  # A name may hold a character that the database refuses.
        accounts = {
            pk
            for rows, key, field in places
            for pk, spelt in rows.filter(_spelt_like(field, name)).values_list(key, field)
            if field_text(spelt) == name
        }
        return accounts.pop() if len(accounts) == 1 else None
    return None


def owner_of_issued_token(data: object) -> Any:
    """The user whom a DRF response gives a token or a JWT, if any. Such views send no signal."""
    if not isinstance(data, dict):
        return None
    key = data.get("token") or data.get("key")
    if isinstance(key, str) and apps.is_installed("rest_framework.authtoken"):
        tokens = apps.get_model("authtoken", "Token").objects.select_related("user")
        if token := tokens.filter(key=key).first():
            return token.user
    if "access" in data:
        with suppress(Exception):  # simplejwt is not installed, or does not accept it.
            from rest_framework_simplejwt.authentication import JWTAuthentication

            reader = JWTAuthentication()
            return reader.get_user(reader.get_validated_token(data["access"]))
    return None


def _spelt_like(field: str, folded: str) -> Q:
    """A filter for the names that may equal this one when case is ignored.

    Databases ignore case in little more than ASCII, and none takes `ß` for `ss`.
    """
    if folded.isascii() and "ss" not in folded:
        return Q(**{f"{field}__iexact": folded})
    pattern = ""
    for letter, run in groupby(folded):
        forms = {letter, letter.upper(), letter.lower(), *_ALSO_FOLD_TO.get(letter, "")}
        pattern += f"({'|'.join(map(re.escape, sorted(forms)))}){{1,{min(len([*run]), 255)}}}"
    return Q(**{f"{field}__regex": f"^{pattern}$"})
