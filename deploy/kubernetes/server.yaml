apiVersion: v1
kind: Service
metadata:
  name: probe-server
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: probe-server
  ports:
    - name: grpc
      port: 59208
    - name: metrics
      port: 59210
---
# One replica: a rank must come back to the server that holds its job's state.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: probe-server
spec:
  serviceName: probe-server
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: probe-server
  template:
    metadata:
      labels:
        app.kubernetes.io/name: probe-server
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "59210"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: server
          image: npu-probe
          # The kubelet may end the whole container when it runs out of memory, so the workers'
          # limits and the queue, which is half of one, add up to less than the container's.
          args: [--tls-path, /tls, --workers, "4", --replay-mib, "6144"]
          ports:
            - name: grpc
              containerPort: 59208
            - name: health
              containerPort: 59209
            - name: metrics
              containerPort: 59210
          startupProbe:
            grpc:
              port: 59209
            periodSeconds: 5
            failureThreshold: 60
          readinessProbe:
            grpc:
              port: 59209
            timeoutSeconds: 5
          livenessProbe:
            grpc:
              port: 59209
            timeoutSeconds: 10
            failureThreshold: 12
          resources:
            requests:
              cpu: "4"
              memory: 32Gi
            limits:
              memory: 32Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: results
              mountPath: /results
            - name: tls
              mountPath: /tls
              readOnly: true
            - name: tmp
              mountPath: /tmp
      volumes:
        - name: tls
          secret:
            secretName: probe-server-tls
            defaultMode: 0440
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: results
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 50Gi
