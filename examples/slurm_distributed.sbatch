#!/usr/bin/env bash
# Checks every node, then trains one model on all; goes on after pre-emption or the time limit.
#   sbatch examples/slurm_distributed.sbatch --config transformer_big.yml --mixed_precision
#SBATCH --job-name=tfmp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:4
#SBATCH --cpus-per-task=16
#SBATCH --mem=128G
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

read -ra tfmp <<<"${TFMP_COMMAND:-tfmp}"
read -ra train_flags <<<"${TFMP_TRAIN_FLAGS:-}"
# Slurm hides the other GPUs from each step, so only the count is needed.
flags=("$@" --num_gpus "${SLURM_GPUS_ON_NODE:?this job has no GPU. Submit it with --gres=gpu:N}")

# In Slurm 22.05 and 23.02, srun does not inherit --cpus-per-task, and would give each worker one core.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}

trap : TERM USR1  # outlive the signal, or the job would end while tfmp is saving
# Where Slurm signals every process of a job, srun answers SIGTERM by killing its tasks. A recent one can be told not to.
srun=(srun --kill-on-bad-exit=0 --wait=0)  # the workers end together; one that srun killed would hide their exit code
[[ $(srun --help) == *--ignore-signals* ]] && srun+=(--ignore-signals=TERM)

"${srun[@]}" "${tfmp[@]}" check "${flags[@]}" &&
  "${srun[@]}" "${tfmp[@]}" train --distributed "${flags[@]}" "${train_flags[@]}"
status=$?
((status == 143 || status == 138)) && status=75  # the signal came before tfmp was ready for it

# scancel gives 75 too, but its job no longer runs, and must stay cancelled.
if ((status == 75)) && [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
