"""A streamed endpoint that is priced in tokens. A list of words stands in for a language model."""

import random
import time
from collections.abc import Iterator

from django.http import StreamingHttpResponse
from rest_framework.decorators import api_view
from rest_framework.request import Request

from ratelimit_app import api

SENTENCE = "Warm the pot, use water just off the boil, and give the leaves three minutes."
ADVICE = SENTENCE.split()
TOKENS_A_WORD = 10
MOST_WORDS = 40


@api_view(["GET"])
def advice(request: Request) -> StreamingHttpResponse:
    api.charge(request, MOST_WORDS * TOKENS_A_WORD, unit="tokens")

    def words() -> Iterator[str]:
        used = 0
        try:
            for number in range(random.randint(len(ADVICE), MOST_WORDS)):
                time.sleep(0.01)
                used += TOKENS_A_WORD
                yield f"{ADVICE[number % len(ADVICE)]} "
        finally:
            api.settle(request, used, unit="tokens")

    return StreamingHttpResponse(words(), content_type="text/plain")
