import numpy as np

from fleetwing.core.cache import PoolSpec
from fleetwing.scheduler.pool import Pool
from fleetwing.scheduler.prefix_tree import PrefixTree


def test_pages_come_in_runs_even_after_reuse():
    pool = Pool(PoolSpec(100))
    first, second = pool.take(40), pool.take(40)
    pool.release(np.random.default_rng(0).permutation(first))

    assert second.tolist() == list(range(41, 81))
    assert pool.take(30).tolist() == list(range(1, 31))


def test_eviction_takes_the_ends_of_the_least_recently_used_prompts():
    pool = Pool(PoolSpec(30))
    tree = PrefixTree([pool], page_size=1)
    prompts = [np.arange(start, start + 10) for start in (0, 100, 200)]
    for keys in prompts:
        pages = pool.take(10)
        tree.insert("", keys, pages[None])
        pool.release(pages)
    tree.match("", prompts[0])

    tree.evict(0, 14)

    assert [tree.match("", keys).pages.shape[1] for keys in prompts] == [10, 0, 6]
    assert pool.free == 14
