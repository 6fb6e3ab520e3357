import gc
import threading

import pytest

from fxfuse.runtime.garbage_collector import collection_paused


@pytest.fixture(params=[True, False], ids=["collector on", "collector off"])
def enabled(request):
    before = gc.isenabled()
    (gc.enable if request.param else gc.disable)()
    yield request.param
    (gc.enable if before else gc.disable)()


def test_the_last_of_two_overlapping_threads_restores_the_collector(enabled):
    entered, may_leave = threading.Event(), threading.Event()

    def pause():
        with collection_paused():
            entered.set()
            may_leave.wait(60)

    first = threading.Thread(target=pause)
    first.start()
    assert entered.wait(60)
    with collection_paused():
        may_leave.set()
        first.join()
        assert not gc.isenabled()
    assert gc.isenabled() == enabled


def test_an_error_ends_only_its_own_pause(enabled):
    with collection_paused():
        with pytest.raises(KeyError), collection_paused():
            raise KeyError
        assert not gc.isenabled()
    assert gc.isenabled() == enabled
