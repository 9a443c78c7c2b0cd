import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from memeray.models.text_batches import by_length


@given(st.lists(st.integers(1, 200)), st.integers(0, 100))
def test_groups_by_length_hold_each_text_once_with_little_padding(lengths, spare):
    groups = by_length(lengths, spare)
    assert sorted(place for group in groups for place in group) == list(range(len(lengths)))
    for own in (np.array(lengths)[group] for group in groups):
        assert (own.max() - own).sum() <= spare
