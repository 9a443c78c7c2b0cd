# Needs KubeRay 1.6 or later, environment.yaml, and the recipe as a ConfigMap. See docs/deploying.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: memeray
spec:
  rayVersion: "2.61.0"
  # KubeRay draws a token, keeps it in a Secret with the cluster's name, and gives it to every Ray container.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    # Long enough to keep a worker, and its cached backbones, from one stage to the next.
    idleTimeoutSeconds: 300
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities:
        drop: [ALL]
  headGroupSpec:
    serviceType: ClusterIP
    enableIngress: false
    rayStartParams:
      # Not 0: Ray Data sizes its work by the nodes that exist, and ingest should not need a GPU node.
      # The pod's other CPUs are for the driver and Ray itself.
      num-cpus: "4"
    template:
      spec:
        serviceAccountName: memeray
        securityContext: &not-root
          runAsNonRoot: true
          seccompProfile:
            type: RuntimeDefault
        containers:
          - name: ray-head
            image: &image YOUR-REGISTRY/memeray:1
            securityContext: *unprivileged
            envFrom: &environment
              - configMapRef:
                  name: memeray-environment
              # Keys for S3 and MLflow, where no role provides them.
              - secretRef:
                  name: memeray-credentials
                  optional: true
            resources:
              # The driver takes about 8 GB, and Ray's object store up to 30% of the limit.
              requests: {cpu: "6", memory: 24Gi, ephemeral-storage: 60Gi}
              limits: {cpu: "6", memory: 24Gi}
            volumeMounts: &mounts
              - {name: recipe, mountPath: /etc/memeray, readOnly: true}
              - {name: cache, mountPath: /home/ray/.cache}
        volumes: &volumes
          - name: recipe
            configMap:
              name: memeray-recipe
          # Backbones and datasets' zips. The ephemeral-storage requests reserve the room.
          - name: cache
            emptyDir: {}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      # Twice the recipe's cluster.workers.
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: memeray
          # KubeRay lets this account edit the cluster, which only the head's autoscaler needs.
          automountServiceAccountToken: false
          securityContext: *not-root
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              securityContext: *unprivileged
              envFrom: *environment
              resources:
                # Two CPUs go with the GPU, and the rest decode pictures.
                requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1", ephemeral-storage: 60Gi}
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
              volumeMounts: *mounts
          volumes: *volumes
