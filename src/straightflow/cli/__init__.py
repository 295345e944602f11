"""The command line."""

import sys
import time

from straightflow.errors import StraightflowError, escape_control_characters


def main() -> None:
    start_time = time.monotonic()
    from straightflow.cli.parsing import parse_arguments
    from straightflow.cli.process import freeze_allocations, tune_process

    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        arguments = parse_arguments(sys.argv[1:])
        tune_process()
        with freeze_allocations():
            from straightflow.cli.commands import run_command  # This imports torch.
        run_command(arguments, sys.argv[1:], start_time)
    except StraightflowError as error:
        sys.exit(f"Error: {escape_control_characters(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)
