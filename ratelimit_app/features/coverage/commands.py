"""`ratelimit coverage`."""

import json
from collections.abc import Iterator

from ratelimit_app.features.coverage.report import Level, Protection, coverage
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
        notes = [str(cover) for cover in row.covers if not _is_background(cover)]
        if row.allows_guessing:
            notes.append("a login that allows guessing")
        yield f"{level:<12} {row.route.pattern:<40} {'; '.join(notes)}".rstrip()
    if background := {str(c) for row, _ in rows for c in row.covers if _is_background(c)}:
        yield f"For the whole site: {'; '.join(sorted(background))}"


def _is_background(cover: Protection) -> bool:
    """A rule for all paths that does not protect the route. On each line, it would hide others."""
    return "/**" in cover.rule.paths and cover.level is Level.UNPROTECTED
