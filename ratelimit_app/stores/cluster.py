"""Connections to a Redis Cluster.

redis-py's cluster client finds the nodes and says which holds a slot. Commands go over our own
connections, because that client reloads the whole map inside a request that has failed.
"""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.cluster import RedisCluster
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, RedisClusterException, RedisError

from ratelimit_app.stores.connections import Command, Connections, own_options

_MAX_REDIRECTS = 5
_FIRST_KEY = 3  # EVALSHA, the script, the number of keys.


class ClusterConnections:
    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        self._pool = redis.ConnectionPool.from_url(url)
        self._client: RedisCluster | None = None
        self._owners: dict[int, str] = {}  # Each slot's primary, as host:port.
        self._nodes: dict[str, Connections] = {}
        self._lock = threading.Lock()
        self._map_failed_at = float("-inf")

    def node_of(self, client: str) -> str:
        return self._owners.get(key_slot(client.encode()), "")

    def ask(self, command: Command) -> Any:
        return self.send([command])[0]

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """Send commands that are for one node, and follow any that have moved."""
        answers = self.send_for(str(commands[0][_FIRST_KEY]), commands)
        return [self._follow(*pair) for pair in zip(commands, answers, strict=True)]

    def send_for(self, client: str, commands: Sequence[Command]) -> list[Any]:
        if not self._owners:
            self._load_map(unless_loaded=True)
        if not (node := self.node_of(client)):
            raise redis.ConnectionError("No node of the cluster serves this slot.")
        return self._node(node).send(commands)

    def start_over(self) -> None:
        self.close()
        with suppress(RedisError):  # The call that follows will say so.
            self._load_map()

    def close(self) -> None:
        for connections in list(self._nodes.values()):
            connections.close()

    def _follow(self, command: Command, answer: Any) -> Any:
        for _ in range(_MAX_REDIRECTS):
            if not isinstance(answer, AskError):  # MovedError is one too. Neither has run.
                break
            node, commands = f"{answer.host}:{answer.port}", [("ASKING",), command]
            if isinstance(answer, MovedError):
                self._owners[answer.slot_id] = node
                commands = [command]
            try:
                answer = self._node(node).send(commands)[-1]
            except (RedisError, OSError) as error:
                return error
        return answer

    def _node(self, name: str) -> Connections:
        if name not in self._nodes:
            host, _, port = name.rpartition(":")
            self._nodes[name] = Connections(self._pool, self._timeout, host=host, port=int(port))
        return self._nodes[name]

    def _load_map(self, unless_loaded: bool = False) -> None:
        asked_at = time.monotonic()
        with self._lock:
            if unless_loaded and self._owners:
                return
            if self._map_failed_at > asked_at:  # While we queued; one timeout is enough.
                raise redis.ConnectionError("The cluster does not answer.")
            try:
                if self._client is None:
                    options = own_options(self._timeout)
                    self._client = RedisCluster.from_url(
                        self._url, require_full_coverage=False, **options
                    )
                else:
                    self._client.nodes_manager.initialize()
            except (RedisError, RedisClusterException) as error:
                self._map_failed_at = time.monotonic()
                raise redis.ConnectionError(str(error)) from error
            slots = self._client.nodes_manager.slots_cache
            self._owners = {slot: nodes[0].name for slot, nodes in slots.items()}
