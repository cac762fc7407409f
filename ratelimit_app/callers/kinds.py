"""The kinds of client that this site has: users, its own from `KEYS`, API keys and applications."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db.models import Model, QuerySet

from ratelimit_app.callers import api_keys, oauth, tenants
from ratelimit_app.clients import ClientKind, Users
from ratelimit_app.conf import Config
from ratelimit_app.models.database import alias_for, primary, writing
from ratelimit_app.request.clients import ClientId
from ratelimit_app.rules.keys import USER

_BATCH = 500


class ClientKinds:
    """The site's kinds, one for each model. A kind's name is the first half of a client's id."""

    def __init__(self, config: Config) -> None:
        own = {name: key for name, key in config.keys.items() if isinstance(key, ClientKind)}
        users = config.users or Users()
        has_other_model = not issubclass(users.model, get_user_model())
        listed = [(USER, Users() if has_other_model else users), *own.items(), (USER, users)]
        self.by_name: dict[str, ClientKind] = {}
        self._names: dict[object, str] = {}
        for name, kind in [*listed, *api_keys.kinds().items(), *oauth.kinds().items()]:
            if (model := kind.model._meta.concrete_model) not in self._names:
                name = kind.model._meta.label_lower if name in self.by_name else name
                self.by_name[name] = kind
                self._names[model] = name

    def id_of(self, client: Any) -> ClientId | None:
        """The client's id, or None if it is of no kind. It may be a token's user, with no row."""
        if not isinstance(client, Model):
            return self._id_of_token_user(client)
        for model in client.__class__.__mro__:  # Not `type`: `request.user` is a lazy object.
            if (name := self._names.get(model)) and client.pk is not None:
                own = self.by_name[name].model
                value = getattr(client, api_keys.id_field(own))
                return ClientId(name, str(value), tenants.owning(own))
        return None

    def fetch(self, kind: str, ids: Collection[str], only_ids: bool = False) -> dict[str, Any]:
        """The rows of these clients in the current tenant, by id. Deleted ones are left out."""
        rows = self.rows(kind)
        field = api_keys.id_field(rows.model)
        rows = rows.only(field) if only_ids else rows
        valid = [own for own in ids if field != "pk" or valid_pk(rows.model, own) is not None]
        valid = [own for own in valid if own.isprintable()]
        return {
            str(getattr(row, field)): row
            for start in range(0, len(valid), _BATCH)
            for row in rows.filter(**{f"{field}__in": valid[start : start + _BATCH]})
        }

    def rows(self, kind: str) -> QuerySet[Any]:
        model = self.by_name[kind].model
        return model._base_manager.using(alias_for(model))

    def fetch_all(self, clients: Iterable[ClientId], only_ids: bool = False) -> dict[ClientId, Any]:
        """The rows of clients of any kinds and tenants. Deleted ones are left out."""
        groups: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        for client in clients:
            if client.kind in self.by_name:
                groups[client.tenant, client.kind].add(client.id)
        found: dict[ClientId, Any] = {}
        for (tenant, kind), ids in groups.items():
            # The schema of a tenant that has been deleted would lead to the public one's rows.
            if not tenant or tenants.find(tenant):
                with tenants.entered(tenant, self.rows(kind).db):
                    rows = self.fetch(kind, ids, only_ids)
                found |= {ClientId(kind, own, tenant): row for own, row in rows.items()}
        return found

    def missing(self, clients: Iterable[str]) -> list[str]:
        """The ids of those clients that have been deleted."""
        known = [client for client in map(ClientId.parse, clients) if client.kind in self.by_name]
        found = self.fetch_all(known, only_ids=True)
        return [str(client) for client in known if client not in found]

    def forget_deleted(self, model: type[Model]) -> None:
        """Delete a model's rows whose `client` has gone, as a foreign key does for users."""
        rows = model._default_manager.using(primary()).exclude(client="").order_by()
        if gone := self.missing(rows.values_list("client", flat=True).distinct()):
            with writing():
                rows.filter(client__in=gone[:_BATCH]).delete()

    def _id_of_token_user(self, user: Any) -> ClientId | None:
        if not getattr(user, "is_authenticated", False):
            return None
        model = get_user_model()
        pk = valid_pk(model, getattr(user, "pk", None))
        return None if pk is None else ClientId(USER, str(pk), tenants.owning(model))


def valid_pk(model: type[Model], value: object) -> Any:
    """The value as the model's primary key, or None if it cannot be one."""
    with suppress(ValidationError):
        pk = model._meta.pk.to_python(value)
        # Databases refuse a larger number in a query.
        return None if isinstance(pk, int) and abs(pk) >= 2**63 else pk
    return None
