import json
import sys
from argparse import ArgumentParser
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import Error

from ratelimit_app.core import rulefile
from ratelimit_app.core.rates import parse_period
from ratelimit_app.models import Rule
from ratelimit_app.services import clients, history, runtime, standing, transfer
from ratelimit_app.services.explain import explain
from ratelimit_app.services.process import RuntimeInTests
from ratelimit_app.templatetags.ratelimit_admin import rate


class Command(BaseCommand):
    help = "Manage rate limits."
    requires_system_checks = []  # `disable` must work when something else is broken.

    def add_arguments(self, parser: ArgumentParser) -> None:
        add = parser.add_subparsers(dest="subcommand", required=True).add_parser

        command = add("import", help="add and update tiers and rules from a TOML file")
        command.add_argument("file", help="a path, or - for standard input")
        command.add_argument("--dry-run", action="store_true", help="only show the difference")
        command.add_argument("--prune", action="store_true", help="delete what the file lacks")

        add("export", help="write tiers and rules as TOML")

        command = add("stats", help="show what each rule allowed and blocked")
        command.add_argument("--since", default="24h", help="such as 15m, 1h or 7d (default: 24h)")
        command.add_argument("--json", action="store_true")

        command = add("explain", help="show which rules a request would meet; spends nothing")
        command.add_argument("method")
        command.add_argument("path")
        command.add_argument("--user", help="a username or e-mail address")
        command.add_argument("--ip", help="default: 127.0.0.1")

        command = add("reset", help="free one client")
        who = command.add_mutually_exclusive_group(required=True)
        who.add_argument("--user", help="a username or e-mail address")
        who.add_argument("--ip")
        command.add_argument("--rule", help="only this rule, even if its counter is shared")

        command = add("disable", help="switch a rule off")
        command.add_argument("name")

    def handle(self, *args: Any, **options: Any) -> None:
        runtime.catch_up()
        try:
            getattr(self, f"handle_{options['subcommand']}")(options)
        except (ValueError, ImproperlyConfigured) as error:
            raise CommandError(_one_line(error)) from error
        except Error as error:
            raise CommandError(f"The database failed: {_one_line(error)}") from error

    def handle_import(self, options: dict[str, Any]) -> None:
        path = options["file"]
        try:
            with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
                content = file.read(rulefile.MAX_BYTES + 1)
        except OSError as error:
            raise CommandError(f"Cannot read {path}: {error.strerror}.") from error
        lines = transfer.import_file(content, prune=options["prune"], dry_run=options["dry_run"])
        if lines and options["dry_run"]:
            lines.append("This was a dry run: nothing was saved.")
        self.stdout.write("\n".join(lines) or "Nothing to change.")

    def handle_export(self, options: dict[str, Any]) -> None:
        self.stdout.write(transfer.export(), ending="")

    def handle_stats(self, options: dict[str, Any]) -> None:
        counted = history.by_rule(history.since(parse_period(options["since"]).seconds))
        names = {*Rule.objects.values_list("name", flat=True), *counted}
        idle = dict.fromkeys(history.FIGURES, 0)
        rules = {name: counted.get(name, idle) for name in sorted(names)}
        if options["json"]:
            self.stdout.write(json.dumps({"rules": rules}))
        else:
            self._table(rules)

    def handle_disable(self, options: dict[str, Any]) -> None:
        transfer.disable(options["name"])
        self.stdout.write(f"Rule {options['name']} is off.")

    def handle_explain(self, options: dict[str, Any]) -> None:
        asked = (options[name] or "" for name in ("method", "path", "user", "ip"))
        method, path, user, address = asked
        found = explain(method, path, user, address, runtime.up_to_date())
        self.stdout.write(f"{found.outcome}\nTier: {found.tier} ({found.tier_reason})")
        self.stdout.write(f"Route: {found.route or 'none'}")
        for finding in found.applying:
            self.stdout.write(f"+ {finding.rule.name}: {finding.reason}")
            for reading in finding.standing.decision.readings if finding.standing else ():
                left = f"{reading.remaining} of {reading.meter.capacity} left"
                wait = f", refused for {reading.seconds} s" if reading.short else ""
                self.stdout.write(f"    {rate(reading)}: {left}{wait}")
        for finding in found.others:
            self.stdout.write(f"- {finding.rule.name}: {finding.reason}")

    def handle_reset(self, options: dict[str, Any]) -> None:
        active, rule = runtime.up_to_date(), options["rule"]
        if active.config.store == "memory" and not isinstance(active, RuntimeInTests):
            raise CommandError("Counters are in the server's own memory; reset them in the admin.")
        subject = clients.named(options["user"], options["ip"], active.snapshot.policy)
        standings = standing.of_subject(subject, active)
        if rule and rule not in {*active.snapshot.policy.rules, *(each.rule for each in standings)}:
            raise CommandError(f"There is no rule {rule!r}.")
        chosen = [each for each in standings if (each.rule == rule if rule else not each.is_shared)]
        self.stdout.write(f"Counters reset for {subject.label}: {standing.reset(chosen, active)}.")

    def _table(self, rules: dict[str, dict[str, int]]) -> None:
        width = max(map(len, ["rule", *rules]))
        self.stdout.write(f"{'rule':{width}}{'allowed':>14}{'blocked':>14}{'would block':>14}")
        for name, figures in rules.items():
            self.stdout.write(f"{name:{width}}" + "".join(f"{n:>14,}" for n in figures.values()))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
