# The paper's recipe on a cluster. The nodes mount this file, so changing it needs no new image.
extends: paper
name: hateful-memes
data:
  source: s3://YOUR-BUCKET/hateful_memes.zip
dapt:
  data: s3://YOUR-BUCKET/MMHS150K
cluster:
  # Both are set because an autoscaling cluster shows no GPU until one is asked for.
  # Keep the GPU group's maximum at twice `workers`, so that DAPT and the teacher can run at the same time.
  workers: 2
  gpus_per_worker: 1
