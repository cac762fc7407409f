"""Sends requests at set times, whether or not earlier ones were answered, as a crowd does."""

import asyncio
import random
from functools import partial
from typing import NamedTuple


class Stream(NamedTuple):
    """Requests at random moments, `rate` a second on average, from `start` until `end`."""

    name: str
    rate: float
    start: float
    end: float
    path: str
    headers: dict = {}


class Answer(NamedTuple):
    name: str
    sent_at: float
    seconds: float
    status: int  # 0 if the client gave up.
    retry_after: int


def send(port, streams, give_up_after=5):
    """Each request has its own connection, from one of 250 loopback addresses."""
    chance, requests = random.Random(0), []
    for stream in streams:
        at = stream.start
        while (at := at + chance.expovariate(stream.rate)) < stream.end:
            requests.append((at, f"127.0.1.{chance.randint(1, 250)}", stream))
    requests.sort(key=lambda request: request[0])
    return asyncio.run(_send_all(partial(_send_one, port, give_up_after), requests))


async def _send_all(send_one, requests):
    loop, tasks = asyncio.get_running_loop(), []
    began = loop.time()
    for at, address, stream in requests:
        await asyncio.sleep(began + at - loop.time())
        tasks.append(asyncio.create_task(send_one(address, stream, at, began + at)))
    return await asyncio.gather(*tasks)


async def _send_one(port, give_up_after, address, stream, at, due):
    headers = {"Host": "127.0.0.1", "Connection": "close", **stream.headers}
    lines = [f"GET {stream.path} HTTP/1.1", *(f"{n}: {v}" for n, v in headers.items()), "", ""]
    status, retry_after, writer = 0, 0, None
    try:
        async with asyncio.timeout(give_up_after):
            reader, writer = await asyncio.open_connection(
                "127.0.0.1", port, local_addr=(address, 0)
            )
            writer.write("\r\n".join(lines).encode())
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            status = int(head.split()[1])
            retry_after = int((head.partition(b"retry-after:")[2].split() or [0])[0])
    except (OSError, asyncio.IncompleteReadError):
        pass
    finally:
        if writer:
            writer.close()
    return Answer(stream.name, at, asyncio.get_running_loop().time() - due, status, retry_after)
