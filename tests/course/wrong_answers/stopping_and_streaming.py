"""Typical wrong answers to chapter 5, each named `exercise__slip`."""

import re

from tutorial_code.stopping import BROKEN, StopStrings, TextDecoder, held_back


class Decoder__decodes_each_token_alone:
    def __init__(self, decode, prompt_ids):
        self.decode = decode

    def add(self, token_id):
        return self.decode([token_id])

    def flush(self):
        return ""


class Decoder__forgets_the_prompt(TextDecoder):
    def __init__(self, decode, prompt_ids):
        super().__init__(decode)


class Decoder__never_flushes(TextDecoder):
    def flush(self):
        return ""


class Decoder__holds_whole_text_too:
    def __init__(self, decode, prompt_ids):
        self.decode, self.ids, self.given = decode, list(prompt_ids), len(decode(prompt_ids))

    def add(self, token_id):
        self.ids.append(token_id)
        return "" if self.decode(self.ids).endswith(BROKEN) else self.flush()

    def flush(self):
        piece = self.decode(self.ids)[self.given :]
        self.given += len(piece)
        return piece


class Decoder__counts_the_mark_as_given(Decoder__holds_whole_text_too):
    def add(self, token_id):
        self.ids.append(token_id)
        return self.flush().rstrip(BROKEN)


class Decoder__adds_to_the_prompt(TextDecoder):
    def __init__(self, decode, prompt_ids):
        super().__init__(decode, prompt_ids)
        self.ids = prompt_ids

    def add(self, token_id):
        self.ids.append(token_id)
        return super().add(token_id)


def held_back__takes_the_shortest(text, stops):
    return min((n for s in stops for n in range(1, len(s)) if text.endswith(s[:n])), default=0)


def held_back__knows_one_stop(text, stops):
    return held_back(text, stops[:1])


def held_back__needs_a_match(text, stops):
    return max(n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n]))


def until_stop__holds_nothing_back(pieces, stops):
    for piece in pieces:
        watch = StopStrings(stops)
        yield watch.add(piece, last=True)
        if watch.found:
            return


def until_stop__loses_what_it_holds(pieces, stops):
    watch = StopStrings(stops)
    for piece in pieces:
        yield watch.add(piece)
        if watch.found:
            return


def until_stop__reads_every_piece_first(pieces, stops):
    return until_stop__loses_what_it_holds(list(pieces), stops)


def until_stop__reads_one_piece_more(pieces, stops):
    watch = StopStrings(stops)
    for piece in pieces:
        if watch.found:
            return
        yield watch.add(piece)
    if not watch.found:
        yield watch.add("", last=True)


def until_stop__takes_the_first_in_the_list(pieces, stops):
    held = ""
    for piece in pieces:
        text = held + piece
        for stop in stops:
            if stop in text:
                yield text[: text.index(stop)]
                return
        safe = len(text) - held_back(text, stops)
        held = text[safe:]
        yield text[:safe]
    yield held


def without_thoughts__expects_whole_tags(pieces):
    thinking = False
    for piece in pieces:
        thinking |= piece == "<think>"
        yield "" if thinking else piece
        thinking &= piece != "</think>"
    yield ""


def without_thoughts__loses_what_it_holds(pieces):
    tags, thinking, held = ["<think>", "</think>"], False, ""
    for piece in pieces:
        text, out = held + piece, ""
        while tags[thinking] in text:
            before, _, text = text.partition(tags[thinking])
            out += "" if thinking else before
            thinking = not thinking
        safe = len(text) - held_back(text, [tags[thinking]])
        held = text[safe:]
        yield out if thinking else out + text[:safe]
    yield ""


def without_thoughts__reads_every_piece_first(pieces):
    pieces = list(pieces)
    *shown, _ = without_thoughts__loses_what_it_holds(pieces)
    yield from shown
    [*_, released, _] = without_thoughts__loses_what_it_holds([*pieces, "."])
    yield released.removesuffix(".")


def without_thoughts__toggles_on_either_tag(pieces):
    thinking, held = False, ""
    for piece in pieces:
        *parts, text = re.split("</?think>", held + piece)
        out = ""
        for part in parts:
            out += "" if thinking else part
            thinking = not thinking
        safe = len(text) - held_back(text, ["<think>", "</think>"])
        held = text[safe:]
        yield out if thinking else out + text[:safe]
    yield "" if thinking else held


class Decoder__holds_only_one_mark(Decoder__holds_whole_text_too):
    def add(self, token_id):
        self.ids.append(token_id)
        piece = self.decode(self.ids).removesuffix(BROKEN)[self.given :]
        self.given += len(piece)
        return piece
