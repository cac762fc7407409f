"""Kinds of client: whoever a counter can belong to, such as a user or an organisation."""

from collections.abc import Sequence
from datetime import date
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import Model
from django.http import HttpRequest

__all__ = ["ClientKind", "Users"]


class ClientKind:
    """Subclass it, and name the subclass in `RATELIMIT["KEYS"]`.

    The methods are synchronous, also under ASGI, and may use the ORM. One that raises is logged
    once, and counts as returning None.
    """

    model: type[Model]
    search_fields: Sequence[str] = ()  # What the console's search looks at.

    def from_request(self, request: HttpRequest) -> Any:
        """An instance of `model`, or None. `request.user` and `request.auth` are already right."""
        raise NotImplementedError

    def tier(self, client: Any) -> str | None:
        """The name of the client's tier. None leaves it to the tiers' members in the admin."""
        return None

    def billing_anchor(self, client: Any) -> date | None:
        """The date of the client's subscription, from which its quotas renew. None is the 1st."""
        return None


class Users(ClientKind):
    """The built-in kind. A subclass that `KEYS` names "user" takes its place."""

    def __init__(self) -> None:
        if not hasattr(self, "model"):
            self.model = get_user_model()

    def from_request(self, request: HttpRequest) -> Any:
        return request.user if request.user.is_authenticated else None
