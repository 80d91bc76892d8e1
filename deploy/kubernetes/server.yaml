# The server, with no privilege. Apply sandboxes.yaml first, and put your image's name in two places here.
apiVersion: v1
kind: Namespace
metadata:
  name: mcp-sandbox-server
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: ConfigMap
metadata: {name: config, namespace: mcp-sandbox-server}
data:
  config.toml: |
    listen = "0.0.0.0:8750"    # or "[::]:8750", where pods have only IPv6
    state_dir = "/data/state"
    workspace = "/data/workspace"
    admin_password_file = "/secrets/admin-password"
    # public_url = "https://sandbox.example.com"

    [sandboxes.kubernetes]
    namespace = "mcp-sandbox"
    image = "registry.example.com/mcp-sandbox:1"
    host_workspace = "medium"
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: server, namespace: mcp-sandbox-server}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: server-in-cluster, namespace: mcp-sandbox}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: server}
subjects:
  - {kind: ServiceAccount, name: server, namespace: mcp-sandbox-server}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: state, namespace: mcp-sandbox-server}
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: server, namespace: mcp-sandbox-server}
spec:
  # Two must never share the state.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: mcp-sandbox}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mcp-sandbox}
    spec:
      serviceAccountName: server
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: registry.example.com/mcp-sandbox:1
          ports:
            - {name: http, containerPort: 8750}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          readinessProbe:
            tcpSocket: {port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /data}
            - {name: config, mountPath: /etc/mcp-sandbox}
            - {name: secrets, mountPath: /secrets}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: state}}
        - {name: config, configMap: {name: config}}
        - {name: secrets, secret: {secretName: secrets}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata: {name: server, namespace: mcp-sandbox-server}
spec:
  selector: {app.kubernetes.io/name: mcp-sandbox}
  ports:
    - {name: http, port: 8750, targetPort: http}
