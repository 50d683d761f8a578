"""Where pickles of release 0.1.0 look for compiled envs and statistics. Only unpickling imports this."""

import sys

from shmvec.compiled import classic, env, rows, single, stats, trig

sys.modules |= {
    module.__name__.replace(".compiled.", ".jit."): module
    for module in (classic, env, rows, single, stats, trig)
}
