"""The command line. docs/cli.md describes it.

torch takes seconds to import, so it waits until the flags and the prompts have been checked.
"""

import io
import os
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from .arguments import UsageError, parse_arguments
from .output import OrderedOutput, check_output_path, say
from .prompt_files import PromptFile, PromptRecord, open_prompts

# What a shell reports for a program that one of these signals ended.
INTERRUPTED, PIPE_CLOSED = 128 + 2, 128 + 13


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. Whatever goes wrong becomes one line on stderr and an exit code."""
    _use_utf8()
    try:
        options = parse_arguments(arguments)
    except UsageError as error:
        say(f"error: {error}")
        return 2
    try:
        with _warnings_as_notes():
            _run(options)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except KeyboardInterrupt as interrupt:
        say("; ".join(["interrupted", *getattr(interrupt, "__notes__", [])]))
        return INTERRUPTED
    except Exception as error:
        if options.traceback:
            traceback.print_exc()
        say("; ".join([f"error: {_describe(error)}", *getattr(error, "__notes__", [])]))
        return 1
    return 0


def _run(options: Namespace) -> None:
    path = None if options.output in (None, "-") else Path(options.output)
    if path:
        check_output_path(path, options.overwrite, options.prompts_file)
    with ExitStack() as stack:
        prompts: list[PromptRecord] | PromptFile
        if options.prompts_file:
            file_format = options.prompts_format or "auto"
            prompts = stack.enter_context(open_prompts(options.prompts_file, file_format))
        else:
            numbered = enumerate(options.prompt, start=1)
            prompts = [PromptRecord(content=text, origin=f"prompt {n}") for n, text in numbered]

        from .job import Job

        job = Job(options, prompts)
        output = stack.enter_context(closing(OrderedOutput(path, options.overwrite)))
        try:
            job.write_to(output)
        except (Exception, KeyboardInterrupt) as error:
            if options.output and not isinstance(error, OSError):
                error.add_note(output.save_finished_rows())
            raise


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, ValueError | OSError | MemoryError | ImportError) and str(error):
        return str(error).replace("trust_remote_code=True", "--trust-remote-code")
    return f"{type(error).__name__}: {error} (--traceback shows where)"


def _use_utf8() -> None:
    """Pipes and files get UTF-8 whatever the locale; a terminal gets what it can show."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


@contextmanager
def _warnings_as_notes() -> Iterator[None]:
    """Show each warning once, without the file and line that mean nothing to this user."""
    seen = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            say(f"note: {message}")

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield
