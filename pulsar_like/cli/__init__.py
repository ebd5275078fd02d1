"""The pulsar-like command. It parses, calls the library and prints."""

import atexit
import gc
import logging
import os
import sys
from importlib import import_module
from typing import Any

import click

from ..htcondor import PulsarLikeError, __version__
from .output import NoticeHandler, exit_status, notice

__all__ = ["main"]

#: Maps each command, in the order of the help, to its module. Only the module of the command that runs is imported.
_MODULES = {
    **dict.fromkeys(("run", "submit"), "submitting"),
    **dict.fromkeys(("status", "logs", "usage"), "status_commands"),
    **dict.fromkeys(("wait", "cancel", "retry", "reconcile", "forget"), "following"),
    **{name: name for name in ("queue", "explain", "check", "vendor", "plug", "sandbox")},
}
_FOR_ADMINISTRATORS = ("queue", "check", "vendor", "plug")


def _be_verbose(context: click.Context, option: click.Parameter, verbose: bool) -> None:
    if verbose:
        logging.getLogger("pulsar_like").setLevel(logging.INFO)


_verbose_option = click.option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_be_verbose, help="Say what the library is doing."
)


def _load(name: str) -> click.Command:
    command: click.Command = getattr(import_module(f".{_MODULES[name]}", __name__), name)
    return command if any(option.name == "verbose" for option in command.params) else _verbose_option(command)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return _load(name) if name in _MODULES else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = {
            "Commands for running jobs": [name for name in _MODULES if name not in _FOR_ADMINISTRATORS],
            "Commands for administrators": list(_FOR_ADMINISTRATORS),
        }
        width = formatter.width - 6 - max(map(len, _MODULES))
        for title, names in sections.items():
            with formatter.section(title):
                formatter.write_dl([(name, _load(name).get_short_help_str(width)) for name in names])

    def invoke(self, ctx: click.Context) -> Any:
        # Imports and a large job make very many small objects and hardly any cycles, and the exit frees them all.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
        try:
            return super().invoke(ctx)
        except PulsarLikeError as error:
            notice(f"Error: {error}")
            ctx.exit(exit_status(error))
        except BrokenPipeError:  # Piped into `head`.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except OSError as error:  # Output that cannot be read or written.
            notice(f"Error: {error}")
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(2)
        except MemoryError:
            notice("Error: this process ran out of memory. Split the job, or raise the process's limit (ulimit -v).")
            ctx.exit(2)
        except KeyboardInterrupt:
            notice("Interrupted.")
            ctx.exit(130)


@click.group("pulsar-like", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="pulsar-like")
@_verbose_option
def main() -> None:
    """Run jobs on HTCondor, and learn what really happened to them.

    Exit status: 0 done; 1 a job failed or was cancelled, or a check found a fault; 2 wrong usage or configuration;
    3 the pool or the store cannot be reached; 124 `wait --timeout` gave up.
    """
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed by the shell.
            setattr(sys, name, open(os.devnull, "w"))
    logging.getLogger("pulsar_like").handlers[:] = [NoticeHandler(logging.INFO)]
