"""BitFit on every block of SigLIP, in a plain open_clip loop, with the `siglip` recipe's head and schedule."""

import math

import torch
from clip_scores import Clip, siglip
from common import bitfit, quality, report_held_out, split, start
from machine import DEVICE
from torch import nn
from torch.nn import functional as F
from transformers import get_linear_schedule_with_warmup

arguments, rows = start(epochs=4)
torch.manual_seed(0)
clip, train = Clip(siglip(), arguments.compile), split(rows, "train")
head = nn.Sequential(nn.Dropout(0.5), nn.Linear(2 * 768, 256), nn.GELU(), nn.Linear(256, 2)).to(DEVICE)
model = nn.ModuleList([bitfit(clip.model), head])
tuned = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
optimiser = torch.optim.AdamW(tuned.values(), 1e-3, fused=True)
steps = arguments.epochs * math.ceil(len(train) / 32)
schedule = get_linear_schedule_with_warmup(optimiser, steps // 10, steps)
weights = len(train) / (2 * torch.tensor([row["label"] for row in train], device=DEVICE).bincount())


@torch.no_grad()
def measure(name):
    return quality(split(rows, name), head.eval()(clip.embed(split(rows, name))).cpu())


for _ in range(arguments.epochs):
    head.train()
    for pixels, tokens, labels in clip.batches(train, shuffle=True):
        F.cross_entropy(head(clip.features(pixels, tokens)), labels, weights).backward()
        nn.utils.clip_grad_norm_(tuned.values(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    print("validation", measure("val"), flush=True)
    torch.save(tuned, arguments.out / "tuned.pt")
    report_held_out(lambda: measure("test"))
