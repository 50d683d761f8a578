"""The exact state of one env and its wrappers, as bytes.

`stack.py` has the contract, `writer.py` pickles what the layers hold, and `kinds.py` says what is state.
To support another native simulator, write a `Part` like those in `mujoco.py` and list it in `parts.py`.
"""

from shmvec.envs.snapshots.kinds import CannotSave
from shmvec.envs.snapshots.stack import libraries, loader, save

__all__ = ["CannotSave", "libraries", "loader", "save"]
