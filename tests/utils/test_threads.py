import time

import pytest

from podium.utils.threads import thread_map


@pytest.mark.parametrize("count", [0, 1, 50])
def test_results_keep_their_order(count):
    def work(item):
        time.sleep(0.002 * (item % 3 == 0))
        return -item

    assert thread_map(work, range(count)) == [-item for item in range(count)]


def test_an_error_stops_the_other_threads():
    started = []

    def work(item):
        started.append(item)
        time.sleep(0.005)
        return 1 / (item - 1)

    with pytest.raises(ZeroDivisionError):
        thread_map(work, range(1000))
    assert len(started) < 500
