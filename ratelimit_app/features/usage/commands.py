"""`ratelimit usage`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date

from django.core.management.base import CommandError
from django.utils.dateparse import parse_date

from ratelimit_app.features.usage import reading
from ratelimit_app.process import runtime
from ratelimit_app.subcommands import AddCommand, Options


def add_commands(add: AddCommand) -> None:
    command = add(_usage, "write what each client has used, as CSV")
    command.add_argument(
        "--period",
        choices=[reading.CURRENT, reading.PREVIOUS],
        help="each client's own billing month (default: current)",
    )
    command.add_argument("--since", metavar="DATE", help="the first day, as in 2027-01-31")
    command.add_argument("--until", metavar="DATE", help="the last day")
    command.add_argument("--json", action="store_true")


def _usage(options: Options) -> Iterable[str]:
    span = reading.Span.of(options["period"], _day(options["since"]), _day(options["until"]))
    rows = reading.rows(runtime.up_to_date(), span)
    return _json_list(rows) if options["json"] else reading.as_csv(rows)


def _day(text: str | None) -> date | None:
    if text is None:
        return None
    with suppress(ValueError):
        if day := parse_date(text.strip()):
            return day
    raise CommandError(f"{text!r} is not a date. Write the year, month and day: 2027-01-31.")


def _json_list(items: Iterable[object]) -> Iterator[str]:
    """A JSON list with a line for each item, so that the list is never whole in memory."""
    before = "["
    for item in items:
        yield before + json.dumps(item, default=str)
        before = ","
    yield "[]" if before == "[" else "]"
