"""The variables that each launcher really sets. Their hosts are never contacted."""

import os

from lightning_envs.session import session


def enter(environ):
    os.environ.update(environ)


def detect(environ):
    return session().launchers.detect(environ)


def _text(**values):
    return {name: str(value) for name, value in values.items() if value is not None}


def batch(**more):
    job = _text(SLURM_JOB_ID=77, SLURM_JOB_NAME="train", SLURM_JOB_NODELIST="gpu[07-10]", SLURM_SUBMIT_DIR=os.getcwd())
    return {
        **job,
        **_text(SLURM_NTASKS=8, SLURM_NPROCS=8, SLURM_PROCID=0, SLURM_LOCALID=0, SLURM_NODEID=0),
        **_text(**more),
    }


def srun(counts=(2, 2), rank=0, **more):
    """A step in block layout, on the job's later nodes."""
    node = next(node for node in range(len(counts)) if rank < sum(counts[: node + 1]))
    first = sum(counts[:node])
    step = _text(
        SLURM_STEP_ID=0,
        SLURM_NTASKS=sum(counts),
        SLURM_STEP_NUM_TASKS=sum(counts),
        SLURM_STEP_NUM_NODES=len(counts),
        SLURM_STEP_NODELIST=f"gpu[08-{7 + len(counts):02}]",
        SLURM_STEP_TASKS_PER_NODE=",".join(map(str, counts)),
        SLURM_GTIDS=",".join(map(str, range(first, first + counts[node]))),
        SLURMD_NODENAME=f"gpu{8 + node:02}",
        SLURM_NODEID=node,
        SLURM_PROCID=rank,
        SLURM_LOCALID=rank - first,
    )
    return {**batch(), **step, **_text(**more)}


def openmpi(rank=1, size=2, local_rank=1, local_size=2, **more):
    return _text(
        OMPI_COMM_WORLD_RANK=rank,
        OMPI_COMM_WORLD_SIZE=size,
        OMPI_COMM_WORLD_LOCAL_RANK=local_rank,
        OMPI_COMM_WORLD_LOCAL_SIZE=local_size,
        OMPI_COMM_WORLD_NODE_RANK=local_rank,
        PMIX_NAMESPACE=1234,
        **more,
    )


def hydra(rank=1, size=2, local_rank=1, local_size=2, **more):
    return _text(
        PMI_RANK=rank, PMI_SIZE=size, PMI_FD=99, MPI_LOCALRANKID=local_rank, MPI_LOCALNRANKS=local_size, **more
    )


def preset(rank=1, size=2, **more):
    return {**_text(RANK=rank, WORLD_SIZE=size, MASTER_ADDR="localhost", MASTER_PORT=29500), **_text(**more)}


def torchrun(rank=3, size=4, local_rank=1, local_size=2, node=1, nodes=2, **more):
    worker = _text(LOCAL_RANK=local_rank, LOCAL_WORLD_SIZE=local_size, GROUP_RANK=node, GROUP_WORLD_SIZE=nodes)
    return {**preset(rank, size), **worker, "TORCHELASTIC_RUN_ID": "none", **_text(**more)}


BAGUA = {"BAGUA_SERVICE_PORT": "29501", "BAGUA_DEFAULT_BUCKET_SIZE": "10485760", "BAGUA_AUTOTUNE": "0"}
LSF = _text(
    LSB_JOBID=5, LSB_DJOB_RANKFILE="ranks", JSM_NAMESPACE_RANK=1, JSM_NAMESPACE_SIZE=2, JSM_NAMESPACE_LOCAL_RANK=1
)


def bagua(**more):
    return {**preset(3, 4, LOCAL_RANK=1, LOCAL_WORLD_SIZE=2, NODE_RANK=1), **BAGUA, **_text(**more)}


def without(environ, *names):
    return {name: value for name, value in environ.items() if name not in names}
