"""`make demo`: train spiral.py on two processes in peace, then with an interruption, and compare the weights."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import torch

SCRIPT = Path(__file__).resolve().with_name("spiral.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
SECONDS_A_RUN = 300


def train(run_id, interrupt_at=None):
    """Show the script's lines and the package's. Lightning's and torchrun's are shown only after a failure."""
    # In a scheduler's job, neither is needed.
    environ = {**os.environ, "LIGHTNING_ENVS_RUN_ID": run_id, "LIGHTNING_ENVS_SAVE_EVERY": "30m"}
    options = {"env": environ, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([*TORCHRUN, SCRIPT, f"{run_id}.pt"], **options) as launcher:
        limit = threading.Timer(SECONDS_A_RUN, launcher.terminate)
        limit.daemon = True
        limit.start()
        lines = []
        for line in launcher.stdout:
            lines.append(line)
            if line.startswith(("step ", "lightning_envs:")):
                print(f"  {line.replace(os.getcwd() + os.sep, '')}", end="", flush=True)
            if line.startswith(f"step {interrupt_at}:"):
                launcher.send_signal(signal.SIGTERM)
    limit.cancel()
    if bool(launcher.returncode) != (interrupt_at is not None):
        sys.exit(f"{''.join(lines)}\ntorchrun ended with status {launcher.returncode}.")
    return "".join(lines)


def main():
    print("1. In peace, on two processes under torchrun:", flush=True)
    train("in-peace")
    print("\n2. The same script, with SIGTERM in mid-epoch:", flush=True)
    train("interrupted", interrupt_at=40)
    print("\n3. The same command again:", flush=True)
    if "step 0:" in train("interrupted"):
        sys.exit("The run began again, and did not resume.")
    expected, found = (torch.load(f"{run}.pt", weights_only=True) for run in ("in-peace", "interrupted"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    print("\n4. The weights equal the unbroken run's, bit for bit.\n\n5. lightning-envs status:", flush=True)
    subprocess.run([sys.executable, "-m", "lightning_envs", "status"], check=True, timeout=60)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
