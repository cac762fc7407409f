"""Finds a client by a name, an address, a key or a page's query string."""

import re
from typing import Any

from django.db.models import Q
from django.utils.http import urlencode
from django.utils.translation import gettext as _

from ratelimit_app.callers import identity, lookup, tenants
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.subjects import Subject, key_parts, of_address, of_name, of_row
from ratelimit_app.features.history import records, standing
from ratelimit_app.features.history.models import Record
from ratelimit_app.models.database import primary
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import opaque_name, user_client, value_client
from ratelimit_app.request.clients import scoped
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.text import printable

_CLIENT = re.compile(r"[\w#*:./-]{1,32}", re.ASCII)


def named(user: str | None, address: str | None, runtime: Runtime) -> Subject:
    """The one subject that was asked for, or a ValueError that says why there is none."""
    if user is None:
        if subject := of_address(address or ""):
            return subject
        raise ValueError(_("“%s” is not an address.") % address)
    found = lookup.one_user(user, runtime)
    subject = found or of_name(user.strip(), runtime.rulebook)
    if not subject.is_visible or not (found or records.about(subject).filter(user="").exists()):
        raise ValueError(_("There is no user “%s”.") % user)
    return subject


def search(text: str, runtime: Runtime) -> tuple[list[Subject], list[Subject]]:
    """The exact matches, and the clients that have the text as a part of a name."""
    exact = [each for each in _exact_matches(text, runtime) if each.is_visible]
    if exact and "@" in text:  # A whole e-mail address is not meant as a part of another.
        return exact, []
    known = {each.id for each in exact}
    partial = lookup.rows_matching(text, runtime, "icontains")
    return exact, [each for each in partial if each.is_visible and each.id not in known]


def from_query(query: Any, runtime: Runtime) -> Subject | None:
    """The subject that a client page's query string names, if the staff may see it."""
    subject = _from_query(query, runtime)
    return subject if subject and subject.is_visible else None


def client_query(record: Record) -> str:
    """The query string of the client page that a record's name links to."""
    # The name, or the counter, serves if the client has been deleted.
    is_named = record.username and record.username in record.who
    otherwise = {"name": record.username} if is_named else {"client": record.client}
    if record.owner:
        return urlencode({"id": record.owner, **otherwise})
    if record.user.startswith("#"):  # A credential that stands for no row.
        return urlencode({"client": record.client})
    if record.user and is_named:
        return urlencode({"user": record.user, **otherwise})
    origin = origin_of(record.address)
    if not is_named and record.address and record.client in (origin.name, origin.network):
        return urlencode({"address": record.address})
    return urlencode(otherwise)


def _exact_matches(text: str, runtime: Runtime) -> list[Subject]:
    if address := of_address(text):
        return [address]
    secret = lookup.SCHEME.sub("", text)
    if found := lookup.rows_matching(secret, runtime, "iexact"):
        return found
    if found := lookup.owners_of_token(secret, runtime):
        return found
    if records.about(by_name := of_name(text, runtime.rulebook)).filter(user="").exists():
        return [by_name]

    # The text may be a client's name or fingerprint as pages print it, or a key that code gave.
    printed = Q(who=printable(text))
    printed |= Q(client=opaque_name(user_client(text)))
    if re.fullmatch(r"#[\w-]{4,16}", text, re.ASCII):
        printed |= Q(client__startswith=text)
    known = Record.objects.using(primary()).filter(printed).values_list("client", flat=True)
    if clients := set(known[: lookup.MOST_FOUND]):
        return [_of_clients(clients)]
    if by_value := of_value(text, runtime):
        standings = standing.read(standing.of_subject(by_value, runtime), runtime)
        if any(each.is_used for each in standings):
            return [by_value]
    return []


def of_value(text: str, runtime: Runtime) -> Subject | None:
    """The subject whose key has this value, under any rule, whether or not it was ever sent."""
    rulebook = runtime.rulebook
    parts = [p for p in key_parts(rulebook) if p.is_value and p.text not in rulebook.naming.kinds]
    values = {part.text: part.kind.normalise(text) for part in parts}
    clients = {value_client(part, value) for part, value in values.items() if value}
    return _of_clients(clients) if clients and not tenants.current() else None


def _from_query(query: Any, runtime: Runtime) -> Subject | None:
    its_id = query.get("id") or f"{USER}:{query.get('user', '')}"
    if subject := lookup.of_id(its_id, runtime):
        return subject
    if address := query.get("address"):
        return of_address(address)
    if name := query.get("name"):
        tenant, own = lookup.split_tenant(name)
        with tenants.entered(tenant):
            for user in lookup.users_matching(own):
                if identity.username_of(user) == own:
                    return of_row(user, runtime)
            return of_name(scoped(tenants.current(), own), runtime.rulebook)
    clients = {client for client in query.getlist("client") if _CLIENT.fullmatch(client)}
    return _of_clients(clients) if clients else None


def is_deleted_user(subject: Subject, runtime: Runtime) -> bool:
    """Whether a subject that is known only by its counters is a user who has been deleted."""
    record = records.about(subject).filter(client__in=subject.clients).exclude(username="").first()
    if not record or record.client != user_client(record.user):
        return False
    return lookup.of_id(record.owner or f"{USER}:{record.user}", runtime) is None


def _of_clients(clients: set[str]) -> Subject:
    known = Record.objects.using(primary()).filter(client__in=clients).first()
    return Subject(known.who if known else _("A key’s value"), clients)
