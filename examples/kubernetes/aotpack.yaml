# Two replicas behind vllm-router. Clients use http://aotpack/v1. See docs/deployment.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aotpack-server
spec:
  replicas: 2
  selector:
    matchLabels: {app: aotpack-server}
  template:
    metadata:
      labels: {app: aotpack-server}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 75 # the pause below, the drain, and some to spare
      containers:
        - name: server
          image: REGISTRY/aotpack-server
          args: [--host=0.0.0.0, --kv-cache-memory=1G, --shutdown-timeout=60, --split-special-tokens]
          env:
            - name: AOTPACK_API_KEY
              valueFrom:
                secretKeyRef: {name: aotpack, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "4", memory: 4Gi}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe: # restarts a server whose engine has died, or keeps failing
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop: # lets the router drop this pod before its port closes
              exec: {command: [sleep, "5"]}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: aotpack-router
spec:
  selector:
    matchLabels: {app: aotpack-router}
  template:
    metadata:
      labels: {app: aotpack-router}
    spec:
      serviceAccountName: aotpack-router
      containers:
        - name: router
          image: REGISTRY/aotpack-router
          args:
            - --host=0.0.0.0
            - --port=30000
            - --policy=cache_aware
            - --service-discovery
            - --selector=app=aotpack-server
            - --service-discovery-port=8000
            - --service-discovery-namespace=$(NAMESPACE)
            - --worker-startup-check-interval=1
            - --health-check-interval-secs=5
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe:
            httpGet: {path: /health, port: http}
---
apiVersion: v1
kind: Service
metadata:
  name: aotpack
spec:
  selector: {app: aotpack-router}
  ports:
    - {port: 80, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: aotpack-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aotpack-router
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: aotpack-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: aotpack-router}
subjects:
  - {kind: ServiceAccount, name: aotpack-router}
