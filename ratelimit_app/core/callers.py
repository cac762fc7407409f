"""The caller of a request, and the client that a rule's key makes of it."""

import re
import unicodedata
from base64 import urlsafe_b64encode
from dataclasses import dataclass, field
from hashlib import blake2b

from ratelimit_app.core.addresses import Origin

EVERYONE = "*"
_plain_id = re.compile(r"[0-9]{1,18}").fullmatch


@dataclass(slots=True)
class Caller:
    origin: Origin
    user: str | None = None
    tier: str = ""  # Empty when no rule needed to know.
    values: dict[str, str | None] = field(default_factory=dict)  # By key part.

    def client(self, key: tuple[str, ...]) -> str:
        """A short name for whoever shares a counter with this caller under `key`."""
        if len(key) == 1:
            return self._part(key[0])
        return "#" + digest(" ".join(self._part(part) for part in sorted(key)))

    def _part(self, part: str) -> str:
        if part == "global":
            return EVERYONE
        if part == "user" and self.user is not None:
            return user_client(self.user)
        if value := self.values.get(part):
            return value_client(part, value)
        return self.origin.name


def field_text(value: object) -> str | None:
    """A submitted value, such that the spellings which reach one account are one."""
    if not isinstance(value, str | int | float):
        return None
    # Cut first, because normalising is slow on crafted text.
    return unicodedata.normalize("NFKC", str(value).strip()[:1000]).casefold().strip()


def user_client(user: str) -> str:
    return f"u{user}" if _plain_id(user) else value_client("user", user)


def value_client(part: str, value: str) -> str:
    """Values are hashed: they can be secret, huge or full of odd bytes."""
    return "#" + digest(f"{part}={value}")


def digest(text: str, size: int = 12) -> str:
    hashed = blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()
    return urlsafe_b64encode(hashed).decode()
