# Runs on the cluster of raycluster.yaml, whose image and token KubeRay gives to the submitting pod.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: memeray-student
spec:
  clusterSelector:
    ray.io/cluster: memeray
  entrypoint: python jobs/student.py
