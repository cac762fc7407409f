"""`ratelimit allow`."""

from collections.abc import Iterable
from datetime import timedelta

from django.utils import timezone

from ratelimit_app.features.history import search
from ratelimit_app.features.lists import conflicts, listing
from ratelimit_app.features.lists.entries import Verdict
from ratelimit_app.features.lists.networks import read_networks
from ratelimit_app.management.common import AddCommand, Options
from ratelimit_app.process import runtime
from ratelimit_app.rules.rates import parse_period

_NAMED = 20


def add_commands(add: AddCommand) -> None:
    command = add(_allow, "put an address or a user on the allow list, as when you are shut out")
    command.add_argument("who", help="an address, a network, a username or KIND:ID")
    command.add_argument(
        "--for", dest="length", metavar="TIME", help="such as 1h (default: permanently)"
    )


def _allow(options: Options) -> Iterable[str]:
    networks, bad = read_networks(options["who"])
    client = (
        search.one_client(options["who"], runtime.up_to_date()) if bad or not networks else None
    )
    period = options["length"] and parse_period(options["length"])
    ends = timezone.now() + timedelta(seconds=period.seconds) if period else None
    entries = listing.entries_for(Verdict.ALLOW, networks, client, "ratelimit allow", ends)
    listing.put(entries)
    lasting = (
        f"for {period.count} {period.unit}{'s' * (period.count > 1)}" if period else "permanently"
    )
    who = client.label if client else ", ".join(networks)
    bans = [each.winner for each in conflicts.conflicts_of(entries)]
    bans = [ban for ban in bans if ban.action == Verdict.DENY]
    bans = listing.denying_lately(client, runtime.up_to_date()) if client else bans
    if not bans:
        return [f"{who} is allowed {lasting}."]
    named = ", ".join(map(conflicts.described, bans[:_NAMED]))
    return [f"{who} is on the allow list {lasting}, but these entries still deny: {named}."]
