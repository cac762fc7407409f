"""A simulated process with a real `Shedder`, so that no result depends on the machine's speed."""

import heapq
import itertools
import math
import random
from collections import deque
from typing import NamedTuple

from ratelimit_app.features.shedding.shedder import Shedder

ANONYMOUS, SIGNED_IN, PRO = 0, 1, 2
CAPACITY = 40  # Four at once, of 100 ms each.
MANY = 10_000
FAIR, UNFAIR, LAST_FIRST = 0, 0.3, 1  # The share of requests that jump a queue.


class Stream(NamedTuple):
    """Requests at random moments. With `clients`, so many who each wait for their last answer."""

    level: int
    share: float  # Of the capacity.
    start: float = 0
    end: float = 40
    route: str = "usual"
    seconds: float = 0.1
    rule: str = "site"
    needs: str = "connection"  # Or "core", or "time".
    clients: int = 0


class Answer(NamedTuple):
    level: int
    sent_at: float
    seconds: float | None  # None if it was shed.


class Request(NamedTuple):
    stream: Stream
    sent_at: float
    seconds: float
    in_flight: object = None


class Core:
    """It is shared evenly among all that compute, as Python's threads share theirs."""

    def __init__(self):
        self.used = self.given_to_each = 0
        self.jobs, self.order = [], itertools.count()

    def add(self, seconds, act, request):
        heapq.heappush(self.jobs, (self.given_to_each + seconds, next(self.order), act, request))

    def until_next_end(self):
        return (self.jobs[0][0] - self.given_to_each) * len(self.jobs) if self.jobs else math.inf

    def run_for(self, seconds):
        if self.jobs:
            self.used += seconds
            self.given_to_each += seconds / len(self.jobs)


class Process:
    """`threads` take requests from the server's queue, and then wait for one of `connections`."""

    refuses = True  # False for a shadow rule.
    refusal_seconds = 0.0005  # Of a thread and the core.
    least_wait = 0  # Under ASGI, each request takes a moment to reach the limiter.
    backlog = math.inf  # The server drops what does not fit in its queue.
    pause = (0, 0)

    def __init__(self, threads, connections, order=FAIR, **changes):
        self.threads, self.connections, self.jumping = threads, connections, order
        vars(self).update(changes)
        self.now, self.answers, self.core = 0, [], Core()
        self.shedder = Shedder(lambda: self.now, cpu_clock=lambda: self.core.used)
        self.events, self.order = [], itertools.count()
        self.for_thread, self.for_connection = [], deque()

    def run(self, seed, *streams, spread=0.2):
        self.chance, self.spread = random.Random(seed), spread
        for stream in streams:
            for _ in range(stream.clients):
                self.send(stream, stream.start)
            at = stream.start
            while (
                stream.share
                and (at := at + self.chance.expovariate(stream.share * CAPACITY)) < stream.end
            ):
                self.send(stream, at)
        while self.events or self.core.jobs:
            self.step()
        return self

    def send(self, stream, at):
        seconds = stream.seconds * self.chance.lognormvariate(0, self.spread)
        self.at(at, self.reach_server, Request(stream, at, seconds))

    def at(self, moment, act, request):
        heapq.heappush(self.events, (moment, next(self.order), act, request))

    def step(self):
        until_event = max(0, self.events[0][0] - self.now) if self.events else math.inf
        seconds = min(until_event, self.core.until_next_end())
        self.core.run_for(seconds)
        self.now += seconds
        if self.pause[0] < self.now < self.pause[1]:
            self.now = self.pause[1]
        *_, act, request = heapq.heappop(self.events if seconds == until_event else self.core.jobs)
        act(request)
        while self.threads and self.for_thread:
            self.threads -= 1
            self.begin(heapq.heappop(self.for_thread)[-1])
        while self.connections and self.for_connection:
            self.connections -= 1
            request = self.for_connection.popleft()
            self.at(self.now + request.seconds, self.finish, request)

    def reach_server(self, request):
        """In an unfair order, a few kept connections also go ahead of the new ones."""
        if len(self.for_thread) < self.backlog:
            is_new = self.chance.random() >= min(self.jumping, 0.02)
            heapq.heappush(self.for_thread, (is_new, next(self.order), request))

    def begin(self, request):
        stream = request.stream
        waited = self.now - request.sent_at + self.least_wait
        if self.shedder.arrive(waited, stream.level, True, stream.rule):
            self.answers.append(Answer(stream.level, request.sent_at, None))
            if self.refuses:
                self.core.add(self.refusal_seconds, self.leave, request)
                return
        route = stream.route or f"never again {next(self.order)}"
        request = request._replace(in_flight=self.shedder.enter(stream.level, route, stream.rule))
        if stream.needs == "connection":
            queue, jumps = self.for_connection, self.chance.random() < self.jumping
            queue.insert(0 if jumps else len(queue), request)
        elif stream.needs == "core":
            self.core.add(request.seconds, self.finish, request)
        else:
            self.at(self.now + request.seconds, self.finish, request)

    def finish(self, request):
        stream = request.stream
        self.connections += stream.needs == "connection"
        self.shedder.leave(request.in_flight, is_served=True)
        self.answers.append(Answer(stream.level, request.sent_at, self.now - request.sent_at))
        self.leave(request)

    def leave(self, request):
        self.threads += 1
        if request.stream.clients and self.now < request.stream.end:
            # After a refusal, a client waits a moment.
            self.send(request.stream, self.now + (not request.in_flight) * self.chance.random())

    def shed(self, start=0, end=999):
        return {a.level for a in self.answers if a.seconds is None and start <= a.sent_at < end}

    def times(self, start, end, level=None):
        own = (a for a in self.answers if start <= a.sent_at < end and level in (None, a.level))
        return sorted(a.seconds for a in own if a.seconds is not None)

    def p95(self, start, end, level):
        times = self.times(start, end, level)
        return times[len(times) * 95 // 100]

    def share_in_time(self, start, end):
        return sum(seconds <= 1 for seconds in self.times(start, end)) / (end - start) / CAPACITY
