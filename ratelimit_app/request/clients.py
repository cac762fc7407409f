"""Clients that are rows of the site's database: users, API keys, organisations and the like."""

from datetime import date
from typing import NamedTuple

MAX_CLIENT_ID = 250
CREDENTIAL = "credential"  # In place of a kind, for a verified caller that is of none.


class ClientId(NamedTuple):
    """A client's lasting name. As text it is `organisation:7`, or `acme/user:7` in a tenant."""

    kind: str
    id: str
    tenant: str = ""

    def __str__(self) -> str:
        return scoped(self.tenant, f"{self.kind}:{self.id}")

    @classmethod
    def parse(cls, text: str) -> "ClientId":
        """Read what `str` has written. The id is empty if the text has no colon."""
        before, _, own = text.strip().partition(":")
        tenant, _, kind = before.rpartition("/")
        return cls(kind, own.strip(), tenant)


class Client(NamedTuple):
    """A client that a request has been identified with."""

    id: ClientId
    name: str
    tier: str
    anchor: date | None = None  # None unless its kind has a `billing_anchor`.


def scoped(tenant: str, text: str) -> str:
    return f"{tenant}/{text}" if tenant else text
