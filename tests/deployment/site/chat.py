"""The ASGI application of docs/websockets.md, with a consumer that echoes."""

import os
import sys
from types import SimpleNamespace

from channels.generic.websocket import AsyncWebsocketConsumer
from django.urls import path

from tests.docs import DOCS, names_from


class Echo(AsyncWebsocketConsumer):
    async def receive(self, text_data):
        await self.send(str(os.getpid()) if text_data == "worker" else text_data)


routes = [path("ws/<room>/", Echo.as_asgi()), path("free/", Echo.as_asgi())]
sys.modules["chat"] = sys.modules["chat.routing"] = SimpleNamespace(websocket_urlpatterns=routes)
names = {}
exec((DOCS / "websockets.md").read_text().split("```python\n")[1].split("```")[0], names)
application = names["application"]

slow_down = names_from("Keeping the socket open", "websockets.md")["slow_down"]
router = names["URLRouter"](routes)
patient, unlimited = (
    names["ProtocolTypeRouter"](
        {"http": names["http"], "websocket": names["AuthMiddlewareStack"](app)}
    )
    for app in (names["RateLimitMiddleware"](router, on_limit=slow_down), router)
)
