# Applied once, by whoever runs the cluster. docs/guides/serve-on-kserve.md explains it.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: enginesmith
spec:
  workloadType: initContainer
  supportedUriFormats:
    - prefix: enginesmith://
  container:
    name: storage-initializer
    image: enginesmith:fetch
    # KServe passes URI DEST as `args`, so setting `args` here would take their place. This
    # container has neither the GPU nor TensorRT-LLM, so it is told those of the runtime below.
    command: [enginesmith, fetch, --gpu=A100-80GB, --toolchain-version=1.2.1]
    env:
      - {name: ENGINESMITH_STORE, value: "s3://engines/store"}
      # To accept only signed releases, give the public key's own text:
      # - name: ENGINESMITH_PUBLIC_KEY
      #   value: |
      #     -----BEGIN PUBLIC KEY-----
      #     ...
      #     -----END PUBLIC KEY-----
    resources:
      requests: {cpu: "1", memory: 256Mi}
      limits: {cpu: "4", memory: 1Gi}
---
# KServe's own Triton runtime has no TensorRT-LLM, and looks for models at the top of /mnt/models.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterServingRuntime
metadata:
  name: enginesmith-triton
spec:
  supportedModelFormats:
    - {name: enginesmith, autoSelect: true}
  protocolVersions: [v2]
  nodeSelector: {enginesmith/gpu: A100-80GB}
  containers:
    - name: kserve-container
      image: nvcr.io/nvidia/tritonserver:26.04-trtllm-python-py3
      # For one rank. docs/serving.md covers several.
      args:
        - tritonserver
        - --model-repository=/mnt/models/triton
        - --http-port=8080
        - --disable-auto-complete-config
        - --backend-config=python,thread-pool-size=64  # at least the requests in flight
      resources:
        requests: {cpu: "4", memory: 32Gi}
        limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 1}
      volumeMounts:
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - {name: shm, emptyDir: {medium: Memory}}
