import pickle

import numpy as np

from shmvec.policy.overlap import keeping_views, without_views
from tests.support import assert_same


def test_loaded_arrays_share_what_the_originals_share():
    grid = np.arange(40.0)[4:].reshape(6, 6)
    same_rows = np.broadcast_to(grid[2], (3, 6))
    arrays = [
        grid[::-2, 1],
        np.ones(2),
        grid.T,
        grid[1].view(np.uint8)[3:],
        same_rows,
        grid[:0],
        grid[5, 5, ...],
    ]
    loaded = pickle.loads(pickle.dumps(keeping_views(arrays), 5))
    assert_same(loaded, arrays)
    arrays[2] *= -3
    loaded[2] *= -3
    assert_same(loaded, arrays)
    assert [array.flags.writeable for array in loaded] == [array.flags.writeable for array in arrays]


def test_only_true_views_are_left_out():
    one, other = np.zeros((2, 2)), np.zeros((2, 2))
    arrays = [one[0], one, one.T, other[:, 0], other[:, 1]]
    assert [*map(id, without_views(arrays))] == [id(arrays[index]) for index in (1, 3, 4)]
