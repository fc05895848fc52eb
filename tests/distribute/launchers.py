"""The variables that other systems give their processes."""


def srun(rank, node, local, nodes="n[01-02]", tasks="2(x2)", size=4, **more):
    """As Slurm 22.05 sets them."""
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_STEP_NODELIST": nodes,
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_NTASKS": str(size),
        "SLURM_PROCID": str(rank),
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(local),
        **more,
    }
