"""Reads the text of `Decision.receipt`."""

import re
from typing import NamedTuple

from ratelimit_app.features.usage.ledger import Window

_RECEIPT = re.compile(r"([0-9]{1,13})-([0-9]{1,16})(?:-([0-9]{1,13})-(7[0-9]{5})-(7[0-9]{5}))?")


class Receipt(NamedTuple):
    """What an earlier call has paid."""

    units: int
    at: int = 0  # In microseconds; 0 if that is not known.
    overage: Window | None = None  # Of the quota that admitted overage then.

    @classmethod
    def of(cls, reserved: int | str) -> "Receipt":
        if not isinstance(reserved, str):
            return cls(reserved)
        if not (found := _RECEIPT.fullmatch(reserved.strip())):
            raise ValueError(
                f"{reserved!r:.40} is not a receipt. Give `decision.receipt`, or a number."
            )
        overage = (int(found[3]), int(found[4]), int(found[5])) if found[3] else None
        return cls(int(found[1]), int(found[2]), overage)
