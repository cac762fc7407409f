"""The two drivers, and generators that run side by side."""

import asyncio

import pytest
from asgiref.sync import async_to_sync

from ratelimit_app.request.engine import Engine
from ratelimit_app.stores.base import Call, Op
from ratelimit_app.stores.memory import MemoryStore
from ratelimit_app.stores.steps import drive, together


def survivor(step):
    try:
        yield step
    except ZeroDivisionError:
        return (yield lambda: "went on")


@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_reaches_the_generator_that_waits(is_async):
    engine = Engine(MemoryStore())
    run = async_to_sync(engine.adrive) if is_async else engine.drive
    assert run(survivor(lambda: 1 / 0)) == "went on"
    assert run(together([survivor(lambda: 1 / 0), survivor(lambda: 1)])) == ["went on", None]
    with pytest.raises(KeyError):
        run(together([survivor(lambda: {}["missing"])]))


def test_a_failed_round_trip_reaches_every_generator_that_shared_it():
    calls = [survivor(Call(Op.LOOK, [])) for _ in range(2)]
    assert (
        drive(lambda step: step() if callable(step) else 1 / 0, together(calls)) == ["went on"] * 2
    )


def test_a_cancelled_generator_can_still_take_steps_to_clean_up():
    engine, done = Engine(MemoryStore()), []

    def work():
        try:
            yield 60.0
        finally:
            yield lambda: done.append("released")

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(engine.adrive(work()), 0.01))
    assert done == ["released"]
