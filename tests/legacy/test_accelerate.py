"""The tests of Gymnasium's accelerated layers, on the oldest version."""

from tests.accelerate.test_matching import *  # noqa: F403
from tests.accelerate.test_wrappers import *  # noqa: F403
