"""The one bounded cache. For the results of a function, there is `functools.lru_cache`."""

from collections import OrderedDict
from contextlib import suppress
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Cache(OrderedDict[K, V]):
    """A dictionary of limited size. When it is full, the key that was set longest ago is dropped.

    Reading takes no lock and runs no Python code, so requests can share it at no cost.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def __setitem__(self, key: K, value: V) -> None:
        super().__setitem__(key, value)
        with suppress(KeyError):  # Another thread has emptied it.
            self.move_to_end(key)
            if len(self) > self._size:
                self.popitem(last=False)
