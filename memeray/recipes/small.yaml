# CLIP B/32, at under a third of the `siglip` student's cost, taught by the same teacher.
extends: siglip
name: memeray-small
student:
  backbone: timm/vit_base_patch32_clip_224.openai
  max_tokens: 40
