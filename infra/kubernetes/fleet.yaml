# Everything that the pool templates name, and a Prefect worker for each pool. The steps are in
# docs/guides/set-up-a-fleet-on-kubernetes.md.
apiVersion: v1
kind: Namespace
metadata:
  name: enginesmith
---
# Settings for the workers and for every run. Edit both values.
apiVersion: v1
kind: Secret
metadata: {name: enginesmith-store, namespace: enginesmith}
stringData:
  ENGINESMITH_STORE: s3://engines/store
  PREFECT_API_URL: http://prefect-server.prefect:4200/api
---
# The recipes, one file for each key. It starts empty, so that applying this file again keeps them.
apiVersion: v1
kind: ConfigMap
metadata: {name: enginesmith-recipes, namespace: enginesmith}
---
# Runs use this account. Give it a role with infra/policies/publisher.json.
apiVersion: v1
kind: ServiceAccount
metadata: {name: enginesmith, namespace: enginesmith}
automountServiceAccountToken: false  # a run never calls Kubernetes
---
# Workers use this account. They start and watch jobs, and never touch the store.
apiVersion: v1
kind: ServiceAccount
metadata: {name: prefect-worker, namespace: enginesmith}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: prefect-worker, namespace: enginesmith}
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, get, list, watch]
  - apiGroups: [""]
    resources: [pods, pods/log]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: prefect-worker, namespace: enginesmith}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: prefect-worker}
subjects:
  - {kind: ServiceAccount, name: prefect-worker, namespace: enginesmith}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: prefect-workers, namespace: enginesmith}
spec:
  replicas: 1
  selector:
    matchLabels: {app: prefect-workers}
  template:
    metadata:
      labels: {app: prefect-workers}
    spec:
      serviceAccountName: prefect-worker
      securityContext: {runAsNonRoot: true, runAsUser: 1000}
      containers:
        - &worker
          name: cpu
          image: prefecthq/prefect:3.9.8-python3.11-kubernetes
          args: [prefect, worker, start, --type=kubernetes, --install-policy=never, --pool=cpu]
          envFrom:
            - secretRef: {name: enginesmith-store}
          env:
            # Not PREFECT_HOME: a worker passes its Prefect settings on to every job.
            - {name: HOME, value: /tmp}
            - {name: DO_NOT_TRACK, value: "1"}
            # Otherwise it watches the whole cluster, which the role does not allow.
            - {name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES, value: enginesmith}
            # Jobs then refer to the server's password, instead of spelling it out.
            - name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME
              value: enginesmith-store
            - name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY
              value: PREFECT_API_AUTH_STRING
          resources:
            requests: {cpu: 100m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false}
        - <<: *worker
          name: a100
          args: [prefect, worker, start, --type=kubernetes, --install-policy=never, --pool=a100]
