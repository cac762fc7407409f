"""Reading a list's file, which must be whole and have nothing but networks in it."""

import re
from typing import IO

from django.utils.translation import gettext as _

from ratelimit_app.features.address_lists.models import AddressList
from ratelimit_app.features.lists import networks as reader
from ratelimit_app.rules.text import printable

MAX_MEGABYTES = 64
_MOST_TYPED = 20  # A longer list is taken to be downloaded.


class LooksCutOff(ValueError):
    """The file can be read, but its end seems to be missing."""


def text_of(file: IO[bytes]) -> str:
    data = file.read(MAX_MEGABYTES * 2**20 + 1)
    if len(data) > MAX_MEGABYTES * 2**20:
        raise ValueError(_("The file is over %d MB.") % MAX_MEGABYTES)
    if b"\0" in data:
        raise ValueError(_("The file is not plain text. Save it as UTF-8."))
    return data.decode("utf-8-sig", "replace")


def networks_in(text: str) -> list[str]:
    try:
        networks, bad = reader.read_networks(text)
    except reader.TooMany:
        raise ValueError(_("The list has over %s networks.") % f"{reader.MAX_ENTRIES:,}") from None
    if bad:
        more = [_("The rest was not checked.")] if len(bad) == reader.MAX_BAD_LINES else []
        raise ValueError("\n".join([*map(_in_words, bad), *more]))
    if not networks:
        raise ValueError(_("There is no address or network in this."))
    return networks


def check_whole(text: str, networks: list[str], old: AddressList) -> None:
    """Raises `LooksCutOff`. Lines have no mark for their end, so the stored list is the measure."""
    if reader.is_json(text) and not re.search(r"\}\s*\{", text):
        return  # It is one document, and the parser has seen its end.
    stops_in_a_line = not text.endswith(("\n", "\r", "}"))
    has_shrunk = old.size > max(len(networks), _MOST_TYPED)
    has_half_a_prefix = re.search(r"/[1-3]$", text[-2:])  # `/24` has become `/2`.
    if stops_in_a_line and (has_shrunk or has_half_a_prefix):
        raise LooksCutOff(_("The file looks cut off: it stops in the middle of a line."))
    is_its_beginning = old.networks.startswith("\n".join(networks) + "\n")
    if is_its_beginning and old.size - len(networks) > _MOST_TYPED:
        raise LooksCutOff(_("The file looks cut off: it is only the beginning of the stored list."))


def _in_words(line: reader.BadLine) -> str:
    words = {"number": line.number, "line": printable(line.text[:80]), "network": line.widened}
    if line.is_broken_json:
        return _("The JSON is cut off or invalid, at line %(number)d.") % words
    if line.widened:
        message = _(
            "Line %(number)d, %(line)s, would mean all of %(network)s. Check the number after the "
            "slash. If you mean that network, write it so."
        )
        return message % words
    return _("Line %(number)d is not an address or a network: %(line)s") % words
