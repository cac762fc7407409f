"""`ratelimit allow`."""

from collections.abc import Iterable
from datetime import timedelta

from django.utils import timezone

from ratelimit_app.features.history import search
from ratelimit_app.features.lists import listing
from ratelimit_app.features.lists.entries import Verdict
from ratelimit_app.features.lists.networks import read_networks
from ratelimit_app.management.common import AddCommand, Options
from ratelimit_app.process import runtime
from ratelimit_app.rules.rates import parse_period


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
    listing.put(listing.entries_for(Verdict.ALLOW, networks, client, "ratelimit allow", ends))
    lasting = (
        f"for {period.count} {period.unit}{'s' * (period.count > 1)}" if period else "permanently"
    )
    return [f"{client.label if client else ', '.join(networks)} is allowed {lasting}."]
