"""One MLflow run for all ranks, which a requeued job goes on with."""

import mlflow
from pytorch_lightning.loggers import MLFlowLogger
from train import fit

import lightning_envs

mlflow.set_tracking_uri("sqlite:///mlflow.db")
run = lightning_envs.share("mlflow", lambda: mlflow.start_run().info.run_id, keep_in="runs/state")
fit(logger=MLFlowLogger(tracking_uri=mlflow.get_tracking_uri(), run_id=run))
