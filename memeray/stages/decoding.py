"""From a shard's pictures and text to an encoder's inputs: the part of batch inference that needs only a CPU."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd

from memeray.data.preprocessing import Example
from memeray.data.rows import KEY, memes_in
from memeray.data.shards import Shards
from memeray.models.encoders import Encoder

Decoded = tuple[dict[str, list[str]], list[Example]]
"""The rows' keys, by column, and their examples."""


class Decoder:
    def __init__(self, shards: Shards, wanted: pd.DataFrame, encoder: Encoder, folder: Callable[[], Path]) -> None:
        """`wanted` has whole keys, or only splits."""
        self.shards, self.wanted = shards, pd.MultiIndex.from_frame(wanted)
        self.preprocess = encoder.preprocessor(folder())

    def __call__(self, shard: str) -> Decoded:
        table = self.shards.read(shard)
        table = table.filter(pd.MultiIndex.from_frame(table.select(self.wanted.names).to_pandas()).isin(self.wanted))
        return table.select(KEY).to_pydict(), list(map(self.preprocess, memes_in(table)))
