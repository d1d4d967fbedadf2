"""A program that kills the processes that it is given, once its standard input closes.

The driver holds the other end, so that happens however the driver ends. Ray's own agents would
outlive a killed driver by a minute, in which they try to report their raylet's death.
"""

import sys
from contextlib import suppress

import psutil


def main() -> None:
    processes = []
    for pid in sys.argv[1:]:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # psutil spares a later process that has the same id


if __name__ == "__main__":
    main()
