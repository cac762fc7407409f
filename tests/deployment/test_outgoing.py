"""Several processes that call one provider."""

import json
from concurrent.futures import ThreadPoolExecutor

from tests.servers import wait_until

WORKER = """
import json, time
from ratelimit_app.api import Limiter
provider, calls = Limiter("20/second", name="provider", burst=1), []
while (decision := provider.wait(timeout=30)) and provider_is_open():
    calls.append(decision.now / 1e6)
print(json.dumps(calls))
"""


def test_a_pause_stops_every_worker(site, site_redis):
    redis = site_redis.client
    is_open = (
        f"import redis; r = redis.from_url({site_redis.url!r})\n"
        "def provider_is_open(): return r.incr('calls') and not r.exists('done')\n"
    )
    pause = (
        "from ratelimit_app.api import Limiter\n"
        "print(Limiter('20/second', name='provider', burst=1).pause(seconds=4).now / 1e6)"
    )
    with ThreadPoolExecutor(3) as pool:
        try:
            workers = [
                pool.submit(site.manage, "shell", "-v0", "-c", is_open + WORKER) for _ in range(3)
            ]
            wait_until(lambda: int(redis.get("calls") or 0) > 60, seconds=60)
            paused_at = float(site.manage("shell", "-v0", "-c", pause))
            before = int(redis.get("calls"))
            wait_until(lambda: int(redis.get("calls")) > before + 30, seconds=60)
        finally:
            redis.set("done", 1)
    calls = [[at - paused_at for at in json.loads(each.result())] for each in workers]
    assert not [at for own in calls for at in own if 0 < at < 4]
    assert all(own[-1] >= 4 for own in calls)


def test_a_short_script_reports_a_missing_rule(site):
    site.shell("from ratelimit_app.api import Limiter; Limiter(rule='provder').spend()")
    site.shell("assert '“provder”' in Alert.objects.get(kind='missing').text")
