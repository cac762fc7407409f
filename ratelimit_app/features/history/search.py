"""Finding a client from what a person knows of it."""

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

from ratelimit_app.callers import api_keys, identity, tenants
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.subjects import Subject, key_parts, of_address, of_name, of_row
from ratelimit_app.features.history import records, standing
from ratelimit_app.features.history.models import Record
from ratelimit_app.models.database import primary
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import opaque_name, user_client, value_client
from ratelimit_app.request.clients import ClientId, scoped
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.text import printable

_CLIENT = re.compile(r"[\w#*:./-]{1,32}", re.ASCII)
_SCHEME = re.compile(r"(?i)^(authorization:\s*)?(token|bearer|api-key)\s+(?=\S{20,}$)")
_MOST_FOUND = 20
_MOST_WORDS = 5


def of_id(text: str, runtime: Runtime) -> Subject | None:
    """By an id such as `organisation:7`."""
    wanted = ClientId.parse(text)
    tenant = tenants.find(wanted.tenant) if wanted.tenant else tenants.current()
    if wanted.kind not in runtime.kinds.by_name or not wanted.id or tenant is None:
        return None
    with tenants.entered(tenant):
        rows = runtime.kinds.fetch(wanted.kind, [wanted.id]).values()
        return next((of_row(row, runtime) for row in rows), None)


def named(user: str | None, address: str | None, runtime: Runtime) -> Subject:
    """The one subject that was asked for, or a ValueError that says why there is none."""
    if user is None:
        if subject := of_address(address or ""):
            return subject
        raise ValueError(_("“%s” is not an address.") % address)
    tenant, name = _split_tenant(user.strip())
    with tenants.entered(tenant):
        users = [of_row(row, runtime) for row in _users(name)]
    if len(users) > 1:
        raise _several(user, {each.label: each for each in users})
    subject = users[0] if users else of_name(user.strip(), runtime.rulebook)
    if not subject.is_visible or not (users or records.about(subject).filter(user="").exists()):
        raise ValueError(_("There is no user “%s”.") % user)
    return subject


def one_client(text: str, runtime: Runtime) -> Subject:
    """The same for a client of any kind, by its id or its whole name."""
    found = [each for each in _rows_matching(text.strip(), runtime, "iexact") if each.is_visible]
    if len(found) > 1:
        raise _several(text, {str(each.id): each for each in found})
    if not found:
        words = {"text": printable(text), "kinds": ", ".join(runtime.kinds.by_name)}
        message = _(
            "There is no client “%(text)s”. Give a name, or KIND:ID with one of: %(kinds)s."
        )
        raise ValueError(message % words)
    return found[0]


def _several(text: str, found: dict[str, Subject]) -> ValueError:
    ids = ", ".join(f"{name} ({s.details})" if s.details else name for name, s in found.items())
    words = {"text": text, "ids": printable(ids, len(ids))}
    return ValueError(_("Several clients match “%(text)s”. Give one of: %(ids)s.") % words)


def search(text: str, runtime: Runtime) -> tuple[list[Subject], list[Subject]]:
    """The exact matches, and the clients that have the text as a part of a name."""
    exact = [each for each in _exact_matches(text, runtime) if each.is_visible]
    if exact and "@" in text:  # A whole e-mail address is not meant as a part of another.
        return exact, []
    known = {each.id for each in exact}
    partial = _rows_matching(text, runtime, "icontains")
    return exact, [each for each in partial if each.is_visible and each.id not in known]


def from_query(query: Any, runtime: Runtime) -> Subject | None:
    subject = _from_query(query, runtime)
    return subject if subject and subject.is_visible else None


def query_for(record: Record) -> dict[str, str]:
    """The client page that a record's name leads to."""
    # The name, or the counter, serves if the client has been deleted.
    is_named = record.username and record.username in record.who
    otherwise = {"name": record.username} if is_named else {"client": record.client}
    if record.owner:
        return {"id": record.owner, **otherwise}
    if record.user.startswith("#"):  # A credential that stands for no row.
        return {"client": record.client}
    if record.user and is_named:
        return {"user": record.user, **otherwise}
    origin = origin_of(record.address)
    if not is_named and record.address and record.client in (origin.name, origin.network):
        return {"address": record.address}
    return otherwise


def _exact_matches(text: str, runtime: Runtime) -> list[Subject]:
    rulebook = runtime.rulebook
    if address := of_address(text):
        return [address]
    secret = _SCHEME.sub("", text)
    if found := _rows_matching(secret, runtime, "iexact") or _owners_of_token(secret, runtime):
        return found
    if records.about(by_name := of_name(text, rulebook)).filter(user="").exists():
        return [by_name]

    # As the pages print it: a client in words, or only its fingerprint. Or code's opaque key.
    printed = Q(who=printable(text))
    printed |= Q(client=opaque_name(user_client(text)))
    if re.fullmatch(r"#[\w-]{4,16}", text, re.ASCII):
        printed |= Q(client__startswith=text)
    known = Record.objects.using(primary()).filter(printed).values_list("client", flat=True)
    if clients := set(known[:_MOST_FOUND]):
        return [_of_clients(clients)]
    by_value = of_value(text, runtime)
    if by_value and any(
        each.is_used for each in standing.read(standing.of_subject(by_value, runtime), runtime)
    ):
        return [by_value]
    return []


def of_value(text: str, runtime: Runtime) -> Subject | None:
    """The text as the value of any of the rules' keys, whether or not a client has sent it."""
    rulebook = runtime.rulebook
    parts = [p for p in key_parts(rulebook) if p.is_value and p.text not in rulebook.naming.kinds]
    values = {part.text: part.kind.normalise(text) for part in parts}
    clients = {value_client(part, value) for part, value in values.items() if value}
    return _of_clients(clients) if clients and not tenants.current() else None


def _from_query(query: Any, runtime: Runtime) -> Subject | None:
    its_id = query.get("id") or f"{USER}:{query.get('user', '')}"
    if subject := of_id(its_id, runtime):
        return subject
    if address := query.get("address"):
        return of_address(address)
    if name := query.get("name"):
        tenant, own = _split_tenant(name)
        with tenants.entered(tenant):
            users = [of_row(u, runtime) for u in _users(own) if identity.username_of(u) == own]
            return users[0] if users else of_name(scoped(tenants.current(), own), runtime.rulebook)
    clients = {client for client in query.getlist("client") if _CLIENT.fullmatch(client)}
    return _of_clients(clients) if clients else None


def _rows_matching(text: str, runtime: Runtime, lookup: str) -> list[Subject]:
    """Users, and the clients of each kind in whose `search_fields` the lookup finds the text."""
    if subject := of_id(text, runtime):
        return [subject]
    tenant, text = _split_tenant(text)
    if not text or not text.isprintable():
        return []
    with tenants.entered(tenant):
        rows = _users(text, lookup)
        for name, kind in runtime.kinds.by_name.items():
            if kind.search_fields:
                matching = runtime.kinds.rows(name).filter(_alike(kind.search_fields, lookup, text))
                rows += matching.distinct()[:_MOST_FOUND]
        rows += filter(None, (api_keys.find(model, text) for model in api_keys.models()))
        return [of_row(row, runtime) for row in dict.fromkeys(rows)]


def holder_of(credential: str, runtime: Runtime) -> Subject | None:
    """Whose API key or DRF token a header's value is, even if the site no longer accepts it."""
    secret = _SCHEME.sub("", credential)
    keys = filter(None, (api_keys.find(model, secret) for model in api_keys.models()))
    holders = [of_row(key, runtime) for key in keys] or _owners_of_token(secret, runtime)
    return holders[0] if holders else None


def is_deleted_user(subject: Subject, runtime: Runtime) -> bool:
    """For a subject that is known only by its counters."""
    record = records.about(subject).filter(client__in=subject.clients).exclude(username="").first()
    if not record or record.client != user_client(record.user):
        return False
    return of_id(record.owner or f"{USER}:{record.user}", runtime) is None


def _owners_of_token(key: str, runtime: Runtime) -> list[Subject]:
    if not (apps.is_installed("rest_framework.authtoken") and re.fullmatch("[0-9a-f]{40}", key)):
        return []
    tokens = apps.get_model("authtoken", "Token").objects.filter(key=key)
    return [of_row(token.user, runtime) for token in tokens]


def _split_tenant(text: str) -> tuple[Any, str]:
    """`acme/ada` is ada in the tenant acme. A name without one is in the current tenant."""
    name, slash, rest = text.partition("/")
    tenant = tenants.find(name) if slash else None
    return (tenant, rest) if tenant else (tenants.current(), text)


def _users(text: str, lookup: str = "iexact") -> list[Any]:
    """By username or e-mail, where the exact username wins. Or in part, and also by name."""
    model = get_user_model()
    users = model._default_manager.all()
    if not text or not text.isprintable():
        return []
    with suppress(ValueError, ValidationError):  # A username need not be text.
        if lookup == "iexact" and (exact := list(users.filter(**{model.USERNAME_FIELD: text}))):
            return exact
    fields = {field.name for field in model._meta.fields}
    alike = _alike(fields & {model.USERNAME_FIELD, model.get_email_field_name()}, lookup, text)
    if lookup == "icontains" and (
        names := fields & {"first_name", "last_name", "name", "full_name"}
    ):
        words = re.split(r"[\s,]+", text)[:_MOST_WORDS]
        alike |= reduce(and_, (_alike(names, lookup, word) for word in words))
    return list(users.filter(alike)[:_MOST_FOUND])


def _alike(fields: Iterable[str], lookup: str, text: str) -> Q:
    """SQLite, and PostgreSQL in some locales, ignore case only in ASCII."""
    text = unicodedata.normalize("NFC", text)
    cases = () if text.isascii() else (text.lower(), text.upper(), text.title(), text.capitalize())
    return reduce(or_, (Q((f"{f}__{lookup}", each)) for f in fields for each in {text, *cases}))


def _of_clients(clients: set[str]) -> Subject:
    known = Record.objects.using(primary()).filter(client__in=clients).first()
    return Subject(known.who if known else _("A key’s value"), clients)
