import numpy as np
import pytest

import shmvec


def test_a_policy_acts_here_in_the_background_but_is_never_sent_to_a_server(walk):
    def policy(obs):
        return np.ones(len(obs["position"]), int)

    with shmvec.connect("walk", shmvec.RolloutCollector, 3, batch_size=2) as collector:
        with pytest.raises(shmvec.UsageError, match="no code is sent to a server"):
            collector.collect(policy, in_workers=True)
        assert collector.collect_async(policy).result().actions.tolist() == [[1] * 4] * 3
