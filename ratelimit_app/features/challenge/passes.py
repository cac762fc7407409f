"""Puzzles and passes. A pass is a signed puzzle with its answer, so nothing is stored.

The answer is a number that only the site's secret key gives at once. A browser must try one number
after another, until one has the puzzle's hash.
"""

import hashlib
import re
import secrets

from django.http import parse_cookie
from django.utils.crypto import constant_time_compare, salted_hmac

from ratelimit_app.request.caller import Caller
from ratelimit_app.request.decision import Decision
from ratelimit_app.rules.rates import DAY
from ratelimit_app.rules.rule import VERIFIED_BROWSER, Rule

COOKIE = "ratelimit_pass"
# A rule with this in `only_with` applies only to requests with a pass.
HAS_PASS = f"header:Cookie = *{COOKIE}*"
LIFETIME = 7 * DAY
ANSWERS = 3000  # A browser tries half of them, on average.
ITERATIONS = 200  # Of PBKDF2, for each try.
_PASS = re.compile(r"([0-9]{1,12})\.([0-9a-f]{16})\.[0-9a-f]{32}\.[0-9]+")


def new_puzzle(now: float) -> dict[str, object]:
    """What the page's script needs to earn a pass."""
    puzzle, answer = _signed(str(int(now)), secrets.token_hex(8))
    target = hashlib.pbkdf2_hmac("sha256", puzzle.encode(), str(answer).encode(), ITERATIONS)
    return {
        "puzzle": puzzle,
        "target": target.hex(),
        "answers": ANSWERS,
        "iterations": ITERATIONS,
        "cookie": COOKIE,
        "lifetime": LIFETIME,
    }


def pass_in(cookies: str, now: float) -> str:
    """The id of the valid pass in a Cookie header. Empty if there is none."""
    found = COOKIE in cookies and _PASS.fullmatch(parse_cookie(cookies).get(COOKIE, ""))
    if not found or int(found[1]) + LIFETIME <= now:
        return ""
    puzzle, answer = _signed(found[1], found[2])
    return found[2] if constant_time_compare(found[0], f"{puzzle}.{answer}") else ""


def would_help(decision: Decision, caller: Caller) -> bool:
    """Whether a new pass would lift every limit that refuses this caller."""
    return bool(decision.refusing) and all(
        _lifts(reading.meter.rule, caller) and not (reading.outage or reading.overload)
        for reading in decision.refusing
    )


def _lifts(rule: Rule, caller: Caller) -> bool:
    if caller.pass_id or not caller.can_use_pass(rule):
        return False
    return all(row.rate.amount for row in rule.limits_for(VERIFIED_BROWSER) if row.rate)


def _signed(issued: str, pass_id: str) -> tuple[str, int]:
    """A puzzle and its answer. The signature and the answer are two halves of one HMAC."""
    text = f"{issued}.{pass_id}"
    code = salted_hmac("ratelimit_app.challenge", text, algorithm="sha256").hexdigest()
    return f"{text}.{code[:32]}", int(code[32:], 16) % ANSWERS
