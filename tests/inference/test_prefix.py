"""The pool's bookkeeping, against a plain list of prefixes."""

from hypothesis import given, settings
from hypothesis import strategies as st

from k3train.inference.prefix import PrefixTree

# In Python, -1 and -2 have the same hash.
SEQUENCES = st.lists(st.sampled_from([-1, -2]), min_size=1, max_size=9).map(tuple)


@settings(max_examples=200)
@given(st.integers(0, 8), st.integers(1, 4), st.lists(st.tuples(st.integers(0, 3), SEQUENCES), max_size=30))
def test_the_tree_is_a_list_of_prefixes_by_last_use(size, block, actions):
    tree, pool, held = PrefixTree(size, block), {}, []

    def chain(ids):
        return [ids[:end] for end in (*range(block, len(ids), block), len(ids)) if end]

    def use(prefixes):
        held[:] = [each for each in held if each not in prefixes] + prefixes[::-1]

    def add(ids):
        before = chain(ids)[:-1]
        use([each for each in before if each in held])
        slot = tree.add(ids)
        fits = all(each in held for each in before) and len(before) < size
        assert (slot is not None) == (fits and ids not in held)
        if slot is not None:
            assert pool.get(slot) == (held.pop(0) if len(held) == size else None) and 0 <= slot < size
            pool[slot] = ids
        if fits:
            use(chain(ids))

    for action, ids in actions:
        for prefix in [[], [ids], chain(ids), chain(ids)][action]:
            add(prefix)
        if action % 2 == 0:
            longest = max((each for each in held if ids[: len(each)] == each), key=len, default=())
            slots, length = tree.match(ids)
            assert length == len(longest) and [pool[slot] for slot in slots] == chain(longest)
            use(chain(longest))
        assert all(parent in pool.values() for each in pool.values() for parent in chain(each))
