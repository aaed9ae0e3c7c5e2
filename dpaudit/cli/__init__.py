"""The command line: a thin shell over the public functions, which it imports only when called."""

import atexit
import gc
import os
import sys
import traceback

from dpaudit.cli.supervisor import FAILURE, supervised
from dpaudit.core.errors import AuditError


def main() -> None:
    """Exit with 0 (consistent), 1 (violated), 2 (bad input or failure) or 3 (inconclusive)."""
    if sys.stderr is None:  # It is closed, and the next file that is opened would take its place.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.set_inheritable(2, True)
        sys.stderr = os.fdopen(2, "w")
    if sys.stdout is None:
        os.write(2, b"Error: standard output is closed, so no result could be given.\n")
        sys.exit(FAILURE)
    supervised(_command)


def _command() -> int:
    # Collecting garbage among the libraries' objects would take a fifth of a short audit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        from dpaudit.cli import commands, output

        try:
            commands.app(prog_name="dpaudit")
        except output.Finished as finished:
            return finished.status
        except SystemExit as stop:  # Status 1 is reserved for a verdict, whoever asks for it.
            sys.stdout.flush()
            if stop.code == 130:
                print("Interrupted.", file=sys.stderr)
            return 0 if stop.code in (0, None) else FAILURE
    except (AuditError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
    except MemoryError:
        print("Error: out of memory. Use a smaller model, batch or file.", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        print("Error: dpaudit failed unexpectedly. Please report the above.", file=sys.stderr)
    return FAILURE
