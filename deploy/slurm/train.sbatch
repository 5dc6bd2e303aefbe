#!/bin/bash
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#
# Serves a job's metrics from each of its nodes, with no root and no exporter to start:
#   sbatch train.sbatch python train.py
set -euo pipefail

# Jobs can share a node, so each has a port and a folder of its own. The port is above those that
# Linux hands out, and those that the usual recipes for MASTER_PORT make of the job's id.
port=$((61000 + SLURM_JOB_ID % 4001))
export MEMWATCH_LISTEN="0.0.0.0:$port"
export MEMWATCH_DIR="/dev/shm/memwatch-$SLURM_JOB_ID"

# Prometheus finds the nodes through file_sd_configs, in a folder that both can reach.
folder="${PROMETHEUS_TARGETS:-$HOME/prometheus-targets}"
file="$folder/$SLURM_JOB_ID.json"
mkdir -p "$folder"
targets=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed "s/.*/\"&:$port\"/" | paste -sd,)
echo "[{\"targets\": [$targets]}]" >"$file.new"
mv "$file.new" "$file"

finish() {
  rm -f "$file"
  srun --overlap --ntasks-per-node=1 --ntasks="$SLURM_JOB_NUM_NODES" rm -rf "$MEMWATCH_DIR" || true
}
trap finish EXIT

# Slurm ends a step's every process with its tasks. A task that fails stays for two more scrapes,
# so that its OOM is seen.
srun bash -c '"$@" || { status=$?; sleep "${FAILURE_WAIT_SECONDS:-30}"; exit "$status"; }' task "$@"
