"""How sync and async share one code path.

Policy is written as generators that yield whatever they must wait for: calls for the store,
or a function that may block. The two drivers here are the only code that differs.
"""

from collections.abc import Callable, Generator
from typing import Any, TypeVar

from asgiref.sync import sync_to_async

from ratelimit_app.stores.base import Call, Store

T = TypeVar("T")
Steps = Generator[list[Call] | Callable[[], Any], Any, T]


def drive(steps: Steps[T], store: Store) -> T:
    answer = None
    while True:
        try:
            step = steps.send(answer)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        answer = store.run(step) if isinstance(step, list) else step()


async def adrive(steps: Steps[T], store: Store) -> T:
    answer = None
    while True:
        try:
            step = steps.send(answer)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        answer = await (store.arun(step) if isinstance(step, list) else sync_to_async(step)())
