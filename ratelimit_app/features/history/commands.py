"""`ratelimit stats`, `reset` and `forget`."""

import json
from collections.abc import Iterable
from contextlib import suppress

from django.core.management.base import CommandError

from ratelimit_app.callers import lookup, tenants
from ratelimit_app.conf import in_tests
from ratelimit_app.features.history import erasing, resetting, search, standing, totals
from ratelimit_app.features.lists import listing
from ratelimit_app.features.lists.conflicts import described
from ratelimit_app.models.database import writing
from ratelimit_app.process import runtime, snapshot
from ratelimit_app.request.clients import scoped
from ratelimit_app.rules.rates import parse_period
from ratelimit_app.subcommands import CLIENT_HELP, AddCommand, Options, table


def add_commands(add: AddCommand) -> None:
    command = add(_stats, "show what each rule allowed and blocked")
    command.add_argument("--since", default="24h", help="such as 15m, 1h or 7d (default: 24h)")
    command.add_argument("--json", action="store_true")

    command = add(_reset, "reset one client's counters and lift its lockouts")
    who = command.add_mutually_exclusive_group(required=True)
    who.add_argument("--user", help="a username or e-mail address")
    who.add_argument("--client", metavar="KIND:ID", help=CLIENT_HELP)
    who.add_argument("--ip")
    command.add_argument("--rule", help="only this rule, even if its counter is shared")

    command = add(_forget, "erase a person or an address from the history")
    who = command.add_mutually_exclusive_group(required=True)
    who.add_argument("--user", help="a username or e-mail address, also of a deleted user")
    who.add_argument("--ip")


def _stats(options: Options) -> Iterable[str]:
    runtime.catch_up()
    counts = totals.since(parse_period(options["since"]).seconds)
    names = [data["name"] for data in snapshot.stored_rules()]
    rules = dict(sorted(totals.by_rule(counts, also=names).items()))
    return [json.dumps({"rules": rules})] if options["json"] else table(rules)


def _reset(options: Options) -> Iterable[str]:
    active = runtime.up_to_date()
    rule = options["rule"]
    if active.config.store == "memory" and not in_tests():
        raise CommandError("Counters are in the server's own memory; reset them in the admin.")
    if options["client"]:
        subject = lookup.one_client(options["client"], active)
    else:
        subject = search.named(options["user"], options["ip"], active)
    standings = standing.of_subject(subject, active)
    if rule and rule not in {*active.rulebook.rules, *(each.rule for each in standings)}:
        raise CommandError(f"There is no rule {rule!r}.")
    chosen = [each for each in standings if (each.rule == rule if rule else not each.is_shared)]
    chosen = [each for each in chosen if not each.is_anothers]
    yield f"Counters reset for {subject.label}: {resetting.reset(chosen, active)}."
    for each in standing.still_refusing(standings, active):
        counter = f"{each.rule} ({each.who})"
        yield f"Still refused by {counter}, whose counter others may share. Reset it with --rule."
    for entry in listing.denying_lately(subject, active):
        yield f"Still denied by the entry {described(entry)}."


def _forget(options: Options) -> Iterable[str]:
    active = runtime.up_to_date()
    if options["user"] is None:
        label = search.named(None, options["ip"], active).label
        marks = [erasing.mark("address", label)]
    else:
        label = options["user"].strip()
        marks = [erasing.mark("name", scoped(tenants.current(), label))]
        with suppress(ValueError):  # There need not be such a user.
            if (subject := search.named(label, None, active)).row:
                with subject.in_its_tenant():
                    marks += erasing.marks_of(subject.row)
    with writing():  # Or else the keeper might erase first, and nothing would be reported.
        erasing.note(marks)
        erased = erasing.Eraser().run()
    amounts = ", ".join(f"{sort} {count:,}" for sort, count in erased.items() if count)
    yield f"Erased for {label}: {amounts or 'nothing was found'}."
