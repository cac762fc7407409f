"""Who is calling: the holder of the credentials, the site's other clients, and their tiers."""

from collections.abc import Container
from contextlib import suppress
from functools import cache
from typing import Any

from django.contrib.auth import get_user_model
from django.db import Error
from django.db.models import Model
from django.http import HttpRequest

from ratelimit_app.callers import credentials, hooks, tenants
from ratelimit_app.clients import ClientKind
from ratelimit_app.frameworks import drf
from ratelimit_app.models import database
from ratelimit_app.process.site import Runtime
from ratelimit_app.request.caller import Caller, fingerprint
from ratelimit_app.request.clients import Client, ClientId, scoped
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED
from ratelimit_app.rules.text import digest

_user_model = cache(get_user_model)


def unidentified(request: HttpRequest, runtime: Runtime) -> Caller:
    """The caller as far as is known before authentication."""
    proxies, meta = runtime.config.proxies, request.META
    origin = proxies.client(meta.get("REMOTE_ADDR") or "", meta.get(proxies.meta_key))
    return Caller(origin, tenant=tenants.of_request(request))


def identify(request: HttpRequest, runtime: Runtime, parts: Container[str], caller: Caller) -> Any:
    """Fill in the caller's user, tier and keys, and return the user. May block."""
    if not drf.could_tell_more(request):
        return _describe(request, runtime, parts, caller)
    with drf.authenticated(request):
        return _describe(request, runtime, parts, caller)


def add_client(caller: Caller, part: str, client: Any, runtime: Runtime) -> None:
    """Make this instance, or None, the caller's client of the kind that `part` names."""
    kind: Any = runtime.config.keys[part]
    if client is None or (its_id := runtime.kinds.id_of(client)) is None:
        caller.clients[part] = caller.values[part] = None
        return
    # The primary key, as a function in `KEYS` would return it: both then use one counter.
    caller.values[part] = scoped(its_id.tenant, str(client.pk))
    tier, day = _tier(kind, client, its_id, runtime), hooks.billing_day_from(kind, client)
    caller.clients[part] = Client(its_id, name_of(client, its_id), tier, day)


def name_of(client: Any, its_id: ClientId) -> str:
    with suppress(Exception):  # The site's `__str__` may need a database that is down.
        name = username_of(client) if hasattr(client, "get_username") else str(client)
        return name and scoped(its_id.tenant, name)
    return ""


def username_of(user: Any) -> str:
    return str(user.get_username()) if hasattr(user, "get_username") else ""


def counted_as(holder: Any, its_id: ClientId | None) -> str | None:
    """What stands for the holder of credentials in the counters of the key `user`."""
    if isinstance(holder, str):
        return "#" + digest(scoped(tenants.current(), holder))
    if (pk := getattr(holder, "pk", None)) is None:
        return None
    if isinstance(holder, _user_model()) or not isinstance(holder, Model):
        return scoped(its_id.tenant if its_id else tenants.current(), str(pk))
    # Another model's row must not share counters with the user who has the same key.
    tenant, label = tenants.owning(holder.__class__), holder._meta.label
    if credentials.is_user(holder):
        return scoped(tenant, f"{label}:{pk}")
    return "#" + digest(scoped(tenant, f"{label}:{pk}"))  # A token's primary key may be secret.


def _describe(request: HttpRequest, runtime: Runtime, parts: Container[str], caller: Caller) -> Any:
    config = runtime.config
    user, credential = credentials.proven(request, runtime)
    holder = user or credentials.holder_of(credential, request)
    if not (config.users or config.keys or config.tier):
        _add_holder(caller, holder, None, runtime)
        return user

    has_failed = False
    if config.users:
        with hooks.showing(request, user, credential):
            found = hooks.client_from(config.users, request)
        has_failed = found is hooks.FAILED
        before, user = user, None if has_failed else found
        holder = user or (None if before else holder)
    with hooks.showing(request, user, credential):
        tier = config.tier and hooks.tier_from(config.tier, request, runtime.snapshot.policy)
        _add_holder(caller, holder, tier, runtime)
        for name in config.keys:
            if name in parts or name in runtime.snapshot.named_kinds:
                _add_key(caller, name, request, runtime)
    if has_failed:
        caller.lacks -= {USER}
    return user


def _add_holder(caller: Caller, holder: Any, tier: str | None, runtime: Runtime) -> None:
    _note_lack(caller, USER, holder is None)
    its_id = None if holder is None else runtime.kinds.id_of(holder)
    caller.user = None if holder is None else counted_as(holder, its_id)
    if its_id:
        caller.username = name_of(holder, its_id)
        kind = runtime.kinds.by_name[its_id.kind]
        caller.tier = tier or _tier(kind, holder, its_id, runtime)
        day = hooks.billing_day_from(kind, holder)
        caller.clients[USER] = Client(its_id, caller.username, caller.tier, day)
        return
    caller.clients.pop(USER, None)
    caller.tier = tier or (ANONYMOUS if holder is None else AUTHENTICATED)
    is_secret = caller.user and caller.user.startswith("#")
    caller.username = (
        f"credential {fingerprint(caller.user or '')}" if is_secret else username_of(holder)
    )


def _add_key(caller: Caller, name: str, request: HttpRequest, runtime: Runtime) -> None:
    hook = runtime.config.keys[name]
    if isinstance(hook, ClientKind):
        answer = hooks.client_from(hook, request)
        if answer is None and isinstance(credential := vars(request)["auth"], hook.model):
            answer = credential  # Authentication has found this very client.
        add_client(caller, name, None if answer is hooks.FAILED else answer, runtime)
    else:
        answer = hooks.text_from(hook, request)
        caller.values[name] = None if answer is hooks.FAILED else answer
    _note_lack(caller, name, answer is None or answer == "")


def _note_lack(caller: Caller, part: str, is_lacking: bool) -> None:
    caller.lacks = caller.lacks | {part} if is_lacking else caller.lacks - {part}


def _tier(kind: ClientKind, client: Any, its_id: ClientId, runtime: Runtime) -> str:
    """The kind's own answer, or else the tier that the client is a member of. May block."""
    policy = runtime.snapshot.policy
    if tier := hooks.tier_from(kind.tier, client, policy):
        return tier
    if not policy.tiers:
        return AUTHENTICATED
    tier = runtime.members.remembered(its_id)
    if tier is None and runtime.database_answers:
        with suppress(Error), database.in_request():
            tier = runtime.members.look_up([its_id], policy.tiers)[its_id]
    return tier or AUTHENTICATED
