"""Reads an access log as a stream of requests, sorted by time."""

import gzip
import heapq
import io
import os
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

from tqdm import tqdm

from ratelimit_app.features.replay import accesslog, proxy_logs
from ratelimit_app.features.replay.accesslog import Hit

_REORDERED = 10_000  # Servers log a request when it ends, so lines are a little out of order.
_MAX_LINE = 64 * 1024


class LogFile:
    """An iterable of a log's requests in time order. It counts unreadable and late lines."""

    def __init__(self, file: BinaryIO) -> None:
        self.lines = self.unreadable = self.late = 0
        self.first_unreadable: int | None = None
        self._file = file

    def __iter__(self) -> Iterator[Hit]:
        now = 0
        for hit in self._sorted():
            self.late += hit.at < now - 60
            now = max(now, hit.at)
            yield hit if hit.at == now else hit._replace(at=now)

    def _sorted(self) -> Iterator[Hit]:
        waiting: list[tuple[int, int, Hit]] = []
        for number, line in enumerate(self._lines(), 1):
            if not line.strip():
                continue
            self.lines += 1
            if (hit := accesslog.parse_line(line) or proxy_logs.parse_line(line)) is None:
                self.unreadable += 1
                self.first_unreadable = self.first_unreadable or number
            elif len(waiting) < _REORDERED:
                heapq.heappush(waiting, (hit.at, number, hit))
            else:
                yield heapq.heappushpop(waiting, (hit.at, number, hit))[2]
        yield from (hit for *_, hit in sorted(waiting))

    def _lines(self) -> Iterator[str]:
        """The file's lines, unzipped if need be. A very long line is cut."""
        file = self._file
        size = os.fstat(file.fileno()).st_size if file.seekable() else None
        is_zipped = file.peek(2).startswith(b"\x1f\x8b")  # type: ignore[attr-defined]
        content = gzip.GzipFile(fileobj=file) if is_zipped else file
        text = io.TextIOWrapper(content, "utf-8-sig", "replace")
        # `disable=None` shows the bar only on a terminal.
        with tqdm(total=size, unit="B" if size else " lines", unit_scale=True, disable=None) as bar:
            is_start = True
            for number, piece in enumerate(iter(partial(text.readline, _MAX_LINE), "")):
                if is_start:
                    yield piece
                is_start = piece.endswith("\n")
                if number % 2048 == 0:
                    bar.update((file.tell() if size else number) - bar.n)
