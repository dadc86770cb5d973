# Triton on a release that an init container fetches.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: engine-reader  # give it a role with infra/policies/reader.json
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llama
spec:
  replicas: 2
  selector:
    matchLabels: {app: llama}
  template:
    metadata:
      labels: {app: llama}
    spec:
      serviceAccountName: engine-reader
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      nodeSelector: {enginesmith/gpu: A100-80GB}
      initContainers:
        - name: fetch
          image: enginesmith:fetch
          # This container has neither the GPU nor TensorRT-LLM, so it is told the server's.
          args:
            - fetch
            - llama@production
            - /release
            - --store=s3://engines/store
            - --gpu=A100-80GB
            - --toolchain-version=1.2.1
            - --serving-path=/release
            - --allow-stale
          volumeMounts:
            - {name: release, mountPath: /release}
      containers:
        - name: triton
          image: nvcr.io/nvidia/tritonserver:26.04-trtllm-python-py3
          # For one rank. docs/serving.md covers several.
          command:
            - tritonserver
            - --model-repository=/release/triton
            - --disable-auto-complete-config
            - --backend-config=python,thread-pool-size=64  # at least the requests in flight
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: release, mountPath: /release, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        # With a persistent volume instead, a new pod moves only the files that changed.
        - {name: release, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
