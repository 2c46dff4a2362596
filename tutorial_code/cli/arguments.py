"""The command line's flags, and every check on them that needs no model and no torch."""

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILTERS = ("top_k", "top_p", "min_p", "typical_p")
PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")


class UsageError(Exception):
    """The flags make no sense, alone or together."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)  # argparse would bury it under a screen of usage


def _at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"must be {minimum} or more, not {text}")
        return int(text)

    return integer


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("holds bytes that are not text in this locale") from None
    return text


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="tutorial-code",
        description="Generate text with a language model. Text goes to stdout, all else to stderr.",
        allow_abbrev=False,  # or a new flag could break somebody's script
    )
    _add_prompt_flags(parser.add_argument_group("prompts").add_argument)
    _add_model_flags(parser.add_argument_group("model").add_argument)
    _add_length_flags(parser.add_argument_group("length").add_argument)
    _add_sampling_flags(
        parser.add_argument_group(
            "sampling", "Greedy unless a temperature or a filter is given."
        ).add_argument
    )
    _add_output_flags(parser.add_argument_group("output").add_argument)
    return parser


def _add_prompt_flags(add: Callable[..., object]) -> None:
    add("--prompt", action="append", type=_text, metavar="TEXT", help="a prompt; may be repeated")
    add("--prompts-file", metavar="FILE", help="text, JSON Lines, JSON, CSV or TSV; - is stdin")
    add(
        "--prompts-format",
        choices=["text", "jsonl", "json", "csv", "tsv"],
        help="default: told by name and content",
    )
    add("--chat-template", action="store_true", help="send each prompt as a user's message")
    add("--disable-thinking", action="store_true", help="give the template enable_thinking=False")


def _add_model_flags(add: Callable[..., object]) -> None:
    add(
        "--hf-model",
        default=DEFAULT_MODEL,
        metavar="NAME",
        help="a Hub name or a folder (default: %(default)s)",
    )
    add("--device", default="auto", help="auto (the default), cpu, cuda, cuda:1, mps...")
    add(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        default="float32",
        help="default: %(default)s",
    )
    add(
        "--backend",
        choices=["auto", "scratch", "transformers"],
        default="auto",
        help="whose model code to run (default: ours where it supports the checkpoint)",
    )
    add("--quantize", choices=["int8"], help="store the weights in 8 bits")
    add("--trust-remote-code", action="store_true", help="run code that comes with the checkpoint")
    add(
        "--batch-size",
        type=_at_least(1),
        default=16,
        metavar="N",
        help="how many prompts run at once (default: %(default)s)",
    )


def _add_length_flags(add: Callable[..., object]) -> None:
    add("--max-new-tokens", type=_at_least(0), default=64, metavar="N", help="default: %(default)s")
    add(
        "--stop",
        action="append",
        type=_text,
        default=[],
        metavar="TEXT",
        help="end before this text; may be repeated",
    )
    add(
        "--exact-length",
        action="store_true",
        help="generate exactly --max-new-tokens tokens, check the count and log the text",
    )


def _add_sampling_flags(add: Callable[..., object]) -> None:
    add("--temperature", type=float, metavar="T", help="0 is greedy; 1 if only a filter is given")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 keeps all")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="keep tokens P times as likely as the best")
    add("--typical-p", type=float, metavar="P", help="keep the most typical that add up to P")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages tokens seen")
    add("--frequency-penalty", type=float, metavar="X", help="taken off a logit for each use")
    add("--presence-penalty", type=float, metavar="X", help="taken off a logit for any use")
    add("--seed", type=_at_least(0), metavar="N", help="make sampling repeatable")


def _add_output_flags(add: Callable[..., object]) -> None:
    add("--output", metavar="FILE", help="write JSON Lines here instead of text; - is stdout")
    add("--overwrite", action="store_true", help="let --output replace a file")
    add("--resume", action="store_true", help="carry on from the rows that --output has")
    add("--stats", action="store_true", help="report token counts and speed")
    add("--traceback", action="store_true", help="show where an error came from")


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    options = build_parser().parse_args(arguments)
    if (options.prompt is None) == (options.prompts_file is None):
        raise UsageError("give either --prompt or --prompts-file (see --help)")
    for flag, needed in [
        ("disable_thinking", "chat_template"),
        ("prompts_format", "prompts_file"),
        ("overwrite", "output"),
        ("resume", "output"),
    ]:
        if getattr(options, flag) and not getattr(options, needed):
            raise UsageError(f"--{flag} needs --{needed}".replace("_", "-"))
    if options.resume and options.output == "-":
        raise UsageError("--resume needs --output to be a file, not stdout")
    if options.exact_length and options.max_new_tokens == 0:
        raise UsageError("--exact-length needs a positive --max-new-tokens")
    if options.exact_length and options.stop:
        raise UsageError("--exact-length never stops early, so it cannot take --stop")
    for name in ("hf_model", "prompts_file", "output"):
        if getattr(options, name) == "":  # usually a shell variable that was never set
            raise UsageError(f"--{name} is empty".replace("_", "-"))
    if "" in options.stop:
        raise UsageError("--stop is empty")
    return options


def flags_that_shape_rows(options: argparse.Namespace) -> dict[str, Any]:
    """The flags that --resume must find unchanged. A job may move, or take a smaller batch."""
    names = ["hf_model", "dtype", "quantize", "chat_template", "disable_thinking", "max_new_tokens"]
    names += ["stop", "exact_length", "temperature", *FILTERS, *PENALTIES, "seed"]
    flags = {"--" + name.replace("_", "-"): getattr(options, name) for name in names}
    if os.path.isdir(options.hf_model):
        flags["--hf-model"] = os.path.realpath(options.hf_model)
    return flags
