# Set the image and the config below. Then:
#   kubectl create secret generic geowatch --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply --filename kubernetes.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: geowatch
data:
  exporter.toml: |
    [kafka]
    bootstrap = "kafka:9092"

    [http]
    token_file = "/run/secrets/geowatch/token"

    [[streams]]
    topic_pattern = 'spatial\..*'
---
apiVersion: v1
kind: Service
metadata:
  name: geowatch
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: geowatch
  # Prometheus and the dashboard must reach the exporter during a broker outage, when it is not ready.
  publishNotReadyAddresses: true
  ports:
    - name: http
      port: 10190
      targetPort: http
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: geowatch
spec:
  serviceName: geowatch
  replicas: 1
  # Otherwise a pod that cannot reach its broker would never be replaced by a corrected one.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: geowatch
  template:
    metadata:
      labels:
        app.kubernetes.io/name: geowatch
    spec:
      automountServiceAccountToken: false
      # Service links would add GEOWATCH_* variables, which are the exporter's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10190
        runAsGroup: 10190
        fsGroup: 10190
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: exporter
          image: geowatch:0.1.0
          env:
            - name: STATE_DIRECTORY
              value: /var/lib/geowatch
          ports:
            - name: http
              containerPort: 10190
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # Add 300Mi and one CPU for each validator worker.
          resources:
            requests: {cpu: 250m, memory: 300Mi}
            limits: {cpu: "1", memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/geowatch, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/geowatch, readOnly: true}
            - {name: state, mountPath: /var/lib/geowatch}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: geowatch}
        - name: secrets
          secret: {secretName: geowatch, defaultMode: 0440}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
