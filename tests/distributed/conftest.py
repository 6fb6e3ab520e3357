import pytest

from tests.distributed.ranks import Pool


@pytest.fixture(scope="package")
def pools():
    made = {}
    yield made
    for pool in made.values():
        pool.close()


def _runner(pools, processes):
    """After a failure the ranks may be out of step, so new ones take over."""
    if processes in pools and not pools[processes].is_sound:
        pools.pop(processes).close()
    if processes not in pools:
        pools[processes] = Pool(processes)
    return pools[processes].run


@pytest.fixture
def on_ranks(pools):
    """`on_ranks(size, function, *args)`, for up to four ranks."""
    return _runner(pools, 4)


@pytest.fixture
def on_two_ranks(pools):
    """The same in a world of just two processes, for libraries that count them all."""
    return _runner(pools, 2)
