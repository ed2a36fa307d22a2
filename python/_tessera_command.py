"""The `tessera` command: becomes the program that the package carries. Importing the package would slow it."""

import importlib.util
import os
import signal
import sys


def main() -> None:
    package = importlib.util.find_spec("tessera")
    if package is None or package.origin is None:
        sys.exit("error: the Python package tessera is incomplete. Install it again.")
    program = os.path.join(os.path.dirname(package.origin), "tessera")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])
