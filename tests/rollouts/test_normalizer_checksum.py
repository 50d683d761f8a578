"""A saved normaliser loads the values that were saved, or says that it is damaged."""

import json
import random
import re

import numpy as np
import pytest

from shmvec import Normalizer
from tests.rollouts.test_normalizer import VERSION_1, trained


@pytest.fixture
def saved(tmp_path):
    (normalizer := trained()).save(path := tmp_path / "n.json")
    return path, normalizer.state_dict()


def damaged(data, rng):
    """One to four flipped bits, changed digits, or spans that are cut or overwritten."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        start, size = rng.randrange(len(data)), rng.choice([1, 1, 2, 4, 16, 64])
        match rng.randrange(4):
            case 0:
                data[start] ^= 1 << rng.randrange(8)
            case 1:
                data[start] = rng.choice(b"0123456789")
            case 2:
                del data[start : start + size]
            case 3:
                data[start : start + size] = rng.choices(b"abc123 ", k=size)
    return data


@pytest.mark.filterwarnings("error")
def test_no_damaged_file_loads_other_values(saved, trials=1500):
    (path, state), rng, refused = saved, random.Random(0), 0
    data = path.read_bytes()
    for _ in range(trials):
        path.write_bytes(damaged(data, rng))
        try:
            assert Normalizer.load(path).state_dict() == state
        except ValueError as error:
            refused += str(path) in str(error)
    assert refused > 0.9 * trials


def test_damage_to_the_checksums_own_entry_does_not_turn_it_off(saved):
    path, _ = saved
    text = path.read_text().replace('"gamma": 0.99', '"gamma": 0.98')
    for start in range(*re.search(r'"checksum": "[^"]*",', text).span()):
        for size in 1, 4, 8:
            for filler in "", "x" * size:
                path.write_text(text[:start] + filler + text[start + size :])
                with pytest.raises(ValueError, match=r"n\.json"):
                    Normalizer.load(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_was_only_reformatted_or_annotated_loads(encoding, tmp_path):
    state = json.loads(VERSION_1.read_text())
    state["observations"][0]["mean"][0] = -0.0
    (normalizer := Normalizer.from_state_dict(state)).save(path := tmp_path / "n.json")
    text = json.dumps(json.loads(path.read_text()) | {"commit": "ab12" * 10}, indent="\t", sort_keys=True)
    text = re.sub(r"(\d)\.0\b", r"\1", text.replace("-0.0", "0")).replace("2.5", "25e-1")
    for version in text, json.dumps(json.loads(text, parse_int=float)):
        path.write_text(version, encoding, newline="\r\n")
        assert Normalizer.load(path).state_dict() == normalizer.state_dict()


def test_an_edited_state_dict_loads_with_a_warning_until_its_checksum_is_deleted(saved, recwarn):
    path, state = saved
    state["observations"][0]["mean"][0] = 5.0
    path.write_text(json.dumps(state))
    for load in lambda: Normalizer.from_state_dict(state), lambda: Normalizer.load(path):
        with pytest.warns(UserWarning, match='damaged or was edited.*delete the entry "checksum"') as caught:
            assert load().state_dict()["observations"] == state["observations"]
        assert caught[0].filename == __file__
    del state["checksum"]
    assert Normalizer.from_state_dict(state).state_dict()["observations"] == state["observations"]
    assert not recwarn


@pytest.mark.parametrize(
    ("obs", "cause"),
    [
        ({"image": 7}, r"'state' is missing from the keys \['image'\]"),
        ({"state": ()}, "0 is missing from a tuple"),
        ({"state": None}, "0 is missing from a NoneType"),
        (np.zeros(2), "'state' is missing from a ndarray"),
        ({"state": ([1.0], 1)}, r"the statistics are of samples of shape \(2,\)"),
    ],
)
def test_an_observation_that_lacks_a_leaf_is_named(obs, cause):
    with pytest.raises(ValueError, match=rf"observation\['state'\]\[0\]: {cause}"):
        Normalizer.load(VERSION_1).normalize(obs)
