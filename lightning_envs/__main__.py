"""`python -m lightning_envs`, and the target of the `lightning-envs` command."""

import sys

from lightning_envs.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
