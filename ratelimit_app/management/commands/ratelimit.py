"""`manage.py ratelimit`. The features add their own subcommands to it."""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError
from django.db import Error
from django.utils import translation

from ratelimit_app import features
from ratelimit_app.admin_base.formats import duration
from ratelimit_app.explain.explanation import Explanation, explain
from ratelimit_app.explain.imagined import DescribedRequest
from ratelimit_app.process import runtime
from ratelimit_app.rules.text import printable
from ratelimit_app.subcommands import CLIENT_HELP, Options, rule_file
from ratelimit_app.transfer import files, storing
from ratelimit_app.transfer.merge import MergeConflict


class Command(BaseCommand):
    """`manage.py ratelimit` and its subcommands."""

    help = "Manage rate limits."
    requires_system_checks = []  # `disable` must work when something else is broken.

    def add_arguments(self, parser: ArgumentParser) -> None:
        subcommands = parser.add_subparsers(dest="subcommand", required=True)

        def add(run: Callable[[Options], Iterable[str]], summary: str) -> ArgumentParser:
            command = subcommands.add_parser(run.__name__.lstrip("_"), help=summary)
            command.set_defaults(run=run)
            for option in ("--settings", "--pythonpath"):  # manage.py applies them in any position.
                command.add_argument(option, default=SUPPRESS, help=SUPPRESS)
            return command

        command = add(_import, "add and update tiers and rules from a TOML file")
        command.add_argument("file", help="a path, or - for standard input")
        command.add_argument("--dry-run", action="store_true", help="only show the difference")
        command.add_argument(
            "--prune", action="store_true", help="delete rules and tiers that are not in the file"
        )
        command.add_argument(
            "--force", action="store_true", help="overwrite edits made since the last import"
        )
        command.add_argument(
            "--check", action="store_true", help="save nothing; exit 1 if the site differs"
        )

        command = add(_lint, "validate rule files, with no database and no Redis")
        command.add_argument("file", nargs="+", help="a path, or - for standard input")

        add(_export, "write tiers and rules as TOML")

        command = add(_explain, "show which rules apply to a request; spends nothing")
        command.add_argument("method")
        command.add_argument("path")
        command.add_argument("--user", default="", help="a username or e-mail address")
        command.add_argument("--client", default="", metavar="KIND:ID", help=CLIENT_HELP)
        command.add_argument("--ip", default="", help="default: where the user was last recorded")
        command.add_argument("--header", action="append", default=[], metavar="'NAME: VALUE'")
        command.add_argument("--body", default="", help="JSON, or a form such as a=1&b=2")

        command = add(_disable, "switch a rule off")
        command.add_argument("name")

        command = add(_enable, "switch a rule on again, in the mode that it had")
        command.add_argument("name")

        for add_commands in features.functions("commands", "add_commands"):
            add_commands(add)

    def handle(self, *args: Any, **options: Any) -> None:
        try:
            with translation.override(None):  # Scripts read the output, so it stays in English.
                for line in options["run"](options):
                    self.stdout.write(line)
        except (ValueError, ImproperlyConfigured) as error:
            raise CommandError(" ".join(str(error).split())) from error
        except BrokenPipeError:  # The reader has seen enough, as `head` does.
            pass
        except KeyboardInterrupt:
            raise CommandError("Interrupted.", returncode=130) from None
        except Error as error:
            raise CommandError(f"The database failed: {' '.join(str(error).split())}") from error


def _import(options: Options) -> Iterator[str]:
    path = options["file"]
    is_check = options["check"]
    try:
        lines = files.import_file(
            rule_file(path),
            file_name="standard input" if path == "-" else printable(Path(path).name),
            prune=options["prune"],
            force=options["force"] or is_check,
            dry_run=options["dry_run"] or is_check,
        )
    except MergeConflict as conflict:
        yield from conflict.lines
        raise
    yield from lines or ["Nothing to change."]
    if lines and is_check:
        raise ValueError("The site differs from the file. Nothing was saved.")
    if lines and options["dry_run"]:
        yield "This was a dry run: nothing was saved."


def _lint(options: Options) -> Iterator[str]:
    return files.lint((path, rule_file(path)) for path in options["file"])


def _export(options: Options) -> Iterable[str]:
    return filter(None, [files.export()])


def _explain(options: Options) -> Iterable[str]:
    given = options | {"headers": "\n".join(options["header"])}
    names = ("method", "path", "user", "ip", "client", "headers", "body")
    described = DescribedRequest(*(given[name] for name in names))
    return _in_words(explain(described, runtime.up_to_date()))


def _disable(options: Options) -> Iterable[str]:
    storing.switch(options["name"], is_on=False)
    return [f"Rule {options['name']} is off."]


def _enable(options: Options) -> Iterable[str]:
    mode = storing.switch(options["name"], is_on=True)
    return [f"Rule {options['name']} is on, in {mode} mode."]


def _in_words(explanation: Explanation) -> Iterator[str]:
    yield explanation.outcome
    yield f"Tier: {explanation.tier} ({explanation.tier_reason})"
    yield f"Address: {explanation.address}"
    yield f"Route: {explanation.route or 'none'}"
    for match in explanation.applying:
        yield f"+ {match.rule.name}: {match.reason}"
        assert match.standing is not None
        for reading in match.standing.decision.readings:
            left = f"{reading.remaining} of {reading.meter.capacity} left"
            wait = f", refused for {duration(reading.seconds)}" if reading.short else ""
            wait = ", never admitted" if reading.meter.can_never_fit else wait
            yield f"    {reading.meter.rate}: {left}{wait}"
    for match in explanation.others:
        yield f"- {match.rule.name}: {match.reason}"
