"""Every token once an epoch, under any sequence of row lengths."""

from fractions import Fraction

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from k3train.data.loader.mixture import Mixture
from k3train.data.loader.order import Order, Phase
from k3train.data.sources.spans import Spans

quick = settings(derandomize=True, deadline=None, max_examples=60, database=None)
block_sizes = st.lists(st.integers(1, 60), min_size=1, max_size=20)
legs = st.builds(Phase, rows=st.integers(1, 40), seq_len=st.integers(1, 50), seed=st.integers(0, 3))


def blocks_of(sizes):
    edges = np.cumsum([0, *sizes])
    return Spans(edges[:-1], edges[1:])


def positions(order, rows):
    return [p for k in rows for piece in order.row(k) for p in range(piece.start, piece.stop)]


@quick
@given(block_sizes, st.lists(legs, max_size=4))
def test_no_token_is_repeated_or_skipped_across_changes(sizes, history):
    blocks = blocks_of(sizes)
    seen = []
    for i, leg in enumerate(history):
        read = positions(Order(blocks, history[:i], leg.seq_len, leg.seed), range(leg.rows))
        assert len(read) == leg.rows * leg.seq_len
        seen += read
    # A row may run into later epochs, so finish one that no row has reached.
    epochs = (len(seen) + 50) // blocks.size + 2
    rows = epochs * blocks.size - len(seen)
    seen += positions(Order(blocks, history, 1, 9), range(rows))
    assert np.bincount(seen).tolist() == [epochs] * blocks.size


@quick
@given(block_sizes, st.integers(1, 50))
def test_an_epoch_of_rows_covers_every_token(sizes, seq_len):
    blocks = blocks_of(sizes)
    counts = np.bincount(positions(Order(blocks, [], seq_len, 0), range(-(-blocks.size // seq_len))))
    assert len(counts) == blocks.size and counts.min() >= 1 and counts.max() - counts.min() <= 1


def test_epochs_and_seeds_differ_in_order():
    for sizes in ([40] * 100, [4000]):
        blocks = blocks_of(sizes)
        first, second = (positions(Order(blocks, [], 20, 0), range(k, k + 200)) for k in (0, 200))
        assert first != second and sorted(first) == sorted(second) == list(range(4000))
        assert first != positions(Order(blocks, [], 20, 1), range(200))


def test_long_documents_stay_whole_in_long_rows_after_short_ones():
    order = Order(blocks_of([2**22] * 4096), [Phase(100_000, 8192, 0)], 2**20, 0)
    pieces = [len(order.row(k)) for k in range(200)]
    assert max(pieces) <= 4 and np.mean(pieces) < 1.5


def test_a_row_far_into_a_trillion_tokens_needs_no_replay():
    order = Order(blocks_of([2**24] * 2**16), [Phase(10**8, 8192, 0)], 65536, 0)
    assert sum(piece.stop - piece.start for piece in order.row(10**9)) == 65536


@quick
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=6), st.integers(0, 2**40))
def test_a_mixture_numbers_each_sources_rows_in_turn_and_keeps_its_shares(weights, first):
    mixture = Mixture([Fraction(weight, sum(weights)) for weight in weights])
    counts = mixture.counts(first)
    for row in range(first, first + 50):
        source, k = mixture.locate(row)
        assert k == counts[source]
        counts[source] += 1
    assert counts == mixture.counts(first + 50)
    for count, weight in zip(counts, weights, strict=True):
        assert abs(count - Fraction((first + 50) * weight, sum(weights))) <= len(weights) / 2
