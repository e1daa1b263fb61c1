"""What each platform documents that it gives its processes: for every rank, its host and its variables."""

import json
import struct

POD = {"KUBERNETES_PORT": "tcp://10.77.0.1:443"}
TWO = ("gpu09", "gpu08")
UNEVEN = ("gpu09", "gpu09", "gpu10")


def _tasks(hosts, common, own):
    """`own` gets the rank, the local rank, the local size and the node's index."""
    places = (
        (rank, hosts[:rank].count(host), hosts.count(host), list(dict.fromkeys(hosts)).index(host))
        for rank, host in enumerate(hosts)
    )
    return [
        (host, {name: str(value) for name, value in {**common, **own(*place)}.items()})
        for host, place in zip(hosts, places, strict=True)
    ]


def _file(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def apinfo(hosts, version=5):
    nodes = list(dict.fromkeys(hosts))
    ranks = b"".join(struct.pack("=3i", 0, 0, nodes.index(host)) for host in hosts)
    header = struct.pack("=i60xQQi4xQQi4x", version, 12, 112, len(hosts), 68, 112 + len(ranks), len(nodes))
    return header + ranks + b"".join(struct.pack("=i64s", 0, node.encode()) for node in nodes)


def _pals(common):
    def own(rank, local_rank, local_size, node):
        return {
            "PALS_RANKID": rank,
            "PALS_LOCAL_RANKID": local_rank,
            "PALS_LOCAL_SIZE": local_size,
            "PALS_NODEID": node,
        }

    return _tasks(UNEVEN, {"PBS_JOBID": "3141.server", "PALS_APID": "0b5c7a52", **common}, own)


def aurora(folder):
    return _pals({"PALS_APINFO": _file(folder / "apinfo", apinfo(UNEVEN))})


def polaris(folder):
    return _pals({"PMI_SIZE": 3, "PBS_NODEFILE": _file(folder / "nodes", "gpu08\r\ngpu09\r\ngpu10\r\n")})


def jsrun(folder):
    job = {"LSB_JOBID": 4711, "LSB_DJOB_RANKFILE": _file(folder / "ranks", "login\ngpu08\ngpu09\ngpu09\ngpu10\n")}
    job["JSM_NAMESPACE_SIZE"] = 3
    return _tasks(UNEVEN, job, lambda rank, local, *_: {"JSM_NAMESPACE_RANK": rank, "JSM_NAMESPACE_LOCAL_RANK": local})


def blaunch(hosts):
    job = {"LSB_JOBID": 4711, "LSB_MCPU_HOSTS": "gpu09 2 gpu10 1"}
    return lambda folder: _tasks(hosts, job, lambda rank, *_: {"LSF_PM_TASKID": rank + 1})


def deepspeed(folder):
    def own(rank, local_rank, local_size, node):
        return {"RANK": rank, "LOCAL_RANK": rank % local_size, "LOCAL_SIZE": local_size, "CROSS_RANK": node}

    common = {"MASTER_ADDR": "gpu10", "MASTER_PORT": 29500, "WORLD_SIZE": 3, "CROSS_SIZE": 2}
    return _tasks(UNEVEN[::-1], common, own)


def trainer(folder):
    common = {**POD, "PET_MASTER_ADDR": TWO[0], "PET_MASTER_PORT": 29500, "PET_NNODES": 2, "PET_NPROC_PER_NODE": 2}
    return _tasks(TWO, common, lambda rank, *_: {"PET_NODE_RANK": rank, "JOB_COMPLETION_INDEX": rank})


def pytorchjob(folder):
    more = {"MASTER_ADDR": TWO[0], "MASTER_PORT": "29500", "WORLD_SIZE": "4"}
    return [(host, {**environ, **more, "RANK": environ["PET_NODE_RANK"]}) for host, environ in trainer(folder)]


def indexed(folder):
    common = {**POD, "MASTER_ADDR": TWO[0], "WORLD_SIZE": 2}
    return _tasks(TWO, common, lambda rank, *_: {"JOB_COMPLETION_INDEX": rank, "HOSTNAME": f"train-{rank}"})


def volcano(folder):
    lists = {**POD, "VC_TASK_INDEX": 0, "VC_MASTER_HOSTS": TWO[0], "VC_HELPER_HOSTS": TWO[1]}
    return _tasks(TWO, lists, lambda *_: {})


def sagemaker(folder):
    common = {"TRAINING_JOB_NAME": "mnist-2026-01-31", "SM_HOSTS": json.dumps(TWO)}
    return _tasks(TWO, common, lambda rank, *_: {"SM_CURRENT_HOST": TWO[rank]})


def vertex(folder):
    pools = {f"workerpool{pool}": [f"{host}:2222"] for pool, host in enumerate([*TWO, "reducer"])}

    def own(rank, *_):
        return {"CLUSTER_SPEC": json.dumps({"cluster": pools, "task": {"type": f"workerpool{rank}", "index": 0}})}

    return _tasks(TWO, {"CLOUD_ML_JOB_ID": 5108471385210}, own)


def azureml(hosts):
    common = {"AZUREML_RUN_ID": "calm_fig_7x", "MASTER_ADDR": hosts[0], "MASTER_PORT": 6105, "WORLD_SIZE": len(hosts)}
    return lambda folder: _tasks(
        hosts, common, lambda rank, local_rank, _, node: {"RANK": rank, "LOCAL_RANK": local_rank, "NODE_RANK": node}
    )


def awsbatch(folder):
    def own(rank, *_):
        address = {"AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS": "10.77.0.11"} if rank else {}
        return {"AWS_BATCH_JOB_ID": f"7f3c9d10#{1 - rank}", "AWS_BATCH_JOB_NODE_INDEX": 1 - rank, **address}

    return _tasks(TWO, {"AWS_BATCH_JOB_NUM_NODES": 2, "AWS_BATCH_JOB_MAIN_NODE_INDEX": 1}, own)


def skypilot(folder):
    common = {"SKYPILOT_NUM_NODES": 2, "SKYPILOT_NODE_IPS": "10.77.0.11\n10.77.0.10"}
    common["SKYPILOT_TASK_ID"] = "sky-managed-2026-01-31-12-00-00-000000_mnist_1-0"
    return _tasks(TWO, common, lambda rank, *_: {"SKYPILOT_NODE_RANK": rank})


def flux(folder):
    """The command is a stand-in that knows where rank 0 is."""
    _file(folder / "flux", f"#!/bin/sh\n[ $2 = taskmap ] && echo {UNEVEN[0]}\n").chmod(0o755)
    common = {"FLUX_JOB_ID": "ƒhihGvK", "FLUX_JOB_SIZE": 3, "FLUX_JOB_NNODES": 2, "PATH": f"{folder}:/usr/bin:/bin"}
    return _tasks(UNEVEN, common, lambda rank, local, *_: {"FLUX_TASK_RANK": rank, "FLUX_TASK_LOCAL_ID": local})


# Each name begins with the launcher's.
ALL = {
    "awsbatch": awsbatch,
    "azureml, a process a node": azureml(TWO),
    "azureml, a process a rank": azureml(UNEVEN),
    "blaunch, a task a host": blaunch(UNEVEN[1:]),
    "blaunch, a task a slot": blaunch(UNEVEN),
    "deepspeed": deepspeed,
    "flux": flux,
    "kubeflow pytorchjob": pytorchjob,
    "kubeflow trainer": trainer,
    "kubernetes": indexed,
    "lsf": jsrun,
    "pals, by its own file": aurora,
    "pals, by the node file": polaris,
    "sagemaker": sagemaker,
    "skypilot": skypilot,
    "vertex": vertex,
    "volcano": volcano,
}
