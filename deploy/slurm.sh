#!/bin/bash
# reslens on the nodes of a Slurm job, with the cores, memory and GPUs that the job was given.
# Submit it with reslens's environment active. The arguments are those of `reslens`:
#     sbatch --nodes=4 --gpus-per-node=4 --cpus-per-task=16 --mem=200G --time=4:00:00 \
#       deploy/slurm.sh run --model MODEL --dataset prompts.jsonl
#SBATCH --job-name=reslens
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --no-kill
#SBATCH --signal=B:TERM@120

if ! python -P -c 'import reslens' 2>/dev/null; then
  echo "error: the python on $SLURMD_NODENAME has no reslens;" \
    "activate its environment before sbatch, and leave out --export=NONE" >&2
  exit 1
fi
exec python -P -m reslens.cli.slurm_job "$@"
