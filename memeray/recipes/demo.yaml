# The paper's pipeline in miniature, on harmless memes that memeray draws. Both models start from random weights,
# hence the high learning rates.
name: memeray-demo
precision: float32
data:
  source: demo
dapt:
  epochs: 4
  learning_rate: 1.0e-3
teacher:
  backbone: demo
  text_encoder: null
student:
  backbone: demo
  short_side: 32
  epochs: 8
  learning_rate: 1.0e-2
ablate:
  full_learning_rate: 1.0e-3
