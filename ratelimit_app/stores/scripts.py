"""Running Lua scripts in Redis."""

from collections.abc import Callable
from hashlib import sha1
from importlib.resources import files
from typing import Any

from redis.exceptions import NoScriptError

from ratelimit_app.stores.connections import Command


class Script:
    """A script that is run by its digest. Its text is sent only when Redis does not have it."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.digest = sha1(text, usedforsecurity=False).hexdigest().encode()

    @classmethod
    def load(cls, package: str, name: str) -> "Script":
        return cls(files(package).joinpath(name).read_bytes())

    def run(self, send: Callable[[list[Command]], list[Any]], commands: list[Command]) -> list[Any]:
        """Send this script's EVALSHA commands, and return an answer or an error for each."""
        answers = send(commands)
        if NoScriptError in map(type, answers):  # Those commands did not run, so repeat them.
            missed = [i for i, answer in enumerate(answers) if type(answer) is NoScriptError]
            again = send([("EVAL", self.text, *commands[i][2:]) for i in missed])
            for index, answer in zip(missed, again, strict=True):
                answers[index] = answer
        return answers
