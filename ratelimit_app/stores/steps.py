"""How sync and async share one code path.

Policy is written as generators that yield whatever they must wait for: a list of calls for the
store, seconds to sleep, or a function that may block. `Engine.drive` and `Engine.adrive` do the
waiting, and are the only code that differs.
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from ratelimit_app.stores.base import Call

T = TypeVar("T")
Steps = Generator[list[Call] | float | Callable[[], Any], Any, T]


def together(many: Sequence[Steps[T]]) -> Steps[list[T]]:
    """Run independent steps side by side, so that their calls share round trips."""
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(many)))
    while answers:
        waiting: dict[int, list[Call]] = {}
        for index, answer in answers.items():
            try:
                step = many[index].send(answer)
                while not isinstance(step, list):
                    step = many[index].send((yield step))
                waiting[index] = step
            except StopIteration as end:
                results[index] = end.value
        calls = [call for own in waiting.values() for call in own]
        replies = iter((yield calls) if calls else ())
        answers = {index: [next(replies) for _ in own] for index, own in waiting.items()}
    return [results[index] for index in range(len(many))]
