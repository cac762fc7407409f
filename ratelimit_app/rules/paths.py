"""Path patterns in a tree, so that a look-up costs the same for ten rules or ten thousand."""

import posixpath
import re
from collections.abc import Collection
from typing import Generic, TypeVar
from urllib.parse import unquote

T = TypeVar("T")


def segments_of(path: str) -> list[str]:
    """Split a path so that it reads the same with and without its trailing slash."""
    inner = path.strip("/")
    return inner.split("/") if inner else []


def pattern_segments(pattern: str, languages: Collection[str] = ()) -> list[str]:
    """Split a pattern. A language prefix, as in `/en/shop/`, is dropped to match every language."""
    segments = segments_of(unquote(pattern))
    if segments and segments[0] in languages and segments[1:2] not in (["*"], ["**"]):
        return segments[1:]
    return segments


def readings_of(raw_path: str) -> set[str]:
    """Each way in which a server might read a path.

    Django only decodes it. Other servers also drop what follows ; or #, and resolve dots.
    """
    readings = {unquote(raw_path), unquote(raw_path.partition("#")[0])}
    for path in list(readings):
        plain = re.sub(";[^/]*", "", path.replace("\\", "/"))
        readings |= {posixpath.normpath(f"/{each.lstrip('/')}") for each in (path, plain)}
    return readings


class PathTree(Generic[T]):
    """A tree of path patterns, one segment to a level, that finds the values matching a path."""

    __slots__ = ("children", "ending_here", "with_any_rest")

    def __init__(self) -> None:
        self.children: dict[str, PathTree[T]] = {}
        self.ending_here: list[T] = []
        self.with_any_rest: list[T] = []

    def add(self, pattern: list[str], value: T) -> None:
        node = self
        for segment in pattern:
            if segment == "**":
                node.with_any_rest.append(value)
                return
            node = node.children.setdefault(segment, PathTree())
        node.ending_here.append(value)

    def find(self, segments: list[str], start: int = 0) -> list[T]:
        node = self
        found = list(node.with_any_rest)
        for position, segment in enumerate(segments[start:], start + 1):
            children = node.children
            if segment != "*" and "*" in children:
                found += children["*"].find(segments, position)
            if segment not in children:
                return found
            node = children[segment]
            found += node.with_any_rest
        return found + node.ending_here
