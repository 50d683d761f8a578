import pytest

from shmvec.ipc import spinner

MS = 1_000_000


@pytest.mark.parametrize(
    ("late", "every", "rests"),
    [(2 * MS, 3 * MS, True), (MS // 10, MS // 5, False), (50 * MS, 100 * MS, False)],
    ids=["a rival", "on time", "hiccups"],
)
def test_only_a_rival_stops_the_spinning_and_only_for_a_while(late, every, rests, monkeypatch):
    now = 0
    monkeypatch.setattr(spinner, "perf_counter_ns", lambda: now)
    waiter = spinner.Spinner()
    for _ in range(50):
        now += every
        waiter.came_back(now - late)
    assert waiter.is_resting() == rests
    now += 300 * MS
    assert not waiter.is_resting()


def test_a_spin_ends_with_or_without_its_counter():
    words = memoryview(bytearray(16)).cast("q")
    words[0] = 4
    assert spinner.Spinner().until(words, 0, 3) == 4
    assert spinner.Spinner().until(words, 0, 5) == 4
