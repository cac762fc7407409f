"""Text that is safe to store, show and log."""

from base64 import urlsafe_b64encode
from hashlib import blake2b

MAX_SHOWN = 150


def printable(text: str, most: int = MAX_SHOWN) -> str:
    """Cut the text short, and make it safe in a log line or a database row."""
    text = text[:most]
    return text if text.isprintable() else "".join(c if c.isprintable() else "\ufffd" for c in text)


def digest(text: str, size: int = 12) -> str:
    hashed = blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest()
    return urlsafe_b64encode(hashed).decode()
