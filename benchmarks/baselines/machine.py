"""Where the baselines compute, and in what precision."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_CPU = DEVICE == "cpu"
# Without instructions for it bf16 is emulated, and float32 is the one to beat.
BF16 = not ON_CPU or torch.cpu._is_avx512_bf16_supported()
DTYPE = torch.bfloat16 if BF16 else torch.float32
LOADERS = 1 if ON_CPU else 8
