#!/bin/bash
# Starts Ray on the nodes of a Slurm job, and runs an advdim command on it. With advdim's environment active:
#   sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=32 --time=24:00:00 examples/slurm.sh study my.toml
#SBATCH --ntasks-per-node=1
set -euo pipefail

export RAY_USAGE_STATS_ENABLED=0
RAY_AUTH_TOKEN=$(openssl rand -hex 32)
export RAY_AUTH_TOKEN

head=$SLURMD_NODENAME # this script runs on the first node
address=$head:6379
# Some versions of srun do not inherit the CPUs. The proxy stops Ray's requests for cloud metadata.
on_nodes=(srun --overlap --cpus-per-task="$SLURM_CPUS_PER_TASK")
ray_start=(env http_proxy=off://off no_proxy= ray start --num-cpus="$SLURM_CPUS_PER_TASK" --block)

"${on_nodes[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "${ray_start[@]}" \
    --head --port=6379 --include-dashboard=false &
head_step=$!
until ray health-check --address="$address" 2>/dev/null; do
    kill -0 "$head_step" # ends the job if Ray could not start
    sleep 5
done

others=$((SLURM_JOB_NUM_NODES - 1))
if ((others)); then
    "${on_nodes[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" "${ray_start[@]}" --address="$address" &
    sleep 30 # nodes that join later still get jobs, but their storage is not checked
fi

advdim "$@" --ray "$address"
