"""Where pickles of release 0.1.0 look for `Batch`. Only unpickling imports this."""

import sys

from shmvec.stepping import results

sys.modules["shmvec.engine.results"] = results
