"""Apart from the other envs, which a server with an old Gymnasium imports too."""

import shmvec
from tests.envs.batched_envs import cartpole

FNS = shmvec.batched(cartpole, 4)
