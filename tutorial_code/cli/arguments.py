"""The command line's flags, and every check on them that needs no model and no torch."""

import argparse
import hashlib
import io
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNLIMITED = "unlimited"
FILTERS = ("top_k", "top_p", "min_p", "typical_p")
PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
CONSTRAINTS = ("choice", "regex", "grammar", "json_schema")
SAMPLING = ("temperature", *FILTERS, *PENALTIES, "seed", "logit_bias")
# A flag, and those that it cannot be used with.
CLASHES = {
    "interactive": (
        *("prompt", "prompts_file", "output", "top_logprobs", "exact_length", "n"),
        *("num_beams", "window"),
    ),
    "num_beams": (*SAMPLING, "window"),
    **{kind: (*CONSTRAINTS[:i], "stop", "exact_length") for i, kind in enumerate(CONSTRAINTS)},
}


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


def _limit(text: str) -> int | str:
    if text != UNLIMITED and not text.lstrip("+-").isdecimal():
        raise argparse.ArgumentTypeError(f"must be a number or {UNLIMITED}, not {text!r}")
    return text if text == UNLIMITED else _at_least(0)(text)


def _bias(text: str) -> tuple[int, float]:
    token_id, _, amount = text.partition("=")
    with suppress(ValueError):
        if int(token_id) >= 0 and float(amount) < math.inf:
            return int(token_id), float(amount)
    raise argparse.ArgumentTypeError(f"must be like 13=2.5 or 13=-inf, not {text!r}")


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise argparse.ArgumentTypeError("holds bytes that are not text in this locale") from None
    return text


def _file_text(name: str) -> str:
    try:
        data = Path(name).read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), encoding=json.detect_encoding(data)).read()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"needs a file, but {name!r}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise argparse.ArgumentTypeError(f"{name!r} is not UTF-8: save it as that") from None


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
    _add_steering_flags(parser.add_argument_group("beams, constraints and the window").add_argument)
    _add_output_flags(parser.add_argument_group("output").add_argument)
    return parser


def _add_prompt_flags(add: Callable[..., object]) -> None:
    add(
        "--prompt",
        action="append",
        type=_text,
        metavar="TEXT",
        help="the text to continue; may be repeated",
    )
    add(
        "--prompts-file",
        metavar="FILE",
        help="read prompts from text, JSON Lines, JSON, CSV or TSV; - is stdin",
    )
    add(
        "--prompts-format",
        choices=["text", "jsonl", "json", "csv", "tsv"],
        help="the format of --prompts-file (default: told by its name and content)",
    )
    add("--interactive", action="store_true", help="chat in the terminal, a message a line")
    add(
        "--system",
        type=_text,
        metavar="TEXT",
        help="the system prompt of the chat, or of every prompt; turns on --chat-template",
    )
    add("--chat-template", action="store_true", help="send each prompt as a user's message")
    add(
        "--disable-thinking",
        action="store_true",
        help="ask a reasoning model to answer without thinking first",
    )
    add(
        "--allow-control-tokens",
        action="store_true",
        help="let a message spell a control token, such as <|im_end|>, which otherwise stays text",
    )


def _add_model_flags(add: Callable[..., object]) -> None:
    add(
        "--hf-model",
        default=DEFAULT_MODEL,
        metavar="NAME",
        help="the model to run: a Hub name or a folder (default: %(default)s)",
    )
    add("--revision", metavar="REF", help="take --hf-model from this branch, tag or commit")
    add("--adapter", metavar="NAME", help="merge this LoRA adapter: a Hub name or a folder")
    add(
        "--device",
        default="auto",
        help="where the model runs: cpu, cuda:1, mps... (default: a GPU, if it is not Apple's)",
    )
    add(
        "--dtype",
        choices=["bfloat16", "float16", "float32"],
        default="float32",
        help="the type of number to compute in (default: %(default)s)",
    )
    add(
        "--backend",
        choices=["auto", "scratch", "transformers", "numba"],
        default="auto",
        help="whose model code to run (default: ours where it supports the checkpoint)",
    )
    add(
        "--quantize",
        choices=["int8", "int4"],
        help="store the weights in 8 bits, or with --backend numba in 4",
    )
    add("--trust-remote-code", action="store_true", help="run code that comes with the checkpoint")
    add(
        "--batch-size",
        type=_at_least(1),
        default=16,
        metavar="N",
        help="how many rows run at once (default: %(default)s)",
    )


def _add_length_flags(add: Callable[..., object]) -> None:
    add(
        "--max-new-tokens",
        type=_limit,
        metavar="N",
        help=f"the most tokens to add (default: 64, and {UNLIMITED} in a chat); {UNLIMITED} "
        "goes on until a stop, or until the context is full",
    )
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
    add(
        "--temperature",
        type=float,
        metavar="T",
        help="divide the logits by T; 0 is greedy (default: 1 if a filter is given)",
    )
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens; 0 or -1 keeps all")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="keep tokens P times as likely as the best")
    add("--typical-p", type=float, metavar="P", help="keep the most typical that add up to P")
    add("--repetition-penalty", type=float, metavar="X", help="above 1 discourages tokens seen")
    add(
        "--frequency-penalty",
        type=float,
        metavar="X",
        help="take X off a token's logit for each use",
    )
    add(
        "--presence-penalty",
        type=float,
        metavar="X",
        help="take X off a token's logit once it is used",
    )
    add(
        "--logit-bias",
        action="append",
        type=_bias,
        default=[],
        metavar="ID=X",
        help="add X to this token's logit; -inf bans it; may be repeated",
    )
    add("--n", type=_at_least(1), default=1, metavar="N", help="make N rows for each prompt")
    add("--seed", type=_at_least(0), metavar="N", help="make sampling repeatable")


def _add_steering_flags(add: Callable[..., object]) -> None:
    add("--num-beams", type=_at_least(1), metavar="N", help="search with N beams")
    add(
        "--length-penalty",
        type=float,
        metavar="X",
        help="divide a beam's score by its length to this power (default: 1)",
    )
    add(
        "--choice",
        action="append",
        type=_text,
        metavar="TEXT",
        help="the new text must be one of these; repeat it for each",
    )
    add("--regex", type=_text, metavar="PATTERN", help="the new text must match this in full")
    add("--grammar", type=_file_text, metavar="FILE", help="it must follow this Lark grammar")
    add("--json-schema", type=_file_text, metavar="FILE", help="it must be JSON of this schema")
    add(
        "--json-whitespace",
        choices=["spaced", "compact", "flexible"],
        help="the white space in that JSON (default: spaced)",
    )
    add(
        "--window",
        type=_at_least(1),
        metavar="W",
        help="see only the last W tokens and the sinks, and so run on past the context",
    )
    add("--sinks", type=_at_least(0), metavar="N", help="keep the first N in sight (default: 4)")


def _add_output_flags(add: Callable[..., object]) -> None:
    add("--output", metavar="FILE", help="write JSON Lines here instead of text; - is stdout")
    add(
        "--top-logprobs",
        type=_at_least(1),
        metavar="K",
        help="add to --output each token's log-probability, and the K likeliest at its place",
    )
    add("--overwrite", action="store_true", help="let --output replace a file")
    add("--resume", action="store_true", help="carry on from the rows that --output has")
    add(
        "--assume-same-job",
        action="store_true",
        help="let --resume keep, unchecked, rows whose model is not on record",
    )
    add("--stats", action="store_true", help="report token counts and speed")
    add("--traceback", action="store_true", help="show where an error came from")


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = build_parser()
    options = parser.parse_args(arguments)
    given = {name for name, value in vars(options).items() if value != parser.get_default(name)}
    for flag, others in CLASHES.items():
        if flag in given and (other := next((name for name in others if name in given), None)):
            raise UsageError(f"--{flag} cannot take --{other}".replace("_", "-"))
    if options.max_new_tokens is None and not options.interactive:
        options.max_new_tokens = 64
    elif options.max_new_tokens == UNLIMITED:
        options.max_new_tokens = None
    if options.top_k == -1:
        options.top_k = 0  # so that --resume takes them for the same
    if options.interactive or options.system is not None:
        options.chat_template = True
    if not options.interactive and (options.prompt is None) == (options.prompts_file is None):
        raise UsageError("give either --prompt or --prompts-file, or --interactive (see --help)")
    for flag, needed in [
        ("disable_thinking", "chat_template"),
        ("prompts_format", "prompts_file"),
        ("top_logprobs", "output"),
        ("overwrite", "output"),
        ("resume", "output"),
        ("assume_same_job", "resume"),
        ("length_penalty", "num_beams"),
        ("json_whitespace", "json_schema"),
        ("sinks", "window"),
    ]:
        if flag in given and getattr(options, needed) in (None, False):
            raise UsageError(f"--{flag} needs --{needed}".replace("_", "-"))
    if options.num_beams and options.n > options.num_beams:
        raise UsageError(f"--n {options.n} is more than --num-beams {options.num_beams}")
    if options.resume and options.output == "-":
        raise UsageError("--resume needs --output to be a file, not stdout")
    if options.exact_length and not options.max_new_tokens:
        raise UsageError("--exact-length needs a positive --max-new-tokens")
    if options.exact_length and options.stop:
        raise UsageError("--exact-length never stops early, so it cannot take --stop")
    for name in ("hf_model", "revision", "adapter", "prompts_file", "output", "regex"):
        if getattr(options, name) == "":  # usually a shell variable that was never set
            raise UsageError(f"--{name} is empty".replace("_", "-"))
    if "" in options.stop:
        raise UsageError("--stop is empty")
    if len(dict(options.logit_bias)) < len(options.logit_bias):
        raise UsageError("--logit-bias names an id twice")
    return options


def flags_that_shape_rows(options: argparse.Namespace) -> dict[str, Any]:
    """The flags that --resume must find unchanged. The model is known by its files instead."""
    names = ["system", "dtype", "quantize", "chat_template", "disable_thinking", "max_new_tokens"]
    names += ["stop", "exact_length", "temperature", *FILTERS, *PENALTIES, "seed"]
    names += ["top_logprobs", "num_beams", "length_penalty", *CONSTRAINTS]
    names += ["json_whitespace", "window", "sinks"]
    flags = {"--" + name.replace("_", "-"): getattr(options, name) for name in names}
    flags["--allow-control-tokens"] = options.allow_control_tokens or None
    flags["--trust-remote-code"] = options.trust_remote_code or None
    # Our kernels quantize in a way of their own. Otherwise, backends differ only in rounding.
    flags["--backend"] = "numba" if options.quantize and options.backend == "numba" else None
    flags["--n"] = options.n if options.n > 1 else None
    flags["--logit-bias"] = [f"{i}={amount}" for i, amount in sorted(options.logit_bias)] or None
    if options.max_new_tokens is None:
        flags["--max-new-tokens"] = UNLIMITED
    for flag in ("--grammar", "--json-schema"):
        if flags[flag] is not None:
            flags[flag] = f"the text with digest {hashlib.sha256(flags[flag].encode()).hexdigest()}"
    return {flag: value for flag, value in flags.items() if value is not None}
