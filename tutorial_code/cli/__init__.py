"""The command line. docs/cli.md describes it.

torch takes seconds to import, so it waits until the flags and the prompts have been checked.
"""

import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from .arguments import UsageError, parse_arguments
from .output_files import ResultFile, check_output, open_output
from .prompt_files import PromptFile, open_prompts
from .records import BEAM_FIELDS, LOGPROB_FIELDS, OutputRows, PromptRecord
from .signals import Signals
from .terminal import log, say, standard_streams, with_flags

# What a shell reports for a program that one of these signals ended.
INTERRUPTED, PIPE_CLOSED = 128 + 2, 128 + 13


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command. Whatever goes wrong becomes one line on stderr and an exit code."""
    with standard_streams(), _warnings_as_notes(), Signals() as signals:
        try:
            options = parse_arguments(arguments)
        except UsageError as error:
            say(f"error: {error}")
            return 2
        try:
            if options.interactive:
                return 0 if _chat(options, signals) else 1
            _run(options, signals)
        except BrokenPipeError:
            return signals.exit_code or PIPE_CLOSED  # the reader, such as `head`, has had enough
        except KeyboardInterrupt as interrupt:
            say("; ".join(["interrupted", *getattr(interrupt, "__notes__", [])]))
            return signals.exit_code or INTERRUPTED
        except Exception as error:
            if options.traceback:
                log(traceback.format_exc().rstrip())
            say("; ".join([f"error: {_describe(error)}", *getattr(error, "__notes__", [])]))
            return signals.exit_code or 1  # a hangup, for one, makes writes fail
    return 0


def _chat(options: Namespace, signals: Signals) -> bool:
    with signals.allowed():
        if sys.stdin is None or sys.stdout is None:
            raise ValueError("--interactive needs stdin and stdout, but one of them is closed")
        from .chat import Chat

        chat = Chat(options)
    return chat.run(signals)


def _run(options: Namespace, signals: Signals) -> None:
    with ExitStack() as stack:
        with signals.allowed():
            check_output(options)
            prompts: list[PromptRecord] | PromptFile
            if options.prompts_file:
                file_format = options.prompts_format or "auto"
                prompts = stack.enter_context(open_prompts(options.prompts_file, file_format))
            else:
                numbered = enumerate(options.prompt, start=1)
                prompts = [PromptRecord(content=text, origin=f"prompt {n}") for n, text in numbered]
            added: tuple[str, ...] = LOGPROB_FIELDS if options.top_logprobs else ()
            rows = OutputRows(prompts, options.n, added + BEAM_FIELDS * bool(options.num_beams))
            output = stack.enter_context(open_output(options, rows))
            total = len(prompts) * options.n
            kept, job = sum(map(output.has, range(total))), None
            if isinstance(output, ResultFile) and (kept < total or output.has_model_on_record()):
                from .model_identity import model_identity

                output.set_model(model_identity(options))
            if kept < total:
                from .job import Job

                job = Job(options, prompts, rows, output)
                if isinstance(output, ResultFile) and not options.assume_same_job:
                    job.check_rows(output.rows_to_check())
            if kept:
                say(f"note: keeping {kept} rows of {output.name}")
        try:
            if job:
                job.run(signals)
            output.complete()
        except (Exception, KeyboardInterrupt) as error:
            if options.output:
                error.add_note(output.save_finished_rows(options.n))
            raise


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    if isinstance(error, ValueError | OSError | MemoryError | ImportError) and str(error):
        return with_flags(error)
    return f"{type(error).__name__}: {error} (--traceback shows where)"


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
