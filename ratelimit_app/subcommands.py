"""What the subcommands share. A feature adds its own in `commands.add_commands`."""

import sys
import zlib
from argparse import ArgumentParser
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from django.core.management.base import CommandError

from ratelimit_app.rules import rulefile

Options = dict[str, Any]
CLIENT_HELP = "such as organisation:7 or api_key:PREFIX; or the client's whole name"

# Adds a subcommand, given its function and summary. The function's name is the subcommand's.
AddCommand = Callable[[Callable[[Options], Iterable[str]], str], ArgumentParser]


def rule_file(path: str) -> bytes:
    with opened(path) as file:
        return file.read(rulefile.MAX_BYTES + 1)


@contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    """Open a file, or standard input for "-". An error in reading it becomes a `CommandError`."""
    try:
        with sys.stdin.buffer if path == "-" else open(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise CommandError(f"Cannot read {path}: {cause}.") from error


def table(rules: dict[str, dict[str, int]]) -> Iterator[str]:
    width = max(map(len, ["rule", *rules]))
    yield f"{'rule':{width}}{'allowed':>14}{'blocked':>14}{'would block':>14}"
    for name, figures in rules.items():
        yield f"{name:{width}}" + "".join(f"{count:>14,}" for count in figures.values())
