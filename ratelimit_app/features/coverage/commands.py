"""`ratelimit coverage`."""

import json
from collections import Counter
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
    # Said on each line, the rules that are everywhere and protect nothing would hide the others.
    times = Counter(str(cover) for row, _ in rows for cover in row.covers if not cover.level)
    everywhere = [note for note in times if times[note] == len(rows)]
    for row, level in rows:
        notes = [note for note in map(str, row.covers) if note not in everywhere]
        if row.allows_guessing:
            notes.append("a login that allows guessing")
        yield f"{level:<12} {row.route.pattern:<40} {'; '.join(notes)}".rstrip()
    if everywhere:
        yield f"On every route: {'; '.join(everywhere)}"
