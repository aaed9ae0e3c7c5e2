"""The command line: a thin shell over the public functions, which it imports only when called."""

import os
import sys
import traceback

from dpaudit.core.errors import AuditError


def main() -> None:
    """Exit with 0 (consistent), 1 (violated), 2 (bad input or failure) or 3 (inconclusive)."""
    status = 2
    try:
        from dpaudit.cli import commands, output

        try:
            commands.app(prog_name="dpaudit")
        except output.Finished as finished:
            status = finished.status
        except SystemExit as stop:  # Status 1 is reserved for a verdict, whoever asks for it.
            status = 0 if stop.code in (0, None) else 2
            if stop.code == 130:
                print("Interrupted.", file=sys.stderr)
    except AuditError as error:
        print(f"Error: {error}", file=sys.stderr)
    except MemoryError:
        print("Error: out of memory. Use a smaller model, batch or file.", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        print("Error: dpaudit failed unexpectedly. Please report the above.", file=sys.stderr)
    try:
        sys.stdout.flush()
    except OSError:  # A closed pipe must not change the status at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    sys.exit(status)
