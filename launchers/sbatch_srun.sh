#!/usr/bin/env bash
# One rank per task. With isograd on the PATH:
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 launchers/sbatch_srun.sh +experiment=clip data.path=pairs.csv
#SBATCH --job-name=isograd
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
set -euo pipefail
exec srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" isograd train "$@"
