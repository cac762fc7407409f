"""Whether a name that was typed into a login form belongs to one account alone."""

import re
from contextlib import suppress
from itertools import groupby
from typing import Any

from django.contrib.auth import get_user_model
from django.db import Error
from django.db.models import Q

from ratelimit_app.callers import allauth
from ratelimit_app.rules.keys import field_text

_ALSO_FOLD_TO = {"s": "ßẞ", "\N{GREEK SMALL LETTER SIGMA}": "\N{GREEK SMALL LETTER FINAL SIGMA}"}


def is_only_account_named(user: Any, name: str) -> bool:
    """Whether this username or e-mail address is the user's, and nobody else's.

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
        return accounts == {user.pk}
    return False


def _spelt_like(field: str, folded: str) -> Q:
    """Names that may fold to this. Databases fold little beyond ASCII, and none `ß` to `ss`."""
    if folded.isascii() and "ss" not in folded:
        return Q(**{f"{field}__iexact": folded})
    pattern = ""
    for letter, run in groupby(folded):
        forms = {letter, letter.upper(), letter.lower(), *_ALSO_FOLD_TO.get(letter, "")}
        pattern += f"({'|'.join(map(re.escape, sorted(forms)))}){{1,{min(len([*run]), 255)}}}"
    return Q(**{f"{field}__regex": f"^{pattern}$"})
