import os
import sys

# As for the `reslens` command, a file in the working folder does not stand in for a library.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():  # noqa: PTH109
    del sys.path[0]

from reslens.cli.main import main

main()
