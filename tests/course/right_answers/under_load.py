"""Right answers to chapter 16, in another style than the course's."""

from tutorial_code import minimal_engine


def my_percentile(values, p):
    return min(x for x in values if 100 * sum(y <= x for y in values) >= p * len(values))


def my_admit_in_chunks(model, pool, running, waiting, seats, budget):
    for request in list(waiting)[: seats - len(running)]:
        if not minimal_engine.extend(pool, request.page_table, len(request.ids)):
            break
        waiting.remove(request)
        running.append(request)
    reading = [r for r in running if r.held < len(r.ids) - 1]
    while reading and budget:
        request = reading.pop(0)
        T = len(request.ids[request.held : -1][:budget])
        minimal_engine.run(model, pool, [request], T)
        budget -= T


def my_make_room(pool, running, waiting):
    served = 0
    while served < len(running):
        if minimal_engine.extend(pool, running[served].page_table, len(running[served].ids)):
            served += 1
        else:
            waiting.appendleft(running.pop())
            minimal_engine.release(pool, waiting[0].page_table)
            waiting[0].held = 0


def my_cancel(pool, running, waiting, request):
    if request in waiting:
        waiting.remove(request)
    elif request in running:
        running[:] = [other for other in running if other is not request]
        minimal_engine.release(pool, request.page_table)
        request.held = 0
