import pytest

from tests.distributed.ranks import Pool


@pytest.fixture(scope="package")
def pools():
    made = []
    yield made
    for pool in made:
        pool.close()


@pytest.fixture
def on_ranks(pools):
    """`on_ranks(size, function, *args)`. After a failure the ranks may be out of step, so new ones take over."""
    if pools and not pools[0].is_sound:
        pools.pop().close()
    if not pools:
        pools.append(Pool(4))
    return pools[0].run
