apiVersion: v1
kind: ConfigMap
metadata:
  name: memeray-environment
data:
  MEMERAY_RECIPE: /etc/memeray/recipe.yaml
  MEMERAY_STORE: s3://YOUR-BUCKET/store
  MLFLOW_TRACKING_URI: https://YOUR-MLFLOW-SERVER
  AWS_DEFAULT_REGION: YOUR-REGION
  RAY_USAGE_STATS_ENABLED: "0"
---
# The head and the workers run as this account, so one IAM role bound to it gives all of them the bucket.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: memeray
