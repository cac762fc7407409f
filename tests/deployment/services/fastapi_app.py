import asyncio
import os
import sys

from fastapi import FastAPI, WebSocket
from fastapi.requests import HTTPConnection
from fastapi.responses import StreamingResponse

from ratelimit_app.asgi import RateLimitMiddleware

app = FastAPI()


@app.get("/open/")
async def open_():
    return {"django": "django" in sys.modules}


@app.get("/limited/sync/")
async def limited():
    return "ok"


@app.get("/limited/broken/")
async def broken():
    raise RuntimeError


@app.get("/limited/stream/")
async def stream():
    async def parts():
        while True:
            yield await asyncio.sleep(0.02, "part\n")

    return StreamingResponse(parts())


@app.websocket("/ws/a/")
async def echo(socket: WebSocket):
    await socket.accept()
    async for text in socket.iter_text():
        await socket.send_text(text)


connection = asyncio.Lock()


@app.get("/limited/scarce/")
async def scarce():
    async with connection:
        await asyncio.sleep(0.1)
    return "ok"


async def identify(scope):
    return HTTPConnection(scope).headers["X-User"].split()  # Raises for the anonymous.


app.add_middleware(
    RateLimitMiddleware, redis_url=os.environ["REDIS_URL"], identify=identify, name="fastapi"
)
