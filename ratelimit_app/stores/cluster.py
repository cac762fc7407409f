"""Connections to a Redis Cluster.

redis-py's cluster client is not used, because it reloads the map of slots inside a request that
has failed.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, RedisError

from ratelimit_app.stores.connections import Command, Connections

_MAX_REDIRECTS = 5
_SAMPLED_KEYS = 20_000  # Enough to meet any node that has a few slots.
_FIRST_KEY = 3  # EVALSHA, the script, the number of keys.


class ClusterConnections:
    """A pool for each node. `pool` gives the credentials, and the address of any one node."""

    def __init__(self, pool: redis.ConnectionPool, timeout: float) -> None:
        self._timeout = timeout
        self._pool = pool
        given = self._pool.connection_kwargs
        self._first_node = f"{given.get('host', 'localhost')}:{given.get('port', 6379)}"
        self._members = [self._first_node]  # Every node that could be asked for the map.
        self._owners: dict[int, str] = {}  # Each slot's primary, as host:port.
        self._nodes: dict[str, Connections] = {}
        self._lock = threading.Lock()
        self._map_failed_at = float("-inf")

    @property
    def lost_at(self) -> float:
        return max((node.lost_at for node in list(self._nodes.values())), default=0)

    def note_lost(self) -> None:
        self._node(self._first_node).note_lost()

    def node_of(self, client: str) -> str:
        return self._owners.get(key_slot(client.encode()), "")

    def key_for_each_node(self) -> list[str]:
        """Keys with which `send_for` reaches every primary once."""
        self._load_map(unless_loaded=True)
        return list({self.node_of(key): key for key in map(str, range(_SAMPLED_KEYS))}.values())

    def send(self, commands: Sequence[Command]) -> list[Any]:
        """Send commands that are for one node, and follow any that have moved."""
        answers = self.send_for(str(commands[0][_FIRST_KEY]), commands)
        return [self._follow(*pair) for pair in zip(commands, answers, strict=True)]

    def send_for(self, client: str, commands: Sequence[Command]) -> list[Any]:
        return self._owner(client).send(commands)

    def wait_for(self, client: str, command: Command, goes_on: Callable[[], bool]) -> Any:
        return self._owner(client).wait_for(client, command, goes_on)

    def start_over(self) -> None:
        self.close()
        with suppress(RedisError):  # The next call will report the fault.
            self._load_map()

    def close(self) -> None:
        for connections in list(self._nodes.values()):
            connections.close()

    def _follow(self, command: Command, answer: Any) -> Any:
        for _ in range(_MAX_REDIRECTS):
            if not isinstance(answer, AskError):  # Also a MovedError. The command has not run.
                break
            node = f"{answer.host}:{answer.port}"
            commands = [("ASKING",), command]
            if isinstance(answer, MovedError):
                self._owners[answer.slot_id] = node
                commands = [command]
            try:
                answer = self._node(node).send(commands)[-1]
            except (RedisError, OSError) as error:
                return error
        return answer

    def _owner(self, client: str) -> Connections:
        if not self._owners:
            self._load_map(unless_loaded=True)
        if not (node := self.node_of(client)):
            raise redis.ConnectionError("No node of the cluster serves this slot.")
        return self._node(node)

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
            if self._map_failed_at > asked_at:  # Another thread failed while this one queued.
                raise redis.ConnectionError("The cluster does not answer.")
            for node in self._members:
                try:
                    self._read_map(node)
                    return
                except (RedisError, OSError, TypeError, ValueError) as error:
                    fault = f"{node} gave no map of the cluster: {error}"
            self._map_failed_at = time.monotonic()
            raise redis.ConnectionError(fault)

    def _read_map(self, node: str) -> None:
        (ranges,) = self._node(node).send([("CLUSTER", "SLOTS")])
        if isinstance(ranges, Exception):
            raise ranges
        owners: dict[int, str] = {}
        members = [node]
        for first, last, *serving in ranges:
            # A node that does not know its own address leaves it empty.
            names = [
                f"{str(host or b'', 'utf-8') or node.rpartition(':')[0]}:{int(port)}"
                for host, port, *_ in serving
            ]
            owners |= dict.fromkeys(range(first, last + 1), names[0])
            members += names
        self._owners = owners
        self._members = list(dict.fromkeys([*members, self._first_node]))
