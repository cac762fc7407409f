"""What a browser does with a challenge."""

import hashlib
import re

HTML = {"Accept": "text/html,*/*", "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) Firefox/140.0"}


def puzzle_in(response):
    return dict(re.findall(r'data-(\w+)="([^"]*)"', response.text))


def solve(response):
    """The pass that the page's puzzle gives."""
    found = puzzle_in(response)
    puzzle, iterations = found["puzzle"], int(found["iterations"])
    for number in range(int(found["answers"])):
        tried = hashlib.pbkdf2_hmac("sha256", puzzle.encode(), b"%d" % number, iterations)
        if tried.hex() == found["target"]:
            return f"{puzzle}.{number}"
    raise AssertionError("The puzzle has no answer.")
