#!/bin/bash
# For sites that forbid mpirun:  sbatch deploy/slurm/srun.sbatch JOB.yaml
#
# There is no launcher, so the run rolls back after faults but dead ranks do not restart. Submit again to resume.
#SBATCH --ntasks=2
#SBATCH --time=12:00:00
# Without the prefix B:, the signal goes to the ranks, which save and exit with status 75.
#SBATCH --signal=USR1@120

srun --mpi=pmix --kill-on-bad-exit evenkeel rank "$@"
