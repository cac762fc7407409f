"""`ratelimit replay`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from django.core.management.base import CommandError
from django.db import Error

from ratelimit_app.callers.addresses import Proxies
from ratelimit_app.conf import Config, read_config
from ratelimit_app.features.replay.logfile import LogFile
from ratelimit_app.features.replay.replay import Replay
from ratelimit_app.process import snapshot
from ratelimit_app.process.publication import RulebookReader
from ratelimit_app.rules import rulefile
from ratelimit_app.rules.rates import UNTOUCHED
from ratelimit_app.rules.rule import Rule
from ratelimit_app.rules.validation import Site
from ratelimit_app.subcommands import AddCommand, Options, opened, rule_file, table


def add_commands(add: AddCommand) -> None:
    command = add(_replay, "show what rules would have done to an access log")
    command.add_argument("log", help="a path, plain or gzip, or - for standard input")
    command.add_argument("--rules", help="a TOML file, in place of the stored rules")
    command.add_argument("--json", action="store_true")


def _replay(options: Options) -> Iterable[str]:
    if options["log"] == options["rules"] == "-":
        raise CommandError("Only one of the log and the rules can be standard input.")
    config = read_config()
    replay = Replay(_rules_to_try(options["rules"], config), Proxies(config.trusted_proxies))
    if not replay.results and not replay.unjudged:
        raise CommandError("There are no rules to try.")
    with opened(options["log"]) as file:
        report = replay.run(log := LogFile(file))
    if log.lines and log.unreadable == log.lines:
        raise CommandError(
            "No line of the log is in the common or the combined format, in Traefik's JSON, or in "
            "the format of Caddy or of AWS's load balancer."
        )
    report |= {n: getattr(log, n) for n in ("lines", "unreadable", "first_unreadable", "late")}
    return [json.dumps(report)] if options["json"] else _in_words(report)


def _rules_to_try(path: str | None, config: Config) -> Iterable[Rule]:
    if path is None:
        stored = snapshot.Snapshot(config).read()
        return RulebookReader().read(stored, snapshot.settings_of(config)).rules.values()
    site = Site(keys=list(config.keys))
    with suppress(Error):  # A file that defines its own tiers needs no database.
        site = Site(snapshot.site_of(config).tiers, site.keys)
    return rulefile.read_file(rule_file(path), site)[1]


def _in_words(report: dict[str, Any]) -> Iterator[str]:
    first = f" (the first is line {report['first_unreadable']:,})" if report["unreadable"] else ""
    yield f"Lines: {report['lines']:,}, of which unreadable: {report['unreadable']:,}{first}."
    if report["late"]:
        yield f"Lines far out of order, and so judged later than logged: {report['late']:,}."
    if report["without_address"]:
        yield f"Requests with no address, counted as one client: {report['without_address']:,}."
    yield from ("", *table(report["rules"]))
    for name, details in report["details"].items():
        yield from ("", f"{name}: clients hit: {details['clients_hit']:,}")
        yield from (f"  {count:>10,}  {who}" for who, count in details["hardest_hit"].items())
        if row := details["suggestion"]:
            limit = f'rate = "{row["rate"]}", algorithm = "token_bucket", burst = {row["burst"]}'
            yield f"  To leave {UNTOUCHED:.1%} of clients untouched: {{ {limit} }}"
        yield from (f"  {caveat}" for caveat in details["caveats"])
    if report["unjudged"]:
        yield from ("", "These rules cannot be judged from a log:")
        yield from (f"  {name}: {why}" for name, why in report["unjudged"].items())
