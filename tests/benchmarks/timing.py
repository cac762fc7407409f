"""Time several things side by side, so that a machine's slow moments fall on all of them."""

import random
import statistics
import time

ROUNDS = 100
CALLS_PER_ROUND = 200
missed = []


def time_rounds(contenders):
    """Map each contender's name to its microseconds per call in every round."""
    order = list(contenders)
    shuffle = random.Random(0).shuffle
    rounds = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        shuffle(order)
        for name in order:
            call = contenders[name]
            call.before_round()
            start = time.perf_counter()
            for _ in range(CALLS_PER_ROUND):
                call()
            rounds[name].append((time.perf_counter() - start) / CALLS_PER_ROUND * 1e6)
    return rounds


def added_time(rounds, baseline):
    """The quartiles of what was added to the baseline of the same round."""
    return statistics.quantiles(each - base for each, base in zip(rounds, baseline, strict=True))


def report(figure, what):
    print(f"  {figure:.3g} {what}")


def judge(figure, what, at_most):
    _note(figure <= at_most, figure, what, f"at most {at_most}")


def judge_at_least(figure, what, least):
    _note(figure >= least, figure, what, f"at least {least}")


def _note(met, figure, what, target):
    print(f"  {figure:.3g} {what}; the target of {target} is {'met' if met else 'MISSED'}")
    if not met:
        missed.append(what)
