import pytest

from k3train.data import threads


@pytest.mark.parametrize(("slots", "ahead"), [([0], 0), ([1], 4), ([2], 2), ([1, 0, 0], 4)])
def test_results_come_in_order_with_few_items_read_ahead(monkeypatch, slots, ahead):
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)
    read = []
    items = (read.append(i) or i for i in range(30))
    results = threads.parallel_map(lambda i: -i, items, lambda i: slots[i % len(slots)])
    seen = [(result, len(read) - given) for given, result in enumerate(results, 1)]
    assert [result for result, _ in seen] == [-i for i in range(30)]
    assert max(count for _, count in seen) == ahead
