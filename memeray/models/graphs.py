"""Each student as a function of padded tensors alone, which is what ONNX can hold.

`tokens` and `mask` are [batch, length], `pixels` is [batch, height, width, 3] in 8 bits, and the result is features.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from memeray.data.preprocessing import ClipPreprocessor
from memeray.models.encoders import Encoder
from memeray.models.heads import side_by_side
from memeray.models.text_encoder import TextEncoder
from memeray.models.vilt import Vilt, attention_inputs, feed_forward


class Graph(nn.Module):
    width: int
    free_sizes: dict[str, dict[int, str]]
    """Each input's axes beside the batch that may have any size."""


class ViltGraph(Graph):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.backbone = Vilt(folder)
        self.width = self.backbone.width
        self.free_sizes = {"tokens": {1: "length"}, "mask": {1: "length"}, "pixels": {1: "height", 2: "width"}}

    def forward(self, tokens: Tensor, mask: Tensor, pixels: Tensor) -> Tensor:
        vilt, embeddings = self.backbone.vilt, self.backbone.vilt.embeddings
        projection, patch = embeddings.patch_embeddings.projection, self.backbone.patch
        batch, grid = pixels.shape[0], (pixels.shape[1] // patch, pixels.shape[2] // patch)
        # As a product and not a convolution, so that it is quantised with the others.
        cut = pixels[:, : grid[0] * patch, : grid[1] * patch].reshape(batch, grid[0], patch, grid[1], 3 * patch)
        cut = cut.transpose(2, 3).reshape(batch, -1, 3 * patch**2).float() / 127.5 - 1
        patches = F.linear(cut, projection.weight.permute(0, 2, 3, 1).flatten(1), projection.bias)
        words = self.backbone.embed_words(tokens, torch.arange(tokens.shape[1]))
        first, square = self.backbone.picture_places()
        square = square.view(1, int(len(square) ** 0.5), -1, self.width).permute(0, 3, 1, 2)
        places = F.interpolate(square, grid, mode="bilinear", align_corners=True)[0].flatten(1).T
        hidden = torch.cat([words, first.expand(batch, 1, -1), patches + places], dim=1)
        hiding = F.pad((1 - mask).float(), (0, 1 + patches.shape[1]))[:, None, None] * -1e9
        for block in vilt.encoder.layer:
            query, key, value = attention_inputs(block, hidden).permute(2, 0, 3, 1, 4)
            if block is vilt.encoder.layer[-1]:
                query, hidden = query[:, :, :1], hidden[:, :1]
            weights = (query * query.shape[-1] ** -0.5 @ key.mT + hiding).softmax(-1)
            hidden = feed_forward(block, hidden, (weights @ value).transpose(1, 2).flatten(2))
        return vilt.pooler.dense(vilt.layernorm(hidden[:, 0])).tanh()


class TextGraph(Graph):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.backbone = TextEncoder(folder, None)
        self.backbone.encoder.set_attn_implementation("eager")
        self.width = self.backbone.width
        self.free_sizes = {"tokens": {1: "length"}, "mask": {1: "length"}}

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states = self.backbone.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class DualGraph(Graph):
    """Its towers have one size each, to which other sizes are padded or resized. The preprocessor's pass unchanged."""

    def __init__(self, folder: Path, side: int | None, max_tokens: int | None) -> None:
        from memeray.models.dual_encoder import DualEncoder

        super().__init__()
        self.backbone: Any = DualEncoder(folder, None, side, max_tokens, is_quickened=False)
        self.width = self.backbone.width
        self.free_sizes = {"tokens": {1: "length"}, "pixels": {1: "height", 2: "width"}}
        self.sizes = ClipPreprocessor(folder, side, max_tokens)

    def forward(self, tokens: Tensor, pixels: Tensor) -> Tensor:
        clip, sizes = self.backbone.clip, self.sizes
        padding = tokens.new_full((tokens.shape[0], sizes.max_tokens), sizes.pad_id)
        tokens = torch.cat([tokens, padding], dim=1).index_select(1, torch.arange(sizes.max_tokens))
        if sizes.resize_mode == "shortest":
            side = torch.sym_min(pixels.shape[1], pixels.shape[2])
            for axis in (1, 2):
                pixels = pixels.index_select(axis, torch.arange(side) + (pixels.shape[axis] - side) // 2)
        resized = F.interpolate(self.backbone.normalised(pixels), (sizes.side,) * 2, mode="bicubic", antialias=True)
        return side_by_side(clip.encode_image(resized), clip.encode_text(tokens))


def load_graph(encoder: Encoder, folder: Path) -> Graph:
    if encoder.architecture == "dual_encoder":
        return DualGraph(folder, encoder.short_side, encoder.max_tokens)
    return ViltGraph(folder) if encoder.architecture == "vilt" else TextGraph(folder)
