"""`ratelimit list`."""

from collections.abc import Iterable
from datetime import timedelta

from django.utils import timezone

from ratelimit_app.features.address_lists import loading
from ratelimit_app.features.address_lists.models import MAX_LIST_NAME, AddressList
from ratelimit_app.features.lists.overriding import no_tier
from ratelimit_app.features.lists.parsing import read_networks
from ratelimit_app.models.database import primary
from ratelimit_app.models.rules import Tier
from ratelimit_app.rules.rates import parse_period
from ratelimit_app.subcommands import AddCommand, Options, opened


def add_commands(add: AddCommand) -> None:
    command = add(_list, "load, replace or delete a named list of addresses")
    command.add_argument("name", type=str.strip)
    command.add_argument("file", nargs="?", help="text, CSV or JSON; - for standard input")
    action = command.add_mutually_exclusive_group(required=True)
    action.add_argument("--allow", action="store_true", help="lift the limits")
    action.add_argument("--deny", action="store_true", help="answer 403")
    action.add_argument("--tier", help="give anonymous callers this tier")
    action.add_argument("--delete", action="store_true", help="delete the list")
    command.add_argument(
        "--for",
        dest="length",
        metavar="TIME",
        help="such as 1d (default: permanently, on each load)",
    )
    command.add_argument("--force", action="store_true", help="load a file that looks cut off")


def _list(options: Options) -> Iterable[str]:
    name = options["name"]
    tier = options["tier"]
    if not (0 < len(name) <= MAX_LIST_NAME and name.isprintable()):
        raise ValueError(f"A list's name is one line of 1 to {MAX_LIST_NAME} characters.")
    if options["delete"] == bool(options["file"]):
        raise ValueError("Give a name and a file to load a list, or only a name with --delete.")
    if options["delete"]:
        return _delete(loading.stored(name))
    tiers = list(Tier.objects.using(primary()).values_list("name", flat=True))
    if tier is not None and tier not in tiers:
        raise ValueError(no_tier(tier, tiers))
    action = "tier" if tier else "allow" if options["allow"] else "deny"
    period = None if options["length"] is None else parse_period(options["length"])
    with opened(options["file"]) as file:
        text = loading.text_of(file)
    networks, left_out = loading.without_own(read_networks(text), action)
    old = loading.stored(name)
    try:
        if not options["force"]:
            loading.check_whole(text, networks, old)
    except ValueError as error:
        raise ValueError(f"{error} If it is whole, add --force.") from None
    ends = timezone.now() + timedelta(seconds=period.seconds) if period else None
    row = loading.load(name, networks, action, tier or "", ends)
    if warning := loading.warning_about_end(row, old.ends):
        warning += " To keep it temporary, load it with --for each time."
    return filter(None, [f"{name}: {loading.last_load(row)}", warning, left_out])


def _delete(row: AddressList) -> list[str]:
    if row.pk is None:
        names = ", ".join(AddressList.objects.using(primary()).values_list("name", flat=True))
        raise ValueError(f"There is no list {row.name!r}. The lists are: {names or 'none'}.")
    row.delete()
    return [f"{row.name} is deleted."]
