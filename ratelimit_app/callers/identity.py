"""Who is calling: the owner of the credentials, the site's other clients, and their tiers."""

from collections.abc import Container
from contextlib import suppress
from functools import cache
from typing import Any

from django.contrib.auth import get_user_model
from django.db import Error
from django.db.models import Model
from django.http import HttpRequest

from ratelimit_app.callers import credentials, drf, hidden_proxy, hooks, signs, tenants
from ratelimit_app.callers.addresses import origin_of
from ratelimit_app.callers.directory import Directory
from ratelimit_app.clients import ClientKind
from ratelimit_app.models import database
from ratelimit_app.request.caller import Caller, fingerprint
from ratelimit_app.request.clients import Client, ClientId, scoped
from ratelimit_app.rules.keys import USER
from ratelimit_app.rules.rule import ANONYMOUS, AUTHENTICATED
from ratelimit_app.rules.text import digest

_USER = frozenset([USER])
_user_model = cache(get_user_model)


def unidentified(request: HttpRequest, directory: Directory) -> Caller:
    """The caller as far as is known before authentication."""
    proxies = directory.config.proxies
    peer = request.META.get("REMOTE_ADDR") or ""
    forwarded = request.META.get(proxies.meta_key)
    origin = proxies.client(peer, forwarded) if forwarded else origin_of(peer)
    if directory.may_warn_of_proxy and (forwarded or origin.address is None):
        directory.may_warn_of_proxy = not hidden_proxy.log_advice(request.META, proxies)
    caller = Caller(origin, tenant=tenants.of_request(request) if directory.has_tenants else "")
    if by_address := directory.rulebook.tier_by_address:  # Not every route has the lists' step.
        caller.address_tier = by_address(caller)
    return caller


def identify(
    request: HttpRequest, directory: Directory, parts: Container[str], caller: Caller
) -> Any:
    """Fill in the caller's user, tier and keys, and return the user. May block."""
    if "auth" in vars(request) or not drf.could_tell_more(request):
        return _describe(request, directory, parts, caller)
    with drf.authenticated(request):
        return _describe(request, directory, parts, caller)


def remember_name(request: HttpRequest, directory: Directory, caller: Caller) -> None:
    """Remember whom an admitted request's credentials have proved. This authenticates nothing."""
    if (key := signs.key(request, caller.tenant)) is None:
        return
    if caller.user is not None:
        if key not in directory.names:
            directory.names[key] = caller.user, caller.username
    elif not caller.tier and not recall_name(request, directory, caller):
        user = credentials.already_signed_in(request)
        if (its_id := directory.kinds.id_of(user)) and (counted := counted_as(user, its_id)):
            caller.user = counted
            caller.username = name_of(user, its_id)
            directory.names[key] = caller.user, caller.username


def recall_name(request: HttpRequest, directory: Directory, caller: Caller) -> bool:
    """Name the caller, if an admitted request has had the same credentials."""
    if known := directory.names.get(signs.key(request, caller.tenant)):
        caller.user, caller.username = known
    return bool(known)


def add_client(caller: Caller, part: str, client: Any, directory: Directory) -> None:
    """Make this instance, or None, the caller's client of the kind that `part` names."""
    kind: Any = directory.config.keys[part]
    if client is None or (its_id := directory.kinds.id_of(client)) is None:
        caller.clients[part] = None
        caller.values[part] = None
        return
    # The primary key, as a function in `KEYS` would return it: both then use one counter.
    caller.values[part] = scoped(its_id.tenant, str(client.pk))
    tier = _tier(kind, client, its_id, caller, directory)
    anchor = hooks.anchor_from(kind, client)
    caller.clients[part] = Client(its_id, name_of(client, its_id), tier, anchor)


def name_of(client: Any, its_id: ClientId) -> str:
    try:
        name = str(client.get_username() if hasattr(client, "get_username") else client)
    except Exception:  # The site's `__str__` may need a database that is down.
        return ""
    return scoped(its_id.tenant, name) if its_id.tenant and name else name


def username_of(user: Any) -> str:
    return str(user.get_username()) if hasattr(user, "get_username") else ""


def counted_as(owner: Any, its_id: ClientId | None) -> str | None:
    """What stands for the owner of credentials in the counters of the key `user`."""
    if isinstance(owner, str):
        return "#" + digest(scoped(tenants.current(), owner))
    if (pk := getattr(owner, "pk", None)) is None:
        return None
    if isinstance(owner, _user_model()) or not isinstance(owner, Model):
        return scoped(its_id.tenant if its_id else tenants.current(), str(pk))
    # Another model's row must not share counters with the user who has the same key.
    name = scoped(tenants.owning(owner.__class__), f"{owner._meta.label}:{pk}")
    return name if credentials.is_user(owner) else "#" + digest(name)  # A token's pk may be secret.


def _describe(
    request: HttpRequest, directory: Directory, parts: Container[str], caller: Caller
) -> Any:
    config = directory.config
    user, credential = credentials.proven(request, directory)
    owner = user or credentials.owner_of(credential, request)
    if not (config.users or config.keys or config.tier):
        _add_owner(caller, owner, None, directory)
        return user

    has_failed = False
    if config.users:
        with hooks.showing(request, user, credential):
            found = hooks.client_from(config.users, request)
        has_failed = found is hooks.FAILED
        owner = None if user else owner  # The site's kind replaces a user, but no credential.
        user = None if has_failed else found
        owner = user or owner
    with hooks.showing(request, user, credential):
        tier = config.tier and hooks.tier_from(config.tier, request, directory.rulebook, caller)
        _add_owner(caller, owner, tier, directory)
        for name in config.keys:
            if name in parts:
                _add_key(caller, name, request, directory)
    if has_failed:
        caller.lacks -= {USER}
    return user


def _add_owner(caller: Caller, owner: Any, tier: str | None, directory: Directory) -> None:
    caller.lacks = caller.lacks | _USER if owner is None else caller.lacks - _USER
    its_id, caller.user = (None, None) if owner is None else _ids_of(owner, directory)
    if its_id:
        caller.username = name_of(owner, its_id)
        kind = directory.kinds.by_name[its_id.kind]
        caller.tier = tier or _tier(kind, owner, its_id, caller, directory)
        anchor = hooks.anchor_from(kind, owner)
        caller.clients[USER] = Client(its_id, caller.username, caller.tier, anchor)
        return
    caller.clients.pop(USER, None)
    caller.tier = tier or (ANONYMOUS if owner is None else AUTHENTICATED)
    if caller.user and caller.user.startswith("#"):  # A digest of something secret.
        caller.username = f"credential {fingerprint(caller.user)}"
    else:
        caller.username = username_of(owner)


def _ids_of(owner: Any, directory: Directory) -> tuple[ClientId | None, str | None]:
    """The owner's id, and what stands for it in counters. For a row, both are cached."""
    key = None
    if isinstance(owner, Model):
        key = (owner.__class__, owner.pk, tenants.current() if directory.has_tenants else "")
    if (ids := directory.ids.get(key)) is None:
        its_id = directory.kinds.id_of(owner)
        ids = its_id, counted_as(owner, its_id)
        if key and its_id:
            directory.ids[key] = ids
    return ids


def _add_key(caller: Caller, name: str, request: HttpRequest, directory: Directory) -> None:
    hook = directory.config.keys[name]
    if isinstance(hook, ClientKind):
        answer = hooks.client_from(hook, request)
        if answer is None and isinstance(credential := vars(request)["auth"], hook.model):
            answer = credential  # Authentication has found this very client.
        add_client(caller, name, None if answer is hooks.FAILED else answer, directory)
    else:
        answer = hooks.text_from(hook, request)
        caller.values[name] = None if answer is hooks.FAILED else answer
    is_lacking = answer is None or answer == ""
    caller.lacks = caller.lacks | {name} if is_lacking else caller.lacks - {name}


def _tier(
    kind: ClientKind, client: Any, its_id: ClientId, caller: Caller, directory: Directory
) -> str:
    """The kind's own answer, or else the tier that the client is a member of. May block."""
    rulebook = directory.rulebook
    has_own_answer = type(kind).tier is not ClientKind.tier
    if has_own_answer and (tier := hooks.tier_from(kind.tier, client, rulebook, caller)):
        return tier
    if not rulebook.tiers:
        return AUTHENTICATED
    tier = directory.members.remembered(its_id)
    if tier is None and directory.database_answers:
        with suppress(Error), database.in_request():
            tier = directory.members.look_up([its_id], rulebook.tiers)[its_id]
    if tier is None and (tier := directory.members.last_known(its_id)) is None:
        caller.is_tier_unknown = True
    return tier or AUTHENTICATED
