"""A report that needs one of only two connections to a warehouse, so that a crowd overloads it."""

import threading
import time

from rest_framework.decorators import api_view
from rest_framework.request import Request
from rest_framework.response import Response

from project.shop.models import Product

SECONDS_A_QUERY = 0.1
warehouse = threading.Semaphore(2)


@api_view(["GET"])
def stock(request: Request) -> Response:
    with warehouse:
        time.sleep(SECONDS_A_QUERY)
    return Response({"products": Product.objects.count()})
