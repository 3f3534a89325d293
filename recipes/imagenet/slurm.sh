#!/usr/bin/env bash
#SBATCH --job-name=lightning-unlearn
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=56
#SBATCH --time=24:00:00
#
# Runs one lightning-unlearn command under torchrun on every node. Submit it from the repository's root, with the
# environment active, and with the data and checkpoints/ on a file system that all nodes share:
#
#   sbatch recipes/imagenet/slurm.sh fit --config recipes/imagenet/sisa.yaml
#   sbatch recipes/imagenet/slurm.sh unlearn --config recipes/imagenet/sisa.yaml --forget request.txt
set -euo pipefail

export MASTER_ADDR=$SLURMD_NODENAME  # this script runs on the job's first node
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

# The quotes leave SLURM_NODEID for each node to fill in. One node's failure ends the others.
srun --kill-on-bad-exit=1 bash -c 'exec torchrun --node-rank="$SLURM_NODEID" "$@"' torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$SLURM_GPUS_ON_NODE" \
    --master-addr="$MASTER_ADDR" --master-port="$MASTER_PORT" \
    --module -- lightning_unlearn "$@" \
    --trainer.num_nodes="$SLURM_JOB_NUM_NODES" --trainer.devices="$SLURM_GPUS_ON_NODE"
