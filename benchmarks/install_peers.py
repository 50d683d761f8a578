"""Installs the peers that shmvec does not depend on, into virtual environments of their own.

Each gets this environment's versions of numpy, Gymnasium, MuJoCo and ale-py, so that all step the same envs.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
import venv
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def python_of(name: str) -> Path:
    return ROOT / f".venv-{name}" / "bin" / "python"


def pip_install(name: str, *arguments: str, **environ: str) -> None:
    command = [python_of(name), "-m", "pip", "install", "--quiet", *arguments]
    subprocess.run(command, check=True, env=os.environ | environ)


def same(*packages: str) -> list[str]:
    return [f"{package}=={version(package).partition('+')[0]}" for package in packages]


def create(name: str) -> list[str]:
    """Make the environment with torch in it, and return the pins that later installs must keep."""
    if not python_of(name).exists():
        venv.create(python_of(name).parent.parent, with_pip=True, symlinks=True)
    pip_install(name, *same("torch"))  # Alone and first, or a peer would choose its own build.
    return same("numpy", "gymnasium", "mujoco", "ale-py", "imageio", "cloudpickle", "psutil", "posix_ipc")


def install_peers() -> None:
    pins = create("peers")
    pip_install("peers", "--only-binary=envpool", "envpool~=1.2", "tianshou==2.1.0", "torchrl==0.15.0", *pins)


def install_pufferlib() -> None:
    """Only its pure-Python vectoriser, and beside a newer numpy and Gymnasium than it declares."""
    pins = create("pufferlib") + same("stable-baselines3", "opencv-python-headless")  # For the Atari stacks.
    pip_install("pufferlib", *pins, "gym==0.23.0", "setuptools", "wheel")
    with tempfile.TemporaryDirectory() as shim:
        # With its C envs switched off, PufferLib's setup.py reads a name that it never defined.
        Path(shim, "sitecustomize.py").write_text("import builtins\nbuiltins.c_extension_paths = []\n")
        arguments = "--no-deps", "--no-build-isolation", "pufferlib==3.0.0"
        pip_install("pufferlib", *arguments, NO_OCEAN="1", NO_TRAIN="1", PYTHONPATH=shim)


INSTALLERS = {"peers": install_peers, "pufferlib": install_pufferlib}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=INSTALLERS, help="peers holds Tianshou, TorchRL and EnvPool")
    only = parser.parse_args().only
    for name in [only] if only else INSTALLERS:
        print(f"Installing into .venv-{name}", flush=True)
        try:
            INSTALLERS[name]()
        except subprocess.CalledProcessError:
            raise SystemExit(f"pip failed in .venv-{name}; its peers will be shown as missing") from None


if __name__ == "__main__":
    main()
