import pytest
import torch

from shmvec import Pool
from tests.episodes.episode_envs import dice, vectors


@pytest.mark.parametrize("batch", [torch.eye(2, requires_grad=True), torch.eye(2).bfloat16()])
def test_a_list_of_tensors_is_the_batch_that_they_are_rows_of(batch):
    seen = []
    env_fn = dice(vectors(2), on_step=lambda env, action: seen.append(action.tolist()))
    with Pool([env_fn] * 2, num_workers=0) as pool:
        pool.reset()
        pool.step(list(batch))
        pool.step([list(row) for row in batch])
        with pytest.raises(ValueError, match="ragged"):
            pool.step([batch[0], batch[1, :1]])
    assert seen == [[1, 0], [0, 1]] * 2
