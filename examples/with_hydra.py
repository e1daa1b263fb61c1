"""One Hydra output folder for all ranks, instead of one for each second in which a rank started."""

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from train import fit

# In a YAML file, this is `hydra: {run: {dir: "outputs/${run_id:}"}}`.
ConfigStore.instance().store(name="config", node={"devices": "auto", "hydra": {"run": {"dir": "outputs/${run_id:}"}}})


@hydra.main(version_base=None, config_name="config")
def main(config):
    fit(devices=config.devices, default_root_dir=HydraConfig.get().runtime.output_dir)


if __name__ == "__main__":
    main()
