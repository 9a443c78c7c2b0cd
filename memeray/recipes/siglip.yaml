# A SigLIP dual encoder as the student, taught by a cross-fitted teacher with retrieval.
name: memeray-siglip
dapt:
  epochs: 0
teacher:
  backbone: timm/ViT-B-16-SigLIP
  text_encoder: sentence-transformers/all-mpnet-base-v2
  members: [contrastive, text, neighbours]
  weights: fitted
  folds: 5
student:
  architecture: dual_encoder
  backbone: timm/ViT-B-16-SigLIP
  top_blocks: 2
  head: mlp
  head_width: 256
  dropout: 0.5
  epochs: 4
distill:
  tau: 0.52
  temperature: 3.5
  weight: 1.2
  ramp_epochs: 1
