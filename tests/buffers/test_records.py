import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from shmvec.buffers.infos import merge_infos
from shmvec.buffers.records import ALL, RecordReader, RecordWriter
from shmvec.buffers.schema import Schema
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
scalars = st.sampled_from(
    [True, 3, 2**63, -0.5, np.bool_(True), np.int8(-2), np.uint64(2**64 - 1), np.float16(2), np.float32(0.1)]
)
flat_dicts = st.dictionaries(st.sampled_from(["a", 1, True]), scalars, max_size=3)


def table(rows):
    ids, data, schemas = np.zeros(rows, np.int64), np.zeros((rows, 64), np.uint8), {}
    writer = RecordWriter(ids, data, lambda form: schemas.update({Schema(form).id: Schema(form)}))
    return writer, RecordReader(ids, data, schemas), data


def round_trips(steps):
    writer, reader, data = table(2)
    for pair in steps:
        for _ in range(3):  # The form is learnt, then recognised, then expected.
            data.fill(0)
            writer.write_each(range(2), pair)
            reader.pickled.update(writer.pickled)
            yield reader.values(ALL), list(pair)


@given(st.lists(st.tuples(values, values), min_size=1, max_size=4))
def test_any_value_comes_back_as_it_went_in(steps):
    for got, want in round_trips(steps * 2):
        assert_same(got, want)


@given(st.lists(st.tuples(flat_dicts, flat_dicts), min_size=2, max_size=8))
@example([({1: 3}, {"a": 3, 1: 3}), ({True: 3}, {1: 3, "a": 3}), ({1: 2**63}, {1: 3, "a": True})])
@example([({"a": np.float16(2)}, {"a": 3}), ({}, {})])
def test_flat_dicts_keep_their_keys_order_and_types_as_those_change(steps):
    for got, want in round_trips(steps):
        assert repr(got) == repr(want)


@given(st.lists(st.dictionaries(st.sampled_from(["a", "_a", "final_obs"]), values), min_size=1, max_size=2))
@example(
    [
        {"a": 1, "b": {"c": np.float32(2), "d": np.ones(2)}},
        {"a": 4, "b": {"c": np.float32(5), "d": np.zeros(2)}},
    ]
)
def test_the_dicts_of_some_envs_are_merged_as_single_dicts_are(infos):
    (writer, reader, _), pair = table(3), (infos[0], infos[-1])
    writer.write_each([2, 0], pair)
    reader.pickled.update(writer.pickled)
    got = reader.scattered(np.array([2, 0]), np.array([1, 3]), 4)
    assert_same(got, merge_infos({1: pair[0], 3: pair[1]}, 4))


numbers = st.sampled_from(
    [2, -0.0, 1.5, True, np.int64(3), np.float64(4), np.float32(5), np.array(6.0), np.ones(1), np.arange(2.0)]
)
small_dicts = st.dictionaries(st.sampled_from(["a", "b", "_a"]), numbers, max_size=2)
numeric_infos = st.dictionaries(st.sampled_from(["a", "b", "c"]), numbers | small_dicts, max_size=2)


@given(st.lists(numeric_infos, min_size=4, max_size=4))
@example([{"a": 1.5}, {}, {"b": 2, "a": np.float64(4), "c": {"b": 1.5}}, {"c": {"a": True, "b": -0.0}}])
@example([{"a": 1.5}, {"a": np.array(6.0)}, {"b": {}}, {"b": {"a": 2}}])
def test_numeric_dicts_of_several_forms_are_merged_as_single_dicts_are(infos):
    writer, reader, _ = table(4)
    writer.write_each(range(4), infos)
    for rows, envs in (ALL, range(4)), (np.array([3, 0, 2]), [3, 0, 2]):
        got, want = reader.merged(rows), merge_infos(dict(enumerate(infos[env] for env in envs)), len(envs))
        assert_same(got, want)
        assert repr(got) == repr(want)  # With the order of the keys.


@given(
    npst.arrays(st.sampled_from(["?", "u1", "i2", "f8"]), st.sampled_from([(3,), (3, 0), (3, 1), (3, 2, 3)]))
)
def test_arrays_of_one_form_are_read_as_one_array(batch):
    writer, reader, _ = table(4)
    writer.write_each(range(4), [*(batch[row, ...] for row in range(3)), np.zeros(5)])
    assert_same(reader.arrays(np.array([2, 0])), batch[[2, 0]])
    assert reader.arrays(np.array([2, 3])) is None
