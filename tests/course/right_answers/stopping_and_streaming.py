"""Right answers to chapter 5 in another style than the course's. Each stands by itself."""


class MyDecoder:
    def __init__(self, decode, prompt_ids):
        self.decode = decode
        self.ids = tuple(prompt_ids)
        self.shown = decode(list(prompt_ids))
        self.waiting = ""

    def add(self, token_id):
        self.ids += (token_id,)
        piece, self.waiting = self.decode(list(self.ids)).removeprefix(self.shown), ""
        while piece.endswith("\ufffd"):
            piece, self.waiting = piece[:-1], self.waiting + "\ufffd"
        self.shown += piece
        return piece

    def flush(self):
        piece, self.waiting = self.waiting, ""
        self.shown += piece
        return piece


def my_held_back(text, stops):
    for start in range(len(text)):
        if any(stop.startswith(text[start:]) for stop in stops):
            return len(text) - start
    return 0


def my_until_stop(pieces, stops):
    text, shown = "", 0
    for piece in pieces:
        text += piece
        starts = [text.index(stop) for stop in stops if stop in text]
        if starts:
            yield text[shown : min(starts)]
            return
        safe = shown
        while safe < len(text) and not any(stop.startswith(text[safe:]) for stop in stops):
            safe += 1
        yield text[shown:safe]
        shown = safe
    if shown < len(text):
        yield text[shown:]


def my_without_thoughts(pieces):
    awaited, held = "<think>", ""
    for piece in pieces:
        out = ""
        for character in piece:
            held += character
            while not awaited.startswith(held):
                if awaited == "<think>":
                    out += held[0]
                held = held[1:]
            if held == awaited:
                awaited, held = "</think>" if awaited == "<think>" else "<think>", ""
        yield out
    yield held if awaited == "<think>" else ""
