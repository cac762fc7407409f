"""The caller of a request, and the client that a rule's key makes of it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from ipaddress import IPv4Address, IPv6Address

from ratelimit_app.request.clients import CREDENTIAL, Client, ClientId, scoped
from ratelimit_app.rules.keys import GLOBAL, IP, NETWORK, ROUTE, USER, KeyPart, key_part
from ratelimit_app.rules.rule import ANONYMOUS, VERIFIED_BROWSER, Rule
from ratelimit_app.rules.text import digest, printable

EVERYONE = "*"
UNKNOWN = "unknown"
Address = IPv4Address | IPv6Address


class Origin:
    """A client's address, and the name that it is counted under."""

    __slots__ = ("address", "name")

    def __init__(self, address: Address | None, otherwise: str = UNKNOWN) -> None:
        self.address = address
        if isinstance(address, IPv6Address):
            # One subscriber gets a whole /64, so a single address means nothing.
            self.name = f"{IPv6Address(int(address) >> 64 << 64)}/64"
        else:
            self.name = str(address or otherwise)

    @property
    def network(self) -> str:
        if isinstance(self.address, IPv6Address):
            return f"{IPv6Address(int(self.address) >> 80 << 80)}/48"
        return f"{self.name.rpartition('.')[0]}.0/24" if self.address else self.name


@dataclass(slots=True)
class Caller:
    """Who sent a request, as far as that is known. Each rule's key makes a client of it."""

    origin: Origin
    user: str | None = None  # A user's primary key, or what stands for another owner's.
    username: str = ""
    tier: str = ""  # Empty when no rule needed to know.
    values: dict[str, str | None] = field(default_factory=dict)  # By key part.
    # By key part: `user`, and each kind that was asked. None if the request has no such client.
    clients: dict[str, Client | None] = field(default_factory=dict)
    lacks: frozenset[str] = frozenset()  # Key parts that the request plainly does not have.
    other_readings: tuple[tuple[str, str], ...] = ()  # A part, and another value that it may have.
    # For a batch: each call, with only what its own fields give.
    calls: tuple["Caller", ...] = ()
    is_tier_unknown: bool = False  # The database could not be asked, so a tier is only assumed.
    chosen_tier: str = ""  # Code has asked for this tier's rows, whatever the client's tier is.
    tenant: str = ""
    submitted_name: str = ""  # The account that a failed login has tried.
    submitted_in: str = ""  # The field that held that, if no rule has read it.
    address_tier: str = ""  # The tier that a named list gives the address, if one does.
    pass_id: str = ""  # Of the valid pass that the request carries.
    is_challenged: bool = False  # The page of its refusal offers it a pass.
    is_opaque: bool = False  # `user` is text that code has given. It names nobody, and is secret.
    # For a caller rebuilt from a record, whose values were never stored.
    known_clients: dict[tuple[str, ...], str] | None = None

    def client(self, key: tuple[str, ...]) -> str:
        """A short name for whoever shares a counter with this caller under `key`."""
        if self.known_clients and key in self.known_clients:
            return self.known_clients[key]
        if len(key) == 1:
            return self._part(key[0])
        return "#" + digest(" ".join(self._part(part) for part in sorted(key)))

    def public_name(self, key: tuple[str, ...]) -> str:
        """The client's name in records and overrides, where code's key 7 differs from user 7."""
        client = self.client(key)
        return opaque_name(client) if self.is_opaque and USER in key else client

    def owner(self, key: tuple[str, ...]) -> Client | None:
        """The client of the first kind in the key."""
        for part in key:
            if part == USER or part in self.clients:
                return self.clients.get(part)
        return None

    def tier_under(self, key: tuple[str, ...]) -> str:
        owner = self.clients.get(key[0]) or (self.owner(key) if self.clients else None)
        if self.address_tier and not owner:
            return self.chosen_tier or self.tier_by_address or self.tier
        return self.chosen_tier or (owner.tier if owner else self.tier)

    @property
    def tier_by_address(self) -> str:
        """`address_tier`, unless the caller is known to have a tier of its own."""
        return self.address_tier if self.tier in ("", ANONYMOUS) else ""

    def rows_under(self, rule: Rule) -> str:
        """The tier whose rows the rule applies."""
        return VERIFIED_BROWSER if self.pass_id and self.uses_pass(rule) else self._own_rows(rule)

    def uses_pass(self, rule: Rule) -> bool:
        """Whether the rule counts this caller's pass, in place of the rule's key."""
        return bool(self.pass_id) and self.can_use_pass(rule)

    def can_use_pass(self, rule: Rule) -> bool:
        return rule.challenge and self.user is None and self._own_rows(rule) == ANONYMOUS

    def _own_rows(self, rule: Rule) -> str:
        """`rows_under`, without a pass. A tier by address counts if the rule has rows for it."""
        if self.address_tier and not self.chosen_tier:
            is_anonymous = self.tier_by_address and not self.owner(rule.key)
            if is_anonymous or rule.acts_before_authentication:
                return self.address_tier if self.address_tier in rule.tiers else self.tier
        return self.tier_under(rule.key)

    def billed_as(self, key: tuple[str, ...]) -> ClientId | None:
        """Who is billed under a key of one part. None for an address, or for code's opaque key."""
        if owner := self.clients.get(key[0]):
            return owner.id
        if key[0] == USER and self.user is not None and not self.is_opaque:
            return ClientId(CREDENTIAL, self.user)
        return None

    def client_ids(self) -> list[str]:
        return [str(client.id) for client in self.clients.values() if client]

    def listed_as(self) -> list[str | None]:
        """Each name under which the allow and deny list could have this caller."""
        return [self.user, *self.client_ids()]

    def note(self, part: str, values: list[str] | None) -> None:
        """Store what `KeyPart.values_in` has found for a part."""
        self.values[part] = values[0] if values else None
        if values is None:
            self.lacks |= {part}
        elif len(values) > 1:
            self.other_readings += tuple((part, other) for other in values[1:])

    def test(self, conditions: Iterable[KeyPart]) -> None:
        """Test conditions on the values from the site's hooks, and note the result in `lacks`.

        A hook that has raised meets every condition.
        """
        for part in conditions:
            value = self.values.get(part.plain)
            fails = part.plain in self.lacks or (value is not None and not part.may_match(value))
            self.lacks = self.lacks | {part.text} if fails else self.lacks - {part.text}

    def each_call(self) -> list["Caller"]:
        """This caller as if each call of its batch had been sent alone."""
        return [
            replace(
                self,
                values=self.values | call.values,
                lacks=self.lacks | call.lacks,
                other_readings=self.other_readings + call.other_readings,
            )
            for call in self.calls
        ] or [self]

    def as_read(self, key: tuple[str, ...]) -> Iterator["Caller"]:
        """This caller, and then with each other value that the view might read for the key."""
        yield self
        for part, value in self.other_readings:
            if part in key:
                yield replace(self, values={**self.values, part: value})

    def describe(self, key: tuple[str, ...]) -> str:
        """The client in words, for people. A value that could be secret is only a fingerprint."""
        return " + ".join(dict.fromkeys(self._described(part) for part in key))

    def account(self) -> str:
        """The username that a login form submitted, or else the caller's own."""
        submitted = (value for part, value in self.values.items() if key_part(part).names_account)
        name = next(filter(None, submitted), self.submitted_name)
        return printable(scoped(self.tenant, name) if name else self.username)

    def _described(self, part: str) -> str:
        client = self._part(part)
        value = self.values.get(part)
        if part == GLOBAL:
            return "everyone"
        if part == USER and self.is_opaque:
            return f"key {fingerprint(opaque_name(client))}"
        if part == USER and self.user is not None:
            return printable(self.username or self.user)
        if known := self.clients.get(part):
            return printable(known.name or str(known.id))
        if value and key_part(part).names_account:
            return printable(scoped(self.tenant, value))
        if value and not key_part(part).kind.is_secret:
            return printable(value)
        return f"{part} {fingerprint(client)}" if value else client

    def _part(self, part: str) -> str:
        if part == IP:
            return self.origin.name
        if part == NETWORK:
            return self.origin.network
        if part == GLOBAL:
            return EVERYONE
        if part == USER and self.user is not None:
            return user_client(self.user)
        if value := self.values.get(part):
            # A kind's value has its tenant already, if its model belongs to one.
            is_tenants = self.tenant and part != ROUTE and part not in self.clients
            return value_client(part, scoped(self.tenant, value) if is_tenants else value)
        return self.origin.name


def fingerprint(client: str) -> str:
    return client[:7]


def user_client(user: str) -> str:
    is_plain = len(user) <= 18 and user.isascii() and user.isdigit()
    return f"u{user}" if is_plain else value_client("user", user)


def opaque_name(client: str) -> str:
    return value_client("key", client)


def value_client(part: str, value: str) -> str:
    """The client that a value names. It is a hash, since values can be secret, huge or odd."""
    return "#" + digest(f"{part}={value}")
