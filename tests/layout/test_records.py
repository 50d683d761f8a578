import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from shmvec.layout.records import ALL, RecordReader, RecordWriter
from shmvec.layout.schema import Schema
from tests.support import assert_same

dtypes = (
    npst.boolean_dtypes() | npst.integer_dtypes() | npst.unsigned_integer_dtypes() | npst.floating_dtypes()
)
leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=3),
    dtypes.flatmap(lambda dtype: npst.from_dtype(dtype, allow_nan=False)),
    npst.arrays(dtypes, npst.array_shapes(min_dims=0, min_side=0)),
)
keys = st.sampled_from(["a", "b", 0, 1, True, 1.0, None])
values = st.recursive(
    leaves, lambda parts: st.dictionaries(keys, parts) | st.tuples(parts, parts), max_leaves=6
)


@given(st.lists(st.tuples(values, values), min_size=1, max_size=4))
def test_any_value_comes_back_as_it_went_in(steps):
    ids, data, schemas = np.zeros(2, np.int64), np.zeros((2, 64), np.uint8), {}
    writer = RecordWriter(ids, data, lambda form: schemas.update({Schema(form).id: Schema(form)}))
    reader = RecordReader(ids, data, schemas)
    for pair in steps * 2:
        writer.write_each(range(2), pair)
        reader.odd.update(writer.odd)
        assert_same(reader.values(ALL), list(pair))
