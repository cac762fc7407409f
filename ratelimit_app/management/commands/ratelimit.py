import json
import sys
import zlib
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date, timedelta
from typing import Any, BinaryIO

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import Error
from django.utils import timezone
from django.utils.dateparse import parse_date

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.conf import Config, in_tests, read_config
from ratelimit_app.features.history import search, standing, totals
from ratelimit_app.features.learning import suggestions
from ratelimit_app.features.lists import listing
from ratelimit_app.features.lists.entries import Verdict
from ratelimit_app.features.lists.networks import read_networks
from ratelimit_app.features.replay.logfile import LogFile
from ratelimit_app.features.replay.replay import Replay
from ratelimit_app.features.usage import reading
from ratelimit_app.management import reports, transfer
from ratelimit_app.management.explain import explain
from ratelimit_app.process import runtime, snapshot
from ratelimit_app.process.publishing import publish_once
from ratelimit_app.rules import rulefile, values
from ratelimit_app.rules.rates import parse_period
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.validation import Site

Options = dict[str, Any]

_CLIENT_HELP = "such as organisation:7 or api_key:PREFIX; or the client's whole name"


class Command(BaseCommand):
    """`manage.py ratelimit` and its subcommands."""

    help = "Manage rate limits."
    requires_system_checks = []  # `disable` must work when something else is broken.

    def add_arguments(self, parser: ArgumentParser) -> None:
        subcommands = parser.add_subparsers(dest="subcommand", required=True)

        def add(run: Callable[[Options], Iterable[str]], summary: str) -> ArgumentParser:
            command = subcommands.add_parser(run.__name__.lstrip("_"), help=summary)
            command.set_defaults(run=run)
            return command

        command = add(_import, "add and update tiers and rules from a TOML file")
        command.add_argument("file", help="a path, or - for standard input")
        command.add_argument("--dry-run", action="store_true", help="only show the difference")
        command.add_argument(
            "--prune", action="store_true", help="delete rules and tiers that are not in the file"
        )

        add(_export, "write tiers and rules as TOML")

        command = add(_stats, "show what each rule allowed and blocked")
        command.add_argument("--since", default="24h", help="such as 15m, 1h or 7d (default: 24h)")
        command.add_argument("--json", action="store_true")

        command = add(_suggest, "suggest a rate for each tier, from a rule's recent traffic")
        command.add_argument("rule")
        command.add_argument("--json", action="store_true")

        command = add(_usage, "write what each client has used, as CSV")
        command.add_argument(
            "--period",
            choices=[reading.CURRENT, reading.PREVIOUS],
            help="each client's own billing month (default: current)",
        )
        command.add_argument("--since", metavar="DATE", help="the first day, as in 2027-01-31")
        command.add_argument("--until", metavar="DATE", help="the last day")
        command.add_argument("--json", action="store_true")

        command = add(_explain, "show which rules apply to a request; spends nothing")
        command.add_argument("method")
        command.add_argument("path")
        command.add_argument("--user", default="", help="a username or e-mail address")
        command.add_argument("--client", default="", metavar="KIND:ID", help=_CLIENT_HELP)
        command.add_argument("--ip", default="", help="default: where the user was last recorded")

        command = add(_reset, "reset one client's counters and lift its lockouts")
        who = command.add_mutually_exclusive_group(required=True)
        who.add_argument("--user", help="a username or e-mail address")
        who.add_argument("--client", metavar="KIND:ID", help=_CLIENT_HELP)
        who.add_argument("--ip")
        command.add_argument("--rule", help="only this rule, even if its counter is shared")

        command = add(
            _allow, "put an address or a user on the allow list, as when you are shut out"
        )
        command.add_argument("who", help="an address, a network, a username or KIND:ID")
        command.add_argument(
            "--for", dest="length", metavar="TIME", help="such as 1h (default: permanently)"
        )

        command = add(_disable, "switch a rule off")
        command.add_argument("name")

        command = add(_replay, "show what rules would have done to an access log")
        command.add_argument("log", help="a path, plain or gzip, or - for standard input")
        command.add_argument("--rules", help="a TOML file, in place of the stored rules")
        command.add_argument("--json", action="store_true")

    def handle(self, *args: Any, **options: Any) -> None:
        runtime.catch_up()
        try:
            for line in options["run"](options):
                self.stdout.write(line)
        except (ValueError, ImproperlyConfigured) as error:
            raise CommandError(" ".join(str(error).split())) from error
        except KeyboardInterrupt:
            raise CommandError("Interrupted.", returncode=130) from None
        except Error as error:
            raise CommandError(f"The database failed: {' '.join(str(error).split())}") from error


def _import(options: Options) -> Iterable[str]:
    content = _rule_file(options["file"])
    lines = transfer.import_file(content, prune=options["prune"], dry_run=options["dry_run"])
    if lines and options["dry_run"]:
        return [*lines, "This was a dry run: nothing was saved."]
    _publish()
    return lines or ["Nothing to change."]


def _export(options: Options) -> Iterable[str]:
    return filter(None, [transfer.export()])


def _stats(options: Options) -> Iterable[str]:
    counted = totals.by_rule(totals.since(parse_period(options["since"]).seconds))
    names = {*(data["name"] for data in snapshot.stored_rules()), *counted}
    rules = {name: counted.get(name, dict.fromkeys(totals.FIGURES, 0)) for name in sorted(names)}
    return [json.dumps({"rules": rules})] if options["json"] else reports.table(rules)


def _suggest(options: Options) -> Iterable[str]:
    active = runtime.up_to_date()
    rules = active.snapshot.policy.rules
    if not rules:
        raise CommandError("There are no rules.")
    try:
        rule = rules[values.one_of(options["rule"], rules)]
    except ValueError as error:
        raise CommandError(f"The rule {error}") from None
    if not rule.learns_rates:
        raise CommandError("No rate is learnt for failed logins, or for a rule without limits.")
    found = suggestions.for_rule(rule, active)
    if not options["json"]:
        return reports.suggestions(found)
    tiers = {s.tier: {"clients": s.clients, "rate": s.rate and str(s.rate)} for s in found}
    return [json.dumps({"tiers": tiers})]


def _usage(options: Options) -> Iterable[str]:
    span = reading.Span.of(options["period"], _day(options["since"]), _day(options["until"]))
    rows = reading.rows(runtime.up_to_date(), span)
    return reports.json_list(rows) if options["json"] else reading.as_csv(rows)


def _day(text: str | None) -> date | None:
    if text is None:
        return None
    with suppress(ValueError):
        if day := parse_date(text.strip()):
            return day
    raise CommandError(f"{text!r} is not a date. Write the year, month and day: 2027-01-31.")


def _explain(options: Options) -> Iterable[str]:
    asked = options["method"], options["path"], options["user"], options["ip"], options["client"]
    return reports.explanation(explain(*asked, runtime.up_to_date()))


def _reset(options: Options) -> Iterable[str]:
    active, rule = runtime.up_to_date(), options["rule"]
    if active.config.store == "memory" and not in_tests():
        raise CommandError("Counters are in the server's own memory; reset them in the admin.")
    if options["client"]:
        subject = search.one_client(options["client"], active)
    else:
        subject = search.named(options["user"], options["ip"], active)
    standings = standing.of_subject(subject, active)
    if rule and rule not in {*active.snapshot.policy.rules, *(each.rule for each in standings)}:
        raise CommandError(f"There is no rule {rule!r}.")
    chosen = [each for each in standings if (each.rule == rule if rule else not each.is_shared)]
    chosen = [each for each in chosen if not each.is_anothers]
    yield f"Counters reset for {subject.label}: {standing.reset(chosen, active)}."
    for each in standing.still_refusing(standings, active):
        counter = f"{each.rule} ({each.who})"
        yield f"Still refused by {counter}, whose counter others may share. Reset it with --rule."


def _allow(options: Options) -> Iterable[str]:
    networks, bad = read_networks(options["who"])
    client = (
        search.one_client(options["who"], runtime.up_to_date()) if bad or not networks else None
    )
    period = options["length"] and parse_period(options["length"])
    ends = timezone.now() + timedelta(seconds=period.seconds) if period else None
    listing.put(listing.entries_for(Verdict.ALLOW, networks, client, "ratelimit allow", ends))
    _publish()
    lasting = (
        f"for {period.count} {period.unit}{'s' * (period.count > 1)}" if period else "permanently"
    )
    return [f"{client.label if client else ', '.join(networks)} is allowed {lasting}."]


def _disable(options: Options) -> Iterable[str]:
    transfer.disable(options["name"])
    _publish()
    return [f"Rule {options['name']} is off."]


def _replay(options: Options) -> Iterable[str]:
    if options["log"] == options["rules"] == "-":
        raise CommandError("Only one of the log and the rules can be standard input.")
    config = read_config()
    replay = Replay(_rules_to_try(options["rules"], config), Proxies(config.trusted_proxies))
    if not replay.results and not replay.unjudged:
        raise CommandError("There are no rules to try.")
    with _opened(options["log"]) as file:
        report = replay.run(log := LogFile(file))
    if log.lines and log.unreadable == log.lines:
        raise CommandError("No line of the log is in the common or the combined format.")
    report |= {n: getattr(log, n) for n in ("lines", "unreadable", "first_unreadable", "late")}
    return [json.dumps(report)] if options["json"] else reports.replay(report)


def _rules_to_try(path: str | None, config: Config) -> Iterable[Rule]:
    if path is None:
        stored = snapshot.Snapshot(config)
        stored.refresh()
        return stored.policy.rules.values()
    site = Site(keys=list(config.keys))
    with suppress(Error):  # A file that defines its own tiers needs no database.
        site = Site(snapshot.site_of(config).tiers, site.keys)
    return rulefile.read_file(_rule_file(path), site)[1]


def _publish() -> None:
    """Publish the rules to Redis now, so that other services need not wait for a Django worker."""
    if not in_tests():
        publish_once()


def _rule_file(path: str) -> bytes:
    with _opened(path) as file:
        return file.read(rulefile.MAX_BYTES + 1)


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise CommandError(
            f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}."
        ) from error
