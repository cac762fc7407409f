import json
import sys
from argparse import ArgumentParser
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import Error

from ratelimit_app.core import rulefile
from ratelimit_app.core.rates import parse_period
from ratelimit_app.core.rules import Mode
from ratelimit_app.models import Rule
from ratelimit_app.services import history, runtime, transfer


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
        name = options["name"]
        if not Rule.objects.filter(name=name).update(mode=Mode.OFF):
            known = ", ".join(Rule.objects.values_list("name", flat=True)[:20]) or "none"
            raise CommandError(f"There is no rule {name!r}. Rules: {known}.")
        self.stdout.write(f"Rule {name} is off.")

    def _table(self, rules: dict[str, dict[str, int]]) -> None:
        width = max(map(len, ["rule", *rules]))
        self.stdout.write(f"{'rule':{width}}{'allowed':>14}{'blocked':>14}{'would block':>14}")
        for name, figures in rules.items():
            self.stdout.write(f"{name:{width}}" + "".join(f"{n:>14,}" for n in figures.values()))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
