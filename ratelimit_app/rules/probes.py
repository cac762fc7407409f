"""The key part `probed_path`, which tells a scanner's requests from the files that a page loads."""

import re
import zlib

from ratelimit_app.rules.request_data import RequestData

_SAMPLE = 16  # One in this many embedded files keeps its own path.
_PASSIVE_FILE = re.compile(r"\.(a?png|jpe?g|gif|webp|avif|svg|ico|woff2?|[ot]tf|(js|css)\.map)\Z")
# No hidden file or folder, and no ending but one that a page can load.
_LOADABLE = re.compile(r"(?!.*/\.).*(/[^./]*|\.(css|m?js|mp[34]|webm|ogg|vtt))", re.DOTALL)
_DESTINATIONS = ("image", "style", "script", "font", "video", "audio", "track")


def probed_path(request: RequestData) -> str | None:
    """The path and query of a GET. Most embedded files share one value.

    A scanner can pose as a page that loads files, so a sample of them keep their paths.
    """
    if request.method not in ("GET", "HEAD"):
        return None
    url = f"{request.path}?{request.query_string()}"
    if _is_embedded(request) and zlib.crc32(request.fingerprint(url).encode()) % _SAMPLE:
        return "embedded"
    # A person may reload a missing page. A script's repeats all count.
    is_browser = request.header("Sec-Fetch-Dest") or "text/html" in request.header("Accept")
    return url if is_browser or _is_embedded(request) else None


def _is_embedded(request: RequestData) -> bool:
    path = request.path.lower()
    if _PASSIVE_FILE.search(path):
        return True
    if destination := request.header("Sec-Fetch-Dest"):
        is_claimed = destination in _DESTINATIONS
    else:  # Browsers send that header only over HTTPS.
        is_claimed = request.header("Accept").startswith(("image/", "text/css"))
    return is_claimed and bool(_LOADABLE.fullmatch(path))
