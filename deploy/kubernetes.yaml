# Runs the pipelines below. No test applies this to a cluster.
#
# Set the image to one built from deploy/Dockerfile, give the service account a role that may use the bucket, then:
#   kubectl create secret generic alluvium --from-literal=KAFKA_PASSWORD=...
#   kubectl apply --filename deploy/kubernetes.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: alluvium
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: alluvium
data:
  pipelines.toml: |
    memory = "1GiB"
    metrics = "${POD_IP}:9464"

    [pipelines.shop]
    source = "kafka://kafka:9093/^pg[.].*"
    table = "s3://lake/mirror/{db}/{schema}/{table}"
    cdc = "debezium"

    [pipelines.shop.X]
    "security.protocol" = "SASL_SSL"
    "sasl.mechanism" = "SCRAM-SHA-512"
    "sasl.username" = "alluvium"
    "sasl.password" = "${KAFKA_PASSWORD}"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: alluvium
spec:
  # Replicas share Kafka's partitions.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: alluvium
  template:
    metadata:
      labels:
        app.kubernetes.io/name: alluvium
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: alluvium
      # A service named alluvium would otherwise set ALLUVIUM_* variables, which are options.
      enableServiceLinks: false
      # On SIGTERM it commits what it holds. Being killed first loses nothing.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: alluvium
          image: alluvium:0.1.0
          args: [run, /etc/alluvium/pipelines.toml]
          env:
            - name: AWS_REGION
              value: us-east-1
            - name: ALLUVIUM_LOG_FORMAT
              value: json
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          envFrom:
            - secretRef:
                name: alluvium
          ports:
            - name: metrics
              containerPort: 9464
          # /healthz fails while any one pipeline does. The process retries that one itself, and a restart would
          # interrupt the rest, so it decides readiness only.
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 30
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 1280Mi}
            limits: {memory: 1280Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: pipelines, mountPath: /etc/alluvium, readOnly: true}
            # A key index that does not fit in memory goes here.
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: pipelines
          configMap:
            name: alluvium
        - name: scratch
          emptyDir: {}
