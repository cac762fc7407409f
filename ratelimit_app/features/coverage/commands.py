"""`ratelimit coverage`."""

import json
from collections.abc import Iterator

from ratelimit_app.features.coverage.report import coverage
from ratelimit_app.process import runtime
from ratelimit_app.subcommands import AddCommand, Options


def add_commands(add: AddCommand) -> None:
    command = add(_coverage, "list the site's routes and their rules, the unprotected first")
    command.add_argument("--json", action="store_true")


def _coverage(options: Options) -> Iterator[str]:
    rows = [(row, row.level.name.lower()) for row in coverage(runtime.up_to_date().rulebook)]
    if options["json"]:
        yield json.dumps(
            [
                {"route": row.route.pattern, "rules": row.rules, "level": level}
                for row, level in rows
            ]
        )
        return
    for row, level in rows:
        notes = [*map(str, row.covers), *["a login that allows guessing"] * row.allows_guessing]
        yield f"{level:<12} {row.route.pattern:<40} {'; '.join(notes)}".rstrip()
