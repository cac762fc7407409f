"""How sync and async code share one path.

Logic is written as generators. They yield each thing that they must wait for: a call for the store,
a list of calls, seconds to sleep, or a function that may block. A driver does the waiting, and
sends the result back in, or throws the exception in. Only the two drivers differ.
"""

from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import Any, TypeVar

from ratelimit_app.stores.base import Call

T = TypeVar("T")
Wait = Call | list[Call] | float | Callable[[], Any]
Steps = Generator[Wait, Any, T]


def drive(perform: Callable[[Any], Any], steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = perform(step)
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


async def adrive(perform: Callable[[Any], Awaitable[Any]], steps: Steps[T]) -> T:
    try:
        step = next(steps)
        while True:
            try:
                result = await perform(step)
            except BaseException as error:
                step = steps.throw(error)
            else:
                step = steps.send(result)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


def together(many: Sequence[Steps[T]]) -> Steps[list[T]]:
    """Run independent generators side by side, so that their calls share round trips.

    An exception goes to the generators that waited for that step. If one lets it out, all end.
    """
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(many)))
    while answers:
        waiting: dict[int, Call | list[Call]] = {}
        for index, answer in answers.items():
            try:
                step = _resume(many[index], answer)
                while not isinstance(step, Call | list):
                    step = _resume(many[index], (yield from _result_or_error(step)))
                waiting[index] = step
            except StopIteration as end:
                results[index] = end.value
        calls = [c for own in waiting.values() for c in ([own] if isinstance(own, Call) else own)]
        outcome = (yield from _result_or_error(calls)) if calls else ()
        if isinstance(outcome, BaseException):
            answers = dict.fromkeys(waiting, outcome)
            continue
        replies = iter(outcome)
        answers = {
            index: next(replies) if isinstance(own, Call) else [next(replies) for _ in own]
            for index, own in waiting.items()
        }
    return [results[index] for index in range(len(many))]


def _result_or_error(step: Wait) -> Steps[Any]:
    try:
        return (yield step)
    except GeneratorExit:
        raise
    except BaseException as error:
        return error


def _resume(steps: Steps[Any], answer: Any) -> Wait:
    return steps.throw(answer) if isinstance(answer, BaseException) else steps.send(answer)
