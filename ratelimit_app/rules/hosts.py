"""Host names, as rules and requests spell them."""

import re
from collections.abc import Iterable

_PORT = re.compile(r":[0-9]*\Z")
MAX_HOST = 253


def host_name(text: str) -> str:
    """Without case, port or final dot."""
    return _PORT.sub("", text.strip().lower()).removesuffix(".")


def matches(host: str, patterns: Iterable[str]) -> bool:
    """`*.example.com` is any depth below that name, and not the name itself."""
    return any(
        host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern
        for pattern in patterns
    )
