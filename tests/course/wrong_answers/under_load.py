"""Typical wrong answers to chapter 16, each named `exercise__slip`."""

import math
from functools import partial

from tutorial_code.minimal_engine import extend, release, run


def percentile__rounds_down(values, p):
    return sorted(values)[p * len(values) // 100 - 1]


def percentile__counts_from_one(values, p):
    return sorted(values)[min(p * len(values) // 100, len(values) - 1)]


def percentile__sorts_the_callers_list(values, p):
    values.sort()
    return values[math.ceil(p * len(values) / 100) - 1]


def admit_with(model, pool, running, waiting, seats, budget, slip):
    old = len(running)
    while waiting and len(running) < seats:
        if not extend(pool, waiting[0].page_table, len(waiting[0].ids)):
            if slip == "returns_without_reading":
                return
            break
        running.append(waiting.popleft())
    order = {"reads_only_newcomers": running[old:], "reads_newest_first": running[::-1]}
    for request in order.get(slip, running):
        count = min(budget, len(request.ids) - request.held - (slip != "reads_the_last_token"))
        if count:
            run(model, pool, [request], count)
        if slip != "gives_each_the_whole_budget":
            budget -= count


admit_in_chunks__returns_without_reading = partial(admit_with, slip="returns_without_reading")
admit_in_chunks__reads_only_newcomers = partial(admit_with, slip="reads_only_newcomers")
admit_in_chunks__reads_newest_first = partial(admit_with, slip="reads_newest_first")
admit_in_chunks__reads_the_last_token = partial(admit_with, slip="reads_the_last_token")
admit_in_chunks__gives_each_the_whole_budget = partial(
    admit_with, slip="gives_each_the_whole_budget"
)


def make_room_with(pool, running, waiting, slip):
    for request in list(running):
        if request not in running and slip == "extends_the_preempted":
            extend(pool, request.page_table, len(request.ids))
        while request in running and not extend(pool, request.page_table, len(request.ids)):
            victim = request if slip == "preempts_whoever_asks" else running[-1]
            running.remove(victim)
            release(pool, victim.page_table)
            if slip != "still_counts_the_keys":
                victim.held = 0
            (waiting.append if slip == "goes_to_the_back" else waiting.appendleft)(victim)
            if slip == "does_not_try_again":
                break


make_room__extends_the_preempted = partial(make_room_with, slip="extends_the_preempted")
make_room__preempts_whoever_asks = partial(make_room_with, slip="preempts_whoever_asks")
make_room__still_counts_the_keys = partial(make_room_with, slip="still_counts_the_keys")
make_room__goes_to_the_back = partial(make_room_with, slip="goes_to_the_back")
make_room__does_not_try_again = partial(make_room_with, slip="does_not_try_again")


def cancel__keeps_the_pages(pool, running, waiting, request):
    (running if request in running else waiting).remove(request)


def cancel__expects_to_find_it(pool, running, waiting, request):
    (running if request in running else waiting).remove(request)
    release(pool, request.page_table)
