"""What deploy/slurm.sh runs: a `reslens` command, with Ray on the nodes of the job."""

import signal
import sys

from reslens.cli.main import main
from reslens.core.errors import ReslensError
from reslens.workflows.cluster.slurm_ray import ray_on_job_nodes

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with ray_on_job_nodes():
            main()
    except ReslensError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
