"""The `compatshim` command. Each module here is one command, or a pair."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import compatshim
from compatshim.cli import check, enable, explain, report, run, verify
from compatshim.cli.output import CommandError
from compatshim.settings import BadSetting


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message} (see `{self.prog} --help`)", status=2)


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="compatshim", description="Keep training scripts correct on the installed library versions.")
    parser.add_argument("--version", action="version", version=f"compatshim {compatshim.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for module in (report, explain, run, verify, check, enable):
        module.register(commands.add_parser)
    try:
        options = parser.parse_args(argv)
        if "handler" not in options:
            parser.print_help()
            return 0
        status: int = options.handler(options)
        sys.stdout.flush()
        return status
    except CommandError as error:
        print(f"compatshim: {error}", file=sys.stderr)
        return error.status
    except BadSetting as error:
        print(f"compatshim: {error}", file=sys.stderr)
        return 2
    except ModuleNotFoundError as error:
        print(f"compatshim: the install is incomplete: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # `compatshim report | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
