#!/usr/bin/env bash
# Checks the node, then trains; goes on after pre-emption or the time limit.
#   sbatch examples/slurm.sbatch --config transformer_big.yml --mixed_precision
#SBATCH --job-name=tfmp
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

read -ra tfmp <<<"${TFMP_COMMAND:-tfmp}"
read -ra train_flags <<<"${TFMP_TRAIN_FLAGS:-}"
# Slurm hides the other GPUs from the job, so only the count is needed.
flags=("$@" --num_gpus "${SLURM_GPUS_ON_NODE:?this job has no GPU. Submit it with --gres=gpu:N}")

# tfmp runs without srun: where Slurm signals every process of a job, srun answers SIGTERM by killing its tasks.
# Slurm may also signal this script alone, so pass the signal on, and wait until the save is done.
was_signalled=0 child=
trap 'was_signalled=1; kill "$child" 2>/dev/null' TERM USR1
run() {
  ((was_signalled)) && return 75
  "${tfmp[@]}" "$@" 3>&- &
  child=$!
  ((was_signalled)) && kill "$child"
  while kill -0 "$child" 2>/dev/null; do wait "$child"; done  # a signal ends each wait early
  wait "$child"
}

# Pre-emption with a GraceTime signals job steps only, so an idle step listens for it. Its input ends with this script.
listen() {
  srun --overlap --ntasks=1 --job-name=listener cat
  case $? in
    0 | 137) ;;  # 137: every process was signalled, this script too
    143 | 138) kill -USR1 $$ 2>/dev/null ;;
    *) echo "warning: srun failed, so pre-emption with a GraceTime will not save until that time is over." >&2 ;;
  esac
}
exec 3> >(listen)

run check "${flags[@]}" && run train "${flags[@]}" "${train_flags[@]}"
status=$?
((status == 143 || status == 138)) && status=75  # the signal came before tfmp was ready for it

# scancel gives 75 too, but its job no longer runs, and must stay cancelled.
if ((status == 75)) && [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
