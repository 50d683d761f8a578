"""Where pickles of release 0.1.0 look for the classes of the collectors. Only unpickling imports this."""

import sys

from shmvec.datasets import fragment, reader
from shmvec.episodes import episode, exploration
from shmvec.policy import torch_policies
from shmvec.rollouts import data, normalizer
from shmvec.workerset import metrics, settings

sys.modules |= {
    "shmvec.collect.datasets": sys.modules["shmvec.datasets"],
    "shmvec.collect.datasets.reader": reader,
    "shmvec.collect.episode": episode,
    "shmvec.collect.exploration": exploration,
    "shmvec.collect.fragment": fragment,
    "shmvec.collect.normalizer": normalizer,
    "shmvec.collect.rollout_data": data,
    "shmvec.collect.torch_policies": torch_policies,
    "shmvec.collect.workers": sys.modules["shmvec.workerset"],
    "shmvec.collect.workers.settings": settings,
    "shmvec.collect.workers.tally": metrics,
}
