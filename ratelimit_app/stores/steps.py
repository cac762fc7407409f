"""How sync and async code share one path.

Logic is written as generators. They yield each thing that they must wait for: a call for the store,
a list of calls, seconds to sleep, or a function that may block. A driver does the waiting, and
sends the result back in, or throws the exception in. Only the two drivers differ.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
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


@dataclass(frozen=True)
class Inquiry:
    """One question for a blocking function that can answer a list of questions at once."""

    answer_all: Callable[[list[Any]], list[Any]]
    question: Any

    def __call__(self) -> Any:
        return self.answer_all([self.question])[0]


def together(many: Sequence[Steps[T]]) -> Steps[list[T]]:
    """Run independent generators side by side, so that their calls and inquiries are made together.

    An exception goes to the generators that waited for that step. If one lets it out, all end.
    """
    results: dict[int, T] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(many)))
    calls: dict[int, Call | list[Call]] = {}
    while answers:
        inquiries: defaultdict[Any, dict[int, Any]] = defaultdict(dict)  # By function.
        for index, answer in answers.items():
            try:
                step = _resume(many[index], answer)
                while not isinstance(step, Call | list | Inquiry):
                    step = _resume(many[index], (yield from _result_or_error(step)))
            except StopIteration as end:
                results[index] = end.value
                continue
            if isinstance(step, Inquiry):
                inquiries[step.answer_all][index] = step.question
            else:
                calls[index] = step
        answers = {}
        for answer_all, questions in inquiries.items():
            answers |= yield from _answers(answer_all, questions)
        if not answers:  # Calls wait until no inquiry is left, so that all share one round trip.
            answers = yield from _replies(calls)
            calls = {}
    return [results[index] for index in range(len(many))]


def _answers(answer_all: Callable[..., Any], questions: dict[int, Any]) -> Steps[dict[int, Any]]:
    outcome = yield from _result_or_error(partial(answer_all, list(questions.values())))
    if isinstance(outcome, BaseException):
        return dict.fromkeys(questions, outcome)
    return dict(zip(questions, outcome, strict=True))


def _replies(waiting: dict[int, Call | list[Call]]) -> Steps[dict[int, Any]]:
    calls = [c for own in waiting.values() for c in ([own] if isinstance(own, Call) else own)]
    outcome = (yield from _result_or_error(calls)) if calls else ()
    if isinstance(outcome, BaseException):
        return dict.fromkeys(waiting, outcome)
    replies = iter(outcome)
    return {
        index: next(replies) if isinstance(own, Call) else [next(replies) for _ in own]
        for index, own in waiting.items()
    }


def _result_or_error(step: Wait) -> Steps[Any]:
    try:
        return (yield step)
    except GeneratorExit:
        raise
    except BaseException as error:
        return error


def _resume(steps: Steps[Any], answer: Any) -> Wait:
    return steps.throw(answer) if isinstance(answer, BaseException) else steps.send(answer)
