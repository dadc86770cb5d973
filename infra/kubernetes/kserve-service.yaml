# What a team writes, once kserve-cluster.yaml is applied.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: llama
spec:
  predictor:
    serviceAccountName: engine-reader  # its credentials have infra/policies/reader.json
    model:
      modelFormat: {name: enginesmith}
      storageUri: enginesmith://llama@prod
