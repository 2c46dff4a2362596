"""Typical wrong answers to chapter 8, each named `exercise__slip`."""

from functools import partial

from tutorial_code.minimal_engine import PagedCache, extend, release, run


def fork__shares_the_last_page(pool, table, held):
    for page in table:
        pool.users[page] += 1
    return list(table)


def fork__copies_no_keys(pool, table, held):
    new_table = table[: held // pool.page_size]
    for page in new_table:
        pool.users[page] += 1
    pool.extend(new_table, held)
    return new_table


def fork__counts_no_users(pool, table, held):
    new_table = table[: held // pool.page_size]
    pool.extend(new_table, held)
    for pair in pool.stores.values():
        for store in pair:
            store[new_table[-1]] = store[table[-1]]
    return new_table


def attend_in_place__averages_the_pages(q, keys, values, table, length):
    parts = [(keys[page] @ q / len(q) ** 0.5).softmax(-1) @ values[page] for page in table]
    return sum(parts) / len(parts)


def attend_in_place__reads_unused_slots(q, keys, values, table, length):
    k, v = keys[table].flatten(0, 1), values[table].flatten(0, 1)
    return (k @ q / len(q) ** 0.5).softmax(-1) @ v


def attend_in_place__overflows(q, keys, values, table, length):
    k, v = keys[table].flatten(0, 1)[:length], values[table].flatten(0, 1)[:length]
    weights = (k @ q / len(q) ** 0.5).exp()
    return weights @ v / weights.sum()


def attend_in_place__gathers(q, keys, values, table, length):
    k, v = keys[table].flatten(0, 1)[:length], values[table].flatten(0, 1)[:length]
    return (k @ q / len(q) ** 0.5).softmax(-1) @ v


def extend_with(pool, table, tokens, slip):
    wanted = (tokens + pool.page_size - 1) // pool.page_size - len(table)
    if slip == "rounds_down":
        wanted = tokens // pool.page_size - len(table)
    if slip == "takes_one_too_many":
        wanted = tokens // pool.page_size + 1 - len(table)
    free = [page for page, users in enumerate(pool.users) if users == 0]
    if wanted > len(free) and slip != "takes_what_there_is":
        return False
    for page in free[: wanted if slip == "slices_by_a_negative_number" else max(wanted, 0)]:
        pool.users[page] = int(slip != "counts_no_user")
        table.append(page)
    return wanted <= len(free)


extend__rounds_down = partial(extend_with, slip="rounds_down")
extend__takes_one_too_many = partial(extend_with, slip="takes_one_too_many")
extend__takes_what_there_is = partial(extend_with, slip="takes_what_there_is")
extend__slices_by_a_negative_number = partial(extend_with, slip="slices_by_a_negative_number")
extend__counts_no_user = partial(extend_with, slip="counts_no_user")


class PagedCache__uses_the_first_rows_pages(PagedCache):
    def __init__(self, pool, page_tables):
        super().__init__(pool, page_tables[:1].expand_as(page_tables))


class PagedCache__makes_new_stores_each_time(PagedCache):
    def update(self, layer, k, v, positions):
        self.pool.stores.pop(layer, None)
        return super().update(layer, k, v, positions)


class PagedCache__returns_only_the_new_keys(PagedCache):
    def update(self, layer, k, v, positions):
        super().update(layer, k, v, positions)
        return k, v


def admit_with(model, pool, running, waiting, seats, slip):
    for request in list(waiting):
        if len(running) >= seats + (slip == "adds_a_seat"):
            return
        if not extend(pool, request.page_table, len(request.ids) - (slip == "is_a_slot_short")):
            if slip == "jumps_the_queue":
                continue
            return
        waiting.remove(request)
        running.append(request)
        T = len(request.ids) - (slip != "reads_the_last_token")
        if T or slip == "runs_no_tokens":
            run(model, pool, [request], T)
        if slip == "admits_only_one":
            return


admit__adds_a_seat = partial(admit_with, slip="adds_a_seat")
admit__is_a_slot_short = partial(admit_with, slip="is_a_slot_short")
admit__jumps_the_queue = partial(admit_with, slip="jumps_the_queue")
admit__reads_the_last_token = partial(admit_with, slip="reads_the_last_token")
admit__runs_no_tokens = partial(admit_with, slip="runs_no_tokens")
admit__admits_only_one = partial(admit_with, slip="admits_only_one")


def decode_with(model, pool, requests, slip):
    finished = []
    for r, token in zip(list(requests), run(model, pool, requests, 1).argmax(-1), strict=True):
        r.ids.append(token if slip == "appends_tensors" else int(token))
        stops = token == r.stop_id and slip != "ignores_the_stop_id"
        if slip == "finds_the_stop_id_in_the_prompt":
            stops = r.stop_id in r.ids
        if slip == "uses_one_stop_id_for_all":
            stops = token == requests[0].stop_id
        if stops or len(r.ids) == r.max_length + (slip == "ends_late"):
            finished.append(r)
            if slip != "keeps_the_pages":
                release(pool, r.page_table)
            if slip == "changes_the_list":
                requests.remove(r)
    return finished


decode__appends_tensors = partial(decode_with, slip="appends_tensors")
decode__ignores_the_stop_id = partial(decode_with, slip="ignores_the_stop_id")
decode__ends_late = partial(decode_with, slip="ends_late")
decode__keeps_the_pages = partial(decode_with, slip="keeps_the_pages")
decode__changes_the_list = partial(decode_with, slip="changes_the_list")
decode__finds_the_stop_id_in_the_prompt = partial(
    decode_with, slip="finds_the_stop_id_in_the_prompt"
)
decode__uses_one_stop_id_for_all = partial(decode_with, slip="uses_one_stop_id_for_all")
