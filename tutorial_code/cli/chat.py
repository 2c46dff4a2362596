"""--interactive: a chat in the terminal, which keeps its keys from one turn to the next."""

import io
import sys
from argparse import Namespace
from contextlib import closing, suppress
from typing import Any

from ..chats import chat_prompt
from ..generation import stream
from ..models.ready import on_protocol
from ..prompt_cache import PromptCache
from ..trace import Trace
from .output import OrderedOutput
from .settings import constraint_from, load_model, sampling_from, seeded_for
from .signals import Signals
from .terminal import log, say

HELP = "Ctrl-C stops a reply, /clear starts again, and /exit or Ctrl-D leaves."
MOST_KEPT_TOKENS = 65536


class Chat:
    def __init__(self, options: Namespace) -> None:
        self.options, self.sampling = options, sampling_from(options)
        self.constraint = constraint_from(options)
        self.model, self.tokenizer = load_model(options)
        self.ready = on_protocol(self.model)
        context, most = self.ready.context_length, options.max_new_tokens
        if most is not None and most >= context:
            raise ValueError(f"--max-new-tokens {most} fills the model's context of {context}")
        # Old turns give way while a reply still has this much room.
        self.room = context - (min(context // 4, 1024) if most is None else most)
        self.template: dict[str, Any] = {}
        if options.disable_thinking:
            self.template["enable_thinking"] = False
        self.cache = PromptCache(min(context, MOST_KEPT_TOKENS))
        self.output = OrderedOutput("stdout", sys.stdout)
        self._clear()
        # A missing template, a system prompt that is too long or a bad id shows before any typing.
        self._stream(self._ids("Hi", self.room), None).close()

    def run(self, signals: Signals) -> None:
        typed = sys.stdin.isatty()  # or else a script gives the messages, and cannot try again
        if typed:
            with suppress(ImportError):  # Windows has none
                import readline  # noqa: F401  (it gives `input` the arrow keys and a history)
            signals.survive_ctrl_c()
            log(HELP)
        elif isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding="utf-8-sig")
        while True:
            text = ""
            try:
                with signals.allowed():
                    text = _read_message(typed)
                if text.strip() == "/exit":
                    return
                if text.strip() == "/clear":
                    self._clear()
                elif text.strip():
                    self._answer(text, signals)
            except EOFError:
                if typed:
                    log("")
                return
            except KeyboardInterrupt:
                if signals.exit_code:
                    raise
                if not text:
                    log(f"\n{HELP}")
            except (ValueError, MemoryError) as error:
                if not typed:
                    raise
                say(f"error: {error}")

    def _clear(self) -> None:
        system = self.options.system
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self._left_out = 0  # how many tokens of old turns the model no longer sees

    def _ids(self, text: str, room: int | None) -> list[int]:
        messages = [*self.messages, {"role": "user", "content": text}]
        try:
            return chat_prompt(self.tokenizer, messages, max_tokens=room, **self.template)
        except Exception as error:  # A template is a program, and may raise anything.
            reason = str(error).replace("max_tokens=", "the context has room for: ")
            raise ValueError(reason) from error

    def _stream(self, ids: list[int], trace: Trace | None) -> Any:
        most = self.options.max_new_tokens
        longest = self.ready.context_length if most is None else len(ids) + most
        return stream(
            self.model,
            [ids],
            tokenizer=self.tokenizer,
            max_new_tokens=most,
            sampling=[seeded_for(self.sampling, len(self.messages) // 2)],
            stop=self.options.stop,
            constraint=self.constraint,
            prompt_cache=None if self.ready.why_no_cache(longest - 1) else self.cache,
            trace=trace,
        )

    def _answer(self, text: str, signals: Signals) -> None:
        with signals.allowed():
            ids = self._ids(text, self.room)
            left_out = len(self._ids(text, None)) - len(ids)
        if left_out > self._left_out:
            say("note: the context is full, so the model no longer sees the oldest turns")
        self._left_out, reply, done, trace = left_out, "", None, Trace()
        try:
            with closing(self._stream(ids, trace)) as events:
                for event in signals.allowed_between(events):
                    self.output.add(0, event.text)
                    reply, done = reply + event.text, event.completion
        finally:
            if reply or done:  # a reply that was cut short stays, as far as it was shown
                self.messages.append({"role": "user", "content": text})
                self.messages.append({"role": "assistant", "content": reply})
            self.output.add(0, "\n")
        if done and done.finish_reason == "length":
            say(f"note: the reply was cut off at {len(done.token_ids)} tokens")
        if self.options.stats:
            log(
                f"{len(ids)} prompt tokens ({trace.tokens_shared} from the cache), "
                f"{trace.tokens_visible} new tokens in {trace.total_seconds:.2f} s, "
                f"first after {trace.first_token_seconds or 0:.2f} s"
            )


def _read_message(typed: bool) -> str:
    """A line, or several if all but the last end in a backslash."""
    lines: list[str] = []
    while True:
        prompt = ("... " if lines else ">>> ") if typed else ""
        if not sys.stdout.isatty():  # where `input` would write it, among the replies
            print(prompt, end="", file=sys.stderr, flush=True)
            prompt = ""
        try:
            line = input(prompt)
        except EOFError:
            if not lines:
                raise
            return "\n".join(lines)
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            return "\n".join(lines)
