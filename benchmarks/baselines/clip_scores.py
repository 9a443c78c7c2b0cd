"""A plain open_clip loop, from picture files to embeddings."""

from pathlib import Path

import open_clip
import torch
from common import picture, start
from huggingface_hub import hf_hub_download
from machine import BF16, DEVICE, DTYPE, LOADERS, ON_CPU
from torch.nn import functional as F
from torch.utils.data import DataLoader


def siglip():
    """Its folder in the hub's cache, where the tokenizer is found without the network."""
    return Path(hf_hub_download("timm/ViT-B-16-SigLIP", "open_clip_config.json")).parent


class Clip:
    def __init__(self, folder, compiles):
        name = f"local-dir:{folder}"
        model, _, self.transform = open_clip.create_model_and_transforms(name, device=DEVICE)
        self.model, self.tokenizer = model.eval(), open_clip.get_tokenizer(name)
        for module in model.modules():
            # On a CPU, plain products are quicker than SDPA.
            for switch in vars(module).keys() & {"fused_attn", "use_sdpa"}:
                setattr(module, switch, not ON_CPU)
            if compiles and type(module).__name__.endswith("Block"):
                module.compile()

    def batches(self, rows, shuffle=False):
        def collate(own):
            pixels = torch.stack([self.transform(picture(row)) for row in own])
            return pixels, self.tokenizer([row["text"] for row in own]), torch.tensor([row["label"] for row in own])

        loader = DataLoader(rows, 32, shuffle, collate_fn=collate, num_workers=LOADERS)
        return ([tensor.to(DEVICE) for tensor in batch] for batch in loader)

    def features(self, pixels, tokens):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=BF16):
            towers = self.model.encode_image(pixels), self.model.encode_text(tokens)
        return torch.cat([F.normalize(own.float()) * own.shape[1] ** 0.5 for own in towers], dim=1)

    @torch.no_grad()
    def embed(self, rows):
        return torch.cat([self.features(pixels, tokens) for pixels, tokens, _ in self.batches(rows)])


if __name__ == "__main__":
    arguments, rows = start(backbone="")
    clip = Clip(arguments.backbone, arguments.compile)
    clip.model.to(DTYPE)
    torch.save(clip.embed(rows), arguments.out / "embeddings.pt")
