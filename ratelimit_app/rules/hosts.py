"""Host names, as rules and requests spell them."""

import re
from collections.abc import Iterable

_PORT = re.compile(r":[0-9]*\Z")
MAX_HOST = 253


def host_name(text: str) -> str:
    """The host in lower case, without its port or a final dot."""
    return _PORT.sub("", text.strip().lower()).removesuffix(".")


def matches(host: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern fits. `*.example.com` fits every name below it, but not itself."""
    return any(
        host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern
        for pattern in patterns
    )
