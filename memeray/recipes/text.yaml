# A small Transformers encoder as the student, for posts without pictures.
name: memeray-text
data:
  pictures: false
dapt:
  epochs: 0
teacher:
  backbone: null
  text_encoder: intfloat/e5-small-v2
  members: [text]
  weights: fitted
  folds: 5
student:
  architecture: text
  backbone: intfloat/e5-small-v2
  top_blocks: 6
  batch_size: 16
  learning_rate: 3.0e-3
  epochs: 8
  # Large sets need fewer passes. One may be all, so distillation has no ramp.
  max_steps: 2500
distill:
  ramp_epochs: 0
