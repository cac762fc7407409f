"""Turns the keys that code gives a `Limiter` into callers, like those of requests."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from django.contrib.auth import get_user_model
from django.db import Error
from django.db.models import Model

from ratelimit_app.callers import credentials, hooks, identity, tenants
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.kinds import valid_pk
from ratelimit_app.clients import ClientKind
from ratelimit_app.frameworks import drf
from ratelimit_app.frameworks.code.check import Check
from ratelimit_app.frameworks.django.incoming import DjangoRequest
from ratelimit_app.models import database
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller, Origin, user_client
from ratelimit_app.rules.calendar import UNKNOWN_ANCHOR
from ratelimit_app.rules.keys import BY_ADDRESS, GLOBAL, USER, key_part
from ratelimit_app.rules.rule import Rule
from ratelimit_app.stores.steps import Steps

Values = dict[str, Any]  # By key part.


def checks_for(
    rule: Rule | None, keys: Sequence[object], tier: str, runtime: Runtime
) -> Steps[list[Check]]:
    """Make a check for each key. Raises ValueError for a key that is no client of this rule."""
    rulebook = runtime.rulebook
    if rule is None:
        route = runtime.engine.routes.of((), is_request=False)
        return [Check(runtime.engine, route, Caller(origin_of(""))) for _ in keys]
    if tier and rule.has_tiers and not rulebook.tier_named(tier):
        hooks.warn_once(f"Code names the tier {tier[:64]!r}, which is not a tier in the admin.")
    finder = _Finder(rule, tier and (rulebook.tier_named(tier) or tier), runtime)
    find = partial(finder.checks, keys)
    return (yield find) if any(map(finder.may_block, keys)) else find()


class _Finder:
    """Finds callers for one rule."""

    def __init__(self, rule: Rule, tier: str, runtime: Runtime) -> None:
        self._rule = rule
        self._tier = tier
        self._runtime = runtime
        self._kinds = {
            part: kind
            for part in rule.key
            if isinstance(kind := runtime.config.keys.get(part), ClientKind)
        }
        # On an inline limiter, text and numbers are opaque. On an admin rule they are primary keys.
        self._takes_pks = not rule.source and (USER in rule.key or bool(self._kinds))
        self._lacks_rows = False  # The site's code needs rows that the database has not given.

    def may_block(self, key: object) -> bool:
        values = self._values(key).values()
        names_rows = self._takes_pks or not all(isinstance(v, str | int) for v in values)
        return names_rows or tenants.are_in_use()

    def checks(self, keys: Sequence[object]) -> list[Check]:
        given = {n: self._values(key) for n, key in enumerate(keys) if not _is_request(key)}
        if self._takes_pks:
            for part in (USER, *self._kinds):
                self._load(part, [each for each in given.values() if _is_plain(each.get(part))])
        return [
            self._check(self._caller(given[n])) if n in given else self._check_of_request(key)
            for n, key in enumerate(keys)
        ]

    def _values(self, key: object) -> Values:
        return dict(key) if isinstance(key, Mapping) else dict.fromkeys(self._rule.key, key)

    def _check(self, caller: Caller, source: DjangoRequest | None = None) -> Check:
        rule = _variant_for(self._rule, caller.is_opaque)
        route = self._runtime.engine.routes.of((rule,), is_request=False)
        caller.chosen_tier = self._tier
        caller.tier = self._tier or caller.tier
        is_unbilled = self._takes_pks and not (source or caller.billed_as(rule.key))
        if is_unbilled and route.rulebook.naming.in_ledger(rule):
            hooks.warn_once(
                f"Rate limit {rule.name!r} was given a key that is no client or primary key. "
                "It is limited, but nobody is billed."
            )
        return Check(self._runtime.engine, route, caller, source)

    def _check_of_request(self, request: Any) -> Check:
        source = DjangoRequest(drf.django_request(request), self._runtime)
        source.api_view = drf.view_of(request)
        return self._check(identity.unidentified(source.request, self._runtime), source)

    def _load(self, part: str, given: list[Values]) -> None:
        """Put each primary key's row in its place, and find their tiers together."""
        runtime = self._runtime
        kind = self._kinds.get(part) or runtime.config.users
        model = kind.model if kind else get_user_model()
        pks = [(values, valid_pk(model, values[part])) for values in given]
        wanted = {pk for _, pk in pks if pk is not None}
        rows = {pk: model(pk=pk) for pk in wanted}  # Enough, unless the site's code looks at it.
        needs_rows = bool(rows and (kind or runtime.config.tier))
        with suppress(Error), database.in_request():
            if needs_rows and runtime.database_answers:
                rows = model._base_manager.using(database.alias_for(model)).in_bulk(wanted)
                needs_rows = False
            ids = filter(None, map(runtime.kinds.id_of, rows.values()))
            unknown = [each for each in ids if not runtime.members.remembered(each)]
            if len(unknown) > 1 and runtime.rulebook.tiers and runtime.database_answers:
                runtime.members.look_up(unknown, runtime.rulebook.tiers)
        self._lacks_rows |= needs_rows
        for values, pk in pks:
            values[part] = rows.get(pk, values[part])

    def _caller(self, values: Values) -> Caller:
        if any(getattr(value, "is_anonymous", False) is True for value in values.values()):
            raise ValueError("An anonymous user is no key. Pass the request, or its address.")
        caller = Caller(origin_of(""), tenant=tenants.current())
        owners = (value for part, value in values.items() if self._is_owner(part, value))
        if (owner := next(owners, None)) is not None:
            asked = self._runtime.engine.routes.of((self._rule,), is_request=False).key_parts
            identity.identify(hooks.bare_request(owner), self._runtime, asked, caller)
            # Where a request would fall back on its address, each owner has a counter instead.
            caller.origin = Origin(None, user_client(caller.user or ""))
        for part, value in values.items():
            if value is not owner or part in self._kinds:
                self._add(caller, part, value, is_owner=value is owner)
            elif key_part(part).kind.read:
                own = identity.username_of(owner) if key_part(part).names_account else ""
                caller.values[part] = key_part(part).kind.normalise(own or caller.user)
        if self._lacks_rows:
            _mark_as_guessed(caller)
        return caller

    def _is_owner(self, part: str, value: object) -> bool:
        """Whether a request could be authenticated as this."""
        if _is_plain(value):
            return False
        if self._rule.source and part == USER and self._runtime.kinds.id_of(value):
            return True
        return credentials.can_hold(value)

    def _add(self, caller: Caller, part: str, value: Any, is_owner: bool) -> None:
        kind = self._kinds.get(part)
        if kind and isinstance(value, kind.model):
            identity.add_client(caller, part, value, self._runtime)
            caller.lacks -= {part}
        elif is_owner or part == GLOBAL:
            return
        elif isinstance(value, Model) and (kind or part not in self._runtime.config.keys):
            wanted = f"a {kind.model.__name__}" if kind else part
            raise ValueError(
                f"Rate limit {self._rule.name!r} counts per {wanted}, "
                f"so a {value.__class__.__name__} is not a key for it."
            )
        elif part == USER:
            caller.user = str(value)
            caller.is_opaque = True
        elif part in BY_ADDRESS and origin_of(str(value)).address:
            caller.origin = origin_of(str(value))
        else:
            plain = value.pk if isinstance(value, Model) else value
            caller.values[part] = key_part(part).kind.normalise(plain)
            caller.clients.pop(part, None)
            caller.lacks -= {part}


@lru_cache(maxsize=1024)
def _variant_for(rule: Rule, is_opaque: bool) -> Rule:
    """The rule for one sort of key. An inline limiter counts the number 7 apart from user 7."""
    if not rule.source or USER not in rule.key:
        return rule
    return variants_of(replace(rule, former_source=rule.source))[is_opaque]


def variants_of(rule: Rule) -> list[Rule]:
    """An inline limiter's rule for clients, and its rule for opaque keys."""
    return [replace(rule, source=f"{rule.former_source} {name}") for name in ("client", "key")]


def _mark_as_guessed(caller: Caller) -> None:
    """Mark the tier and anchors as unknown, because the site's code saw only an empty row."""
    caller.is_tier_unknown = True
    for part, client in caller.clients.items():
        if client and client.anchor:
            caller.clients[part] = client._replace(anchor=UNKNOWN_ANCHOR)


def _is_request(key: object) -> bool:
    return drf.is_request_type(type(key))


def _is_plain(value: object) -> bool:
    """Text, a number or a UUID: anything but None, a row or a user."""
    return not (value is None or isinstance(value, Model) or hasattr(value, "is_authenticated"))
