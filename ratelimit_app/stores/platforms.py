"""Whether the platform lets threads run between requests."""

import os

# Set by platforms that may take the CPU away once a response has been sent.
_FREEZING = (
    "AWS_LAMBDA_FUNCTION_NAME",
    "FUNCTIONS_WORKER_RUNTIME",  # Azure Functions.
    "K_SERVICE",  # Cloud Run. Knative sets it too, and there a wrong guess costs only time.
    "VERCEL",  # Only if the project exposes its system variables.
)


def runs_between_requests() -> bool:
    return not any(map(os.environ.get, _FREEZING))
