"""Each case prints its figures and returns whether it met its target."""

import statistics

from django.conf import settings

from tests.benchmarks import site, timing

OURS = "ratelimit_app"
LIMITS = "limits, fixed window"
MIDDLEWARE = {
    OURS: "ratelimit_app.middleware.RateLimitMiddleware",
    LIMITS: "tests.benchmarks.peers.limits_middleware",
}


def script_calls(redis):
    scripts = redis.client.info("commandstats").get("cmdstat_evalsha", {})
    return scripts.get("calls", 0) - scripts.get("failed_calls", 0)


def compare(redis, script_calls_per_request):
    """Print and return the median microseconds that each of the named limiters adds."""
    callers = {name: site.Caller(MIDDLEWARE[name]) for name in script_calls_per_request}
    callers["no limiter"] = site.Caller()
    for caller in callers.values():
        for _ in site.ADDRESSES:
            caller()

    before = script_calls(redis)
    rounds = timing.time_rounds(callers)
    # A limiter that matched no rule, or gave up on Redis, would look fast.
    expected = sum(script_calls_per_request.values()) * timing.ROUNDS * timing.CALLS_PER_ROUND
    made = script_calls(redis) - before
    assert made == expected, f"Redis ran {made} scripts, not {expected}"

    baseline = rounds.pop("no limiter")
    print(f"  {'no limiter':<22}{statistics.median(baseline):6.1f} µs a request")
    added = {}
    for name, times in rounds.items():
        low, added[name], high = timing.added_time(times, baseline)
        print(f"  {name:<22}{added[name]:+6.1f} µs (quartiles {low:.1f} to {high:.1f})")
    return added


def judge(ratio, of, at_most):
    met = ratio <= at_most
    print(f"  {ratio:.3f} of {of}; the target of at most {at_most} is {'met' if met else 'MISSED'}")
    return met


def three_limits(folder, redis):
    print("\nThree limits, keyed by address, every request admitted")
    settings.BENCHMARK_RATES = ["1000/minute", "10000/hour", "100000/day"]
    limits = [{"rate": rate} for rate in settings.BENCHMARK_RATES]
    site.import_rules(
        folder, [{"name": "api", "paths": ["/api/**"], "key": ["ip"], "limits": limits}]
    )
    added = compare(redis, {OURS: 1, LIMITS: 3})
    return judge(added[OURS] / added[LIMITS], of="what limits adds", at_most=0.6)


ALL = [three_limits]
