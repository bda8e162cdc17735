#!/usr/bin/env bash
# What htcondor.sub runs: the check, then training, on the GPUs that HTCondor assigned.
set -uo pipefail

# HTCondor empties a job's own output files each time that it restarts the job.
if [ -n "${TFMP_LOG:-}" ]; then exec >>"$TFMP_LOG" 2>&1; fi

read -ra tfmp <<<"${TFMP_COMMAND:-tfmp}"
read -ra train_flags <<<"${TFMP_TRAIN_FLAGS:-}"
IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:?HTCondor assigned no GPU. Set request_gpus}"
flags=("$@" --num_gpus "${#gpus[@]}")

# HTCondor signals only this process, so pass the signal to the check, and then become the trainer.
trap 'kill $! 2>/dev/null; wait; exit 75' TERM
"${tfmp[@]}" check "${flags[@]}" &
wait $! || exit
exec "${tfmp[@]}" train "${flags[@]}" "${train_flags[@]}"
