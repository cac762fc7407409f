"""Whether the platform lets threads run between requests."""

import os

# Set by AWS Lambda, Cloud Run and Vercel, which take the CPU away once a response has been sent.
_FREEZING = ("AWS_LAMBDA_FUNCTION_NAME", "K_SERVICE", "VERCEL")


def runs_between_requests() -> bool:
    return not any(map(os.environ.get, _FREEZING))
