"""Whoever a console page is about."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from django.http import HttpRequest
from django.utils.translation import gettext as _

from ratelimit_app.callers import api_keys, credentials, hooks, identity, tenants
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.directory import Directory
from ratelimit_app.callers.members import is_site_user
from ratelimit_app.clients import ClientKind
from ratelimit_app.request.caller import Caller, Origin, user_client, value_client
from ratelimit_app.request.clients import ClientId, scoped
from ratelimit_app.rules.keys import KeyPart, field_text
from ratelimit_app.rules.rulebook import Rulebook
from ratelimit_app.rules.text import printable


@dataclass
class Subject:
    """A user or another kind of client, an address, or some other key's value."""

    label: str
    clients: set[str]
    row: Any = None  # The user, organisation, API key and so on.
    id: ClientId | None = None
    origin: Origin = field(default_factory=lambda: origin_of(""))
    username: str = ""  # As submitted to a login form; there need not be such a user.

    @property
    def user(self) -> Any:
        """The row, if our foreign keys can refer to it."""
        return self.row if self.id and is_site_user(self.id) else None

    @property
    def other_client(self) -> str:
        """The id as text, if our foreign keys cannot refer to the row."""
        return str(self.id) if self.id and not is_site_user(self.id) else ""

    @property
    def details(self) -> str:
        """What tells it from its namesakes: a person's name and e-mail address, or its owner."""
        name = self.row.get_full_name() if hasattr(self.row, "get_full_name") else ""
        known = (name, _email_of(self.row), self.belongs_to)
        return ", ".join(str(each) for each in known if each and each != self.label)

    @property
    def holds_credentials(self) -> bool:
        return credentials.can_hold(self.row)

    @property
    def why_rejected(self) -> str:
        """Why the site no longer accepts this client's credentials, if it does not."""
        if isinstance(self.row, api_keys.models()) and (self.row.revoked or self.row.has_expired):
            return _("This key is revoked.") if self.row.revoked else _("This key has expired.")
        is_inactive = credentials.is_user(self.row) and not getattr(self.row, "is_active", True)
        return _("This user is deactivated.") if is_inactive else ""

    @property
    def belongs_to(self) -> str:
        """For a key or an application: the rows that it refers to, such as its owner."""
        if credentials.is_user(self.row) or not self.holds_credentials:
            return ""
        with self.in_its_tenant():
            related = (getattr(self.row, f.name) for f in self.row._meta.fields if f.many_to_one)
            return ", ".join(str(row) for row in related if row is not None)

    @property
    def is_visible(self) -> bool:
        """Whether the current staff may see it. A tenant's staff see only its own clients."""
        return tenants.current() in ("", self.id and self.id.tenant)

    @property
    def query(self) -> dict[str, Any]:
        """The query string for `from_query`. It holds no key's value, which may be secret."""
        if self.id:
            return {"user": self.id.id} if self.user else {"id": str(self.id)}
        if self.origin.address:
            return {"address": str(self.origin.address)}
        return {"name": self.username} if self.username else {"client": sorted(self.clients)}

    def clients_under(self, part: KeyPart) -> set[str]:
        """The subject's names under a key that is just this part, if the part is a value."""
        if self.username:
            return _clients_named(part, self.username, _email_of(self.row))
        # A digest does not say which part it came from. Under the wrong part, it reads as unused.
        is_unknown = part.is_value and not self.id
        return {client for client in self.clients if is_unknown and client.startswith("#")}

    @contextmanager
    def in_its_tenant(self) -> Iterator[None]:
        name = self.id.tenant if self.id else ""
        with tenants.entered(tenants.find(name) if name else tenants.current()):
            yield

    def request(self) -> HttpRequest:
        """A request from this subject, for the site's hooks to look at."""
        with self.in_its_tenant():
            request = hooks.bare_request(self.row)
        request.META["REMOTE_ADDR"] = str(self.origin.address or "")
        return request

    def caller(self, directory: Directory, request: HttpRequest | None = None) -> Caller:
        with self.in_its_tenant():
            caller = Caller(self.origin, tenant=tenants.current())
            identity.identify(request or self.request(), directory, directory.config.keys, caller)
        self.add_to(caller, directory)
        if by_address := directory.rulebook.tier_by_address:
            caller.address_tier = by_address(caller)
        return caller

    def add_to(self, caller: Caller, directory: Directory) -> None:
        """Make the subject the caller's client of its kind, whatever `from_request` has found."""
        if credentials.is_user(self.row):
            return  # For a user, the kinds' own answers are what a request gets.
        with self.in_its_tenant():
            for part in _parts_for(self.row, directory):
                identity.add_client(caller, part, self.row, directory)
                caller.lacks -= {part}


def of_row(row: Any, directory: Directory) -> Subject:
    """The subject for a user or another client, which is in the current tenant or in none."""
    its_id = directory.kinds.id_of(row)
    assert its_id is not None
    name = identity.name_of(row, its_id) or str(its_id)
    clients = {user_client(identity.counted_as(row, its_id) or "")}
    value = scoped(its_id.tenant, str(row.pk))
    clients |= {value_client(part, value) for part in _parts_for(row, directory)}
    if not hasattr(row, "get_username"):
        return Subject(name, clients, row, its_id)
    clients |= _account_clients(directory.rulebook, name, _email_of(row))
    return Subject(name, clients, row, its_id, username=name)


def of_address(text: str) -> Subject | None:
    origin = origin_of(text.strip().removesuffix("/64"))
    return Subject(origin.name, {origin.name}, origin=origin) if origin.address else None


def of_name(name: str, rulebook: Rulebook) -> Subject:
    name = printable(name)
    return Subject(name, _account_clients(rulebook, name), username=name)


def key_parts(rulebook: Rulebook) -> set[KeyPart]:
    return {part for rule in rulebook.rules.values() for part in rule.parts}


def _parts_for(row: Any, directory: Directory) -> list[str]:
    """The names in `KEYS` of the kinds that the row is of."""
    keys = directory.config.keys.items()
    return [
        name for name, key in keys if isinstance(key, ClientKind) and isinstance(row, key.model)
    ]


def _account_clients(rulebook: Rulebook, *names: str) -> set[str]:
    return {client for part in key_parts(rulebook) for client in _clients_named(part, *names)}


def _clients_named(part: KeyPart, *names: str) -> set[str]:
    values = filter(None, map(field_text, names))
    return {value_client(part.text, value) for value in values if part.names_account}


def _email_of(row: Any) -> str:
    """A user's e-mail address, which a login form may take in place of the username."""
    has_email = hasattr(row, "get_email_field_name")
    return getattr(row, row.get_email_field_name(), "") if has_email else ""
