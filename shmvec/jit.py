"""Where pickles of release 0.1.0 look for a normaliser's statistics. Only unpickling imports this."""

import sys

from shmvec.compiled import stats

sys.modules["shmvec.jit.stats"] = stats
