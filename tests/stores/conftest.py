import pytest

from tests.stores.harness import Bench


@pytest.fixture(params=["redis", "memory"])
def bench(request, redis_server):
    return Bench(redis_server if request.param == "redis" else None)
