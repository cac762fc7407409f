"""Finds the site's users and other clients by what a person knows of them."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from operator import and_, or_
from typing import Any

from django.apps import apps
from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db.models import Q
from django.utils.translation import gettext as _

from ratelimit_app.callers import api_keys, tenants
from ratelimit_app.callers.directory import Directory
from ratelimit_app.callers.subjects import Subject, of_row
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.text import printable

SCHEME = re.compile(r"(?i)^(authorization:\s*)?(token|bearer|api-key)\s+(?=\S{20,}$)")
MOST_FOUND = 20
_MOST_WORDS = 5


def of_id(text: str, directory: Directory) -> Subject | None:
    """The client with an id such as `organisation:7`."""
    wanted = ClientId.parse(text)
    tenant = tenants.find(wanted.tenant) if wanted.tenant else tenants.current()
    if wanted.kind not in directory.kinds.by_name or not wanted.id or tenant is None:
        return None
    with tenants.entered(tenant):
        rows = directory.kinds.fetch(wanted.kind, [wanted.id]).values()
        return next((of_row(row, directory) for row in rows), None)


def one_user(text: str, directory: Directory) -> Subject | None:
    """The user with this username or e-mail address. Raises ValueError if several match."""
    tenant, name = split_tenant(text.strip())
    with tenants.entered(tenant):
        users = [of_row(row, directory) for row in users_matching(name)]
    if len(users) > 1:
        raise _several(text, {each.label: each for each in users})
    return users[0] if users else None


def one_client(text: str, directory: Directory) -> Subject:
    """The client of any kind with this id or whole name. Raises ValueError unless there is one."""
    found = [each for each in rows_matching(text.strip(), directory, "iexact") if each.is_visible]
    if len(found) > 1:
        raise _several(text, {str(each.id): each for each in found})
    if not found:
        words = {"text": printable(text), "kinds": ", ".join(directory.kinds.by_name)}
        message = _(
            "There is no client “%(text)s”. Give a name, or KIND:ID with one of: %(kinds)s."
        )
        raise ValueError(message % words)
    return found[0]


def _several(text: str, found: dict[str, Subject]) -> ValueError:
    ids = ", ".join(f"{name} ({s.details})" if s.details else name for name, s in found.items())
    words = {"text": text, "ids": printable(ids, len(ids))}
    return ValueError(_("Several clients match “%(text)s”. Give one of: %(ids)s.") % words)


def rows_matching(text: str, directory: Directory, lookup: str) -> list[Subject]:
    """Users, and the clients of each kind in whose `search_fields` the lookup finds the text."""
    if subject := of_id(text, directory):
        return [subject]
    tenant, text = split_tenant(text)
    if not text or not text.isprintable():
        return []
    with tenants.entered(tenant):
        rows = users_matching(text, lookup)
        for name, kind in directory.kinds.by_name.items():
            if kind.search_fields:
                alike = _alike(kind.search_fields, lookup, text)
                rows += directory.kinds.rows(name).filter(alike).distinct()[:MOST_FOUND]
        rows += filter(None, (api_keys.find(model, text) for model in api_keys.models()))
        return [of_row(row, directory) for row in dict.fromkeys(rows)]


def holder_of(credential: str, directory: Directory) -> Subject | None:
    """Whose API key or DRF token a header's value is, even if the site no longer accepts it."""
    secret = SCHEME.sub("", credential)
    keys = filter(None, (api_keys.find(model, secret) for model in api_keys.models()))
    holders = [of_row(key, directory) for key in keys] or owners_of_token(secret, directory)
    return holders[0] if holders else None


def owners_of_token(key: str, directory: Directory) -> list[Subject]:
    if not (apps.is_installed("rest_framework.authtoken") and re.fullmatch("[0-9a-f]{40}", key)):
        return []
    tokens = apps.get_model("authtoken", "Token").objects.filter(key=key)
    return [of_row(token.user, directory) for token in tokens]


def split_tenant(text: str) -> tuple[Any, str]:
    """Split `acme/ada` into the tenant acme and a name. The default is the current tenant."""
    name, slash, rest = text.partition("/")
    tenant = tenants.find(name) if slash else None
    return (tenant, rest) if tenant else (tenants.current(), text)


def users_matching(text: str, lookup: str = "iexact") -> list[Any]:
    """Users by username or e-mail. An exact username wins; `icontains` also searches names."""
    model = get_user_model()
    users = model._default_manager.all()
    if not text or not text.isprintable():
        return []
    with suppress(ValueError, ValidationError):  # A username need not be text.
        if lookup == "iexact" and (exact := list(users.filter(**{model.USERNAME_FIELD: text}))):
            return exact
    fields = {field.name for field in model._meta.fields}
    alike = _alike(fields & {model.USERNAME_FIELD, model.get_email_field_name()}, lookup, text)
    names = fields & {"first_name", "last_name", "name", "full_name"}
    if lookup == "icontains" and names:
        words = re.split(r"[\s,]+", text)[:_MOST_WORDS]
        alike |= reduce(and_, (_alike(names, lookup, word) for word in words))
    return list(users.filter(alike)[:MOST_FOUND])


def _alike(fields: Iterable[str], lookup: str, text: str) -> Q:
    """A filter for the text in its usual cases, as some databases ignore case only in ASCII."""
    text = unicodedata.normalize("NFC", text)
    cases = () if text.isascii() else (text.lower(), text.upper(), text.title(), text.capitalize())
    return reduce(or_, (Q((f"{f}__{lookup}", each)) for f in fields for each in {text, *cases}))
