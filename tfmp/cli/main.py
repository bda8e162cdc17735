"""The `tfmp` command: picks the subcommand, and turns failures into exit codes."""

import argparse
import atexit
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import NoReturn

from absl import flags
from absl.flags import argparse_flags

import tfmp
from tfmp.cli.output import CheckedOutput, ReaderGoneError
from tfmp.environment import set_up_environment
from tfmp.errors import StoppedError, TfmpError, explaining_system_errors
from tfmp.logs import log
from tfmp.signals import heeding_interrupts, interrupt_on_signals, stop_signals

COMMANDS = (
    "train",
    "check",
    "benchmark",
    "prepare",
    "translate",
    "score",
    "evaluate",
    "average",
    "export",
    "report",
    "import_hf",
    "import_opennmt",
)
_QUICK = ("translate", "score", "evaluate")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse_flags.ArgumentParser(
        prog="tfmp",
        description="Trains translation models in mixed precision, and proves what the GPU did.",
        inherited_absl_flags=flags.FlagValues(),  # not the global ones, which libraries add to
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"tfmp {tfmp.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=argparse.ArgumentParser)
    for name in COMMANDS:
        module = importlib.import_module(f"tfmp.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument(
            "--plugin",
            type=lambda text: Path(text).expanduser(),
            action="append",
            default=[],
            metavar="FILE.py",
            help="a file that registers a model of your own; may be given again",
        )
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    set_up_environment(os.environ)
    try:
        with heeding_interrupts(), explaining_system_errors():
            options = build_parser().parse_args(arguments)
            from tfmp.api.configs import using_plugins  # pydantic would slow --help

            plugins = using_plugins(getattr(options, "backend", None), options.plugin)
            with plugins, redirect_stdout(CheckedOutput(sys.stdout)):
                return options.run(options) or 0
    except StoppedError as error:
        log.info(str(error))
        return error.exit_code
    except TfmpError as error:
        log.error(str(error))
        return error.exit_code
    except KeyboardInterrupt:
        log.info("Stopped by a signal. Run the same command to go on.")
        return StoppedError.exit_code
    except ReaderGoneError:
        return 0


def run() -> NoReturn:
    _stand_in_for_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    is_quick = any(name in _QUICK for name in sys.argv[1:2])  # before a user's code is given other arguments
    try:
        interrupt_on_signals()
        code = main()
        for number in stop_signals():  # the outcome is settled, and the frameworks take seconds to unload
            signal.signal(number, signal.SIG_IGN)
    except KeyboardInterrupt:
        code = StoppedError.exit_code
    if code == 0 and is_quick:
        _leave_at_once()
    sys.exit(code)


def _leave_at_once() -> None:
    """Unloading the framework would take longer than a short job. A plugin's open files need Python's own exit."""
    from tfmp.config.families import has_loaded_plugins

    if not has_loaded_plugins():
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)


def _stand_in_for_closed_streams() -> None:
    """Or the next files to be opened would take their numbers. A closed stdout still refuses what is written."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY if name == "stderr" else os.O_RDONLY), number)
            setattr(sys, name, os.fdopen(number, "r" if name == "stdin" else "w", closefd=False))
