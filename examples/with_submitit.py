"""Submit training as a function. Run this on the login node."""

import os

import submitit


class Training(submitit.helpers.Checkpointable):
    """submitit requeues a job that ran out of time only if it is `Checkpointable`."""

    def __call__(self):
        from train import fit

        fit()


if __name__ == "__main__":
    executor = submitit.SlurmExecutor("submitit_logs")
    examples = os.path.dirname(os.path.abspath(__file__))
    os.environ["PYTHONPATH"] = os.pathsep.join([examples, os.environ.get("PYTHONPATH", "")])
    executor.update_parameters(nodes=2, ntasks_per_node=1, time=60, signal_delay_s=120)
    executor.submit(Training()).results()
