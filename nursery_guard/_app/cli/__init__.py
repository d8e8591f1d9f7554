"""The `nursery-guard` command. Each subcommand's module has `configure` and `main`."""

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence

from nursery_guard import NurseryGuardError
from nursery_guard._app.cli.common import UsageError
from nursery_guard._util.extras import MissingExtraError
from nursery_guard._util.keys import Keys
from nursery_guard._util.text import printable

_COMMANDS = {
    "demo": "demo",
    "guard": "guard",
    "run": "run_prompt",
    "mcp": "mcp",
    "view": "view",
    "check": "check",
    "delegations": "delegations",
    "plan": "plan",
    "quota": "quota",
}


class _Version(argparse.Action):
    """Unlike argparse's own, it searches the installed packages only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(version("nursery-guard"))
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="nursery-guard", description="Supervise trees of subagents."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    words = sys.argv[1:] if argv is None else argv
    # Importing every command would double the time that one takes to start.
    for name in words[:1] if words and words[0] in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{_COMMANDS[name]}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(main=module.main)
        module.configure(command)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal has box lines
    try:
        status: int = args.main(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("nursery-guard: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `| head`; the flush at exit must not complain again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (UsageError, NurseryGuardError, MissingExtraError, OSError) as error:
        for line in Keys().hide(str(error)).split("\n"):
            print(f"nursery-guard: {printable(line)}", file=sys.stderr)
        return 1
    except (Exception, BaseExceptionGroup):  # Python's own report would show any secret in it
        print(Keys().hide(traceback.format_exc()), end="", file=sys.stderr)
        return 1
    return status
