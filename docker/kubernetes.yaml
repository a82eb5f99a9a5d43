# Two replicas of the proxy. Change the settings and the image, then:
#   kubectl create secret generic evenrank --from-literal EVENRANK_ADMIN_TOKEN=... \
#       --from-literal EVENRANK_USER=... --from-literal EVENRANK_PASSWORD=...
#   kubectl apply --filename docker/kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: evenrank
data:
  evenrank.toml: |
    [cluster]
    url = "http://opensearch:9200"

    [server]
    host = "0.0.0.0"
    admin_host = "0.0.0.0"  # probes and scrapes come from outside the pod
    admin_port = 9281

    # Each pod keeps small groups' books until it ends. With scope = "traffic", or to keep
    # them longer, share them in Valkey or Redis.
    # [ledger]
    # url = "redis://valkey:6379"

    [indices.jobs]
    group = "gender"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: evenrank
spec:
  replicas: 2
  selector:
    matchLabels: { app: evenrank }
  template:
    metadata:
      labels: { app: evenrank }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9281"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 40  # the pause below, then 20 s for the requests under way
      containers:
        - name: evenrank
          image: registry.example.com/evenrank:0.3.0  # build docker/Dockerfile, and push it
          ports:
            - { name: search, containerPort: 9280 }
            - { name: admin, containerPort: 9281 }
          envFrom:
            - secretRef: { name: evenrank, optional: true }
          startupProbe:
            httpGet: { path: /health, port: admin }
            periodSeconds: 2
            failureThreshold: 90
          livenessProbe:
            httpGet: { path: /health, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /ready, port: admin }
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }  # until the Service stops sending requests here
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: settings, mountPath: /etc/evenrank, readOnly: true }
      volumes:
        - name: settings
          configMap: { name: evenrank }
---
apiVersion: v1
kind: Service
metadata:
  name: evenrank
spec:
  selector: { app: evenrank }
  ports:
    - { name: search, port: 9280, targetPort: search }
