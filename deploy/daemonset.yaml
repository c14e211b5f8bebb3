# Publishes each node's hardware as Node Feature Discovery labels and Prometheus metrics.
# It is validated against the Kubernetes schema, but it has not run on a cluster.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: hwdetect-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: hwdetect-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: hwdetect-agent
    spec:
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: hwdetect-agent:local # Build one with `pip install ".[agent]"`; none is published.
          command:
            - hwdetect
            - agent
            - --scope=host
            - --root=/host
            - --labels=/features.d/hwdetect
            - --listen=0.0.0.0:9835
          ports:
            - name: metrics
              containerPort: 9835
          readinessProbe:
            httpGet:
              path: /healthz
              port: metrics
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
            limits:
              memory: 128Mi
          securityContext:
            # NFD's folder belongs to root, so the agent is user 0, without any capability.
            runAsUser: 0
            privileged: false
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: proc, mountPath: /host/proc, readOnly: true}
            - {name: features, mountPath: /features.d}
      volumes:
        - name: sys
          hostPath: {path: /sys, type: Directory}
        - name: proc
          hostPath: {path: /proc, type: Directory}
        - name: features
          hostPath: {path: /etc/kubernetes/node-feature-discovery/features.d, type: DirectoryOrCreate}
