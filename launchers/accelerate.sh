#!/usr/bin/env bash
# Two or more ranks on this machine. With isograd on the PATH:
#   NPROC=8 launchers/accelerate.sh +experiment=clip data.path=pairs.csv
# accelerate only starts the ranks, and starts several only with --multi_gpu, even on CPUs.
# Precision and sharding are isograd's keys.
set -euo pipefail
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-1800}"  # time to save after a signal
exec accelerate launch --multi_gpu --num_machines=1 --num_processes="${NPROC:-2}" \
  --main_process_port="${MASTER_PORT:-29500}" --mixed_precision=no --dynamo_backend=no --no_python isograd train "$@"
