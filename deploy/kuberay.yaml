# A reslens cluster on Kubernetes, for KubeRay 1.6 or later. Fill in the image first.
# docs/guides/cluster.md has the steps. They have never been run.
#
# End it with `kubectl delete raycluster reslens`. `kubectl delete -f` would delete the results too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: reslens-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: reslens
spec:
  rayVersion: "2.61.0"
  # KubeRay makes a token, keeps it in a Secret named after the cluster, and gives it to every pod.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300

  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      # Keeps replicas off the head. The driver and its own tasks ask for no CPUs.
      num-cpus: "0"
    template:
      spec:
        securityContext:
          fsGroup: 1000  # lets the image's user write to the volume
        containers:
          - name: ray-head
            image: &image FILL-IN/reslens:0.2.0
            env:
              - {name: RESLENS_DB, value: /results/results.duckdb}
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: hugging-face, key: token, optional: true}
            resources:
              limits: {cpu: "3", memory: 12Gi}
            volumeMounts:
              - {name: results, mountPath: /results}
        volumes:
          - name: results
            persistentVolumeClaim: {claimName: reslens-results}

  # A group's `resources` names its GPU, so that reslens can size replicas while it has no pods.
  # Keep that in step with the nodeSelector, which here names AWS instance types.
  workerGroupSpecs:
    - groupName: gpu
      minReplicas: 0
      maxReplicas: 8
      resources: {"accelerator_type:L4": "1"}
      rayStartParams: {}
      template:
        spec:
          nodeSelector: {node.kubernetes.io/instance-type: g6.2xlarge}
          tolerations: &gpu-tolerations
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              resources:
                requests: {ephemeral-storage: 40Gi}  # downloaded weights
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}

    - groupName: multi-gpu
      minReplicas: 0
      maxReplicas: 2
      resources: {"accelerator_type:L40S": "1"}
      rayStartParams: {}
      template:
        spec:
          nodeSelector: {node.kubernetes.io/instance-type: g6e.12xlarge}
          tolerations: *gpu-tolerations
          containers:
            - name: ray-worker
              image: *image
              resources:
                requests: {ephemeral-storage: 200Gi}
                limits: {cpu: "44", memory: 320Gi, nvidia.com/gpu: "4"}
