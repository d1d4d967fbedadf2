import os
import subprocess
import sys

import pytest

# Two threads on one core are in each other's way, as they would be in another program's.
SCRIPT = """
import os, time, torch
from reslens.tasks.replica.busy_cores import share_busy_cores

torch.set_num_threads(2)
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
numbers = torch.zeros(100_000)

def cpu_seconds():
    before = time.process_time()
    for _ in range(20):
        numbers.add_(1)
    return time.process_time() - before

spinning = cpu_seconds()
share_busy_cores()
while cpu_seconds() > spinning / 10:
    pass
"""


@pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)
def test_threads_stop_spinning_once_they_have_to_wait_for_a_core():
    """The script ends only then."""
    defaults = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    assert subprocess.run([sys.executable, "-c", SCRIPT], env=defaults, timeout=300).returncode == 0
