"""The `tessera` command: becomes the program that the package carries. Importing the package would slow it."""

import importlib.util
import os
import signal
import sys


def main() -> None:
    package = importlib.util.find_spec("tessera")
    # An editable install has two folders: the sources, and what was built.
    folders = (package.submodule_search_locations or []) if package else []
    program = next(filter(os.path.isfile, (os.path.join(folder, "tessera") for folder in folders)), None)
    if program is None:
        sys.exit("error: the Python package tessera lacks its program. Install it again.")
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, [program, *sys.argv[1:]])
