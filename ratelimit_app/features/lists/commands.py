"""`ratelimit allow` and `ratelimit deny`."""

import shlex
from collections.abc import Iterator
from datetime import timedelta

from ratelimit_app.callers import lookup
from ratelimit_app.callers.subjects import Subject
from ratelimit_app.features.history import standing
from ratelimit_app.features.lists import conflicts, listing, managing
from ratelimit_app.features.lists.entries import ListAction
from ratelimit_app.features.lists.parsing import NoNetworks
from ratelimit_app.process import runtime
from ratelimit_app.rules.rates import parse_period
from ratelimit_app.subcommands import AddCommand, Options

_NAMED = 20


def add_commands(add: AddCommand) -> None:
    for command in (
        add(_allow, "put an address or a user on the allow list, as when you are shut out"),
        add(_deny, "put an address or a user on the deny list"),
    ):
        command.add_argument("who", help="an address, a network, a username or KIND:ID")
        command.add_argument(
            "--for", dest="length", metavar="TIME", help="such as 1h (default: permanently)"
        )


def _allow(options: Options) -> Iterator[str]:
    return _enlist(ListAction.ALLOW, options)


def _deny(options: Options) -> Iterator[str]:
    return _enlist(ListAction.DENY, options)


def _enlist(action: ListAction, options: Options) -> Iterator[str]:
    active = runtime.up_to_date()
    client = None
    networks = []
    try:
        networks = listing.networks_in(options["who"])
    except NoNetworks:
        client = lookup.one_client(options["who"], active)
    period = options["length"] and parse_period(options["length"])
    ends = managing.moment_of(timedelta(seconds=period.seconds)) if period else None
    entries = listing.entries_for(action, client or networks, f"ratelimit {action}", ends)
    managing.enlist(entries)

    who = client.label if client else ", ".join(networks)
    lasting = (
        f"for {period.count} {period.unit}{'s' * (period.count > 1)}" if period else "permanently"
    )
    found = conflicts.conflicts_of(entries)
    contrary = [each.winner for each in found if each.winner.action != action]
    if client and action is ListAction.ALLOW:
        contrary = listing.denying_lately(client, active)
    longer = listing.outlasting(entries, ends)
    if contrary:
        named = ", ".join(map(conflicts.described, contrary[:_NAMED]))
        verb = contrary[0].action
        yield f"{who} is on the {action} list {lasting}, but these entries still {verb}: {named}."
    elif not longer:
        yield f"{who} is {'allowed' if action is ListAction.ALLOW else 'denied'} {lasting}."
    yield from longer
    if client and action is ListAction.ALLOW:
        yield from _locked_logins(client)


def _locked_logins(client: Subject) -> Iterator[str]:
    active = runtime.up_to_date()
    rules = active.rulebook.rules.values()
    by_account = {r.name for r in rules if any(part.names_account for part in r.parts)}
    own = (s for s in standing.of_subject(client, active) if s.rule in by_account)
    if locking := sorted({each.rule for each in standing.read(own, active) if each.refuses}):
        yield (
            f"The login is still locked by {', '.join(locking)}. "
            f"`ratelimit reset --user {shlex.quote(client.username)}` frees it."
        )
