#!/usr/bin/env bash
# Run once on every node. With isograd on the PATH:
#   NODES=2 NODE_RANK=0 NPROC=8 MASTER_ADDR=first-node launchers/torchrun.sh +experiment=clip data.path=pairs.csv
# Under `srun --ntasks-per-node=1`, only NPROC is needed.
set -euo pipefail
if [[ -n ${SLURM_STEP_NODELIST:-} ]]; then
  : "${MASTER_ADDR:=$(scontrol show hostnames "$SLURM_STEP_NODELIST" | sed -n 1p)}"
  : "${MASTER_PORT:=$((10000 + SLURM_JOB_ID % 20000))}"
fi
((${NODES:-1} == 1)) || : "${MASTER_ADDR:?must name the node with NODE_RANK=0}"
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800}"  # time to save after a signal
exec torchrun --nnodes="${NODES:-${SLURM_STEP_NUM_NODES:-1}}" --node-rank="${NODE_RANK:-${SLURM_NODEID:-0}}" \
  --nproc-per-node="${NPROC:-1}" --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${MASTER_PORT:-29500}" \
  --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2 --no-python isograd train "$@"
