#!/bin/bash
# reslens on several nodes of a Slurm cluster. The arguments are those of `reslens`:
#     sbatch deploy/slurm.sh run --model MODEL --dataset prompts.jsonl
# Submit it with reslens's environment active. Options given to sbatch replace the ones below.
#SBATCH --job-name=reslens
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=200G
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

# Others share these nodes and their network, so the job has its own port and token.
port=$((20000 + SLURM_JOB_ID % 10000))
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_ADDRESS=${nodes[0]}:$port RAY_TMPDIR=/tmp/reslens-$SLURM_JOB_ID

# Ray would count the whole node's cores and memory, and not the job's.
bytes=$((${SLURM_MEM_PER_NODE:?give sbatch --mem} * 1024 * 1024))
declare -A node_of_process
start() {
  srun --overlap --nodes=1 --ntasks=1 --nodelist="$1" ray start --block "${@:2}" \
    --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="${SLURM_GPUS_ON_NODE:-0}" \
    --memory=$((bytes * 7 / 10)) --object-store-memory=$((bytes / 5)) \
    --dashboard-agent-listen-port=0 --min-worker-port=0 --max-worker-port=0 &
  node_of_process[$!]=$1
}
stop_if_a_start_failed() {
  for process in "${!node_of_process[@]}"; do
    if ! kill -0 "$process" 2>/dev/null && ! wait "$process"; then
      echo "Ray did not start on ${node_of_process[$process]}; its messages are above" >&2
      kill "$waiting"
      exit 1
    fi
  done
}
wait_for_nodes() {
  timeout 600 python -c '
import ray, sys, time
while not ray.is_initialized():
    try:
        ray.init(logging_level="ERROR")
    except ConnectionError:
        time.sleep(1)
while len(ray.nodes()) < int(sys.argv[1]):
    time.sleep(1)' "$1" &
  waiting=$!
  while kill -0 "$waiting" 2>/dev/null; do
    stop_if_a_start_failed
    sleep 0.2
  done
  wait "$waiting"
}

start "${nodes[0]}" --head --port="$port" --ray-client-server-port=$((port - 10000)) \
  --include-dashboard=false
wait_for_nodes 1
for node in "${nodes[@]:1}"; do
  start "$node" --address="$RAY_ADDRESS"
done
wait_for_nodes "${#nodes[@]}"  # a run plans by the nodes that it finds

# Slurm ends Ray with the job. `ray stop` would also end the same user's other jobs on a node.
exec reslens "$@"
