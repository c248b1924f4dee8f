# Headless, because nodes also reach the gateway beside the head, on ports that the kernel picks.
apiVersion: v1
kind: Service
metadata:
  name: shoal
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: shoal-head
  ports:
    - {name: head, port: 7460}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: shoal
spec:
  serviceName: shoal
  replicas: 1  # there is one head; the nodes work on while it restarts
  selector:
    matchLabels:
      app.kubernetes.io/name: shoal-head
  template:
    metadata:
      labels:
        app.kubernetes.io/name: shoal-head
      annotations:
        kubectl.kubernetes.io/default-container: gateway
    spec:
      serviceAccountName: shoal-head
      automountServiceAccountToken: false  # only the head's container gets it
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch  # or each start would open the cluster's keys to the group
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # On a new volume: make the cluster's authority, and the gateway's credentials.
        - name: first-start
          image: shoal
          imagePullPolicy: IfNotPresent
          command:
            - sh
            - -c
            - test -e "$SHOAL_HOME/node.json" || { shoal up --gateway --name gateway --listen :7460 >/dev/null && shoal down; }
          env: &env
            - {name: SHOAL_HOME, value: /state/shoal}
          volumeMounts:
            - {name: state, mountPath: /state}
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: head
          image: shoal
          imagePullPolicy: IfNotPresent
          command: [shoal, head, --config, /etc/shoal/shoal.toml, --listen, ":7460"]
          env: *env
          ports:
            - {name: head, containerPort: 7460}
          resources:
            requests: {cpu: "1", memory: 1Gi}
          startupProbe:
            tcpSocket: {port: head}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            tcpSocket: {port: head}
            periodSeconds: 10
            failureThreshold: 6
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: config, mountPath: /etc/shoal, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
          securityContext: *confined
        # Where administrators run commands and programs: kubectl exec -it shoal-0 -- shoal status
        - name: gateway
          image: shoal
          imagePullPolicy: IfNotPresent
          command: [shoal, agent]
          env: *env
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          readinessProbe:  # a question that goes through the gateway to the head
            exec:
              command: [shoal, pools]
            periodSeconds: 15
            timeoutSeconds: 10
          volumeMounts:
            - {name: state, mountPath: /state}
          securityContext: *confined
      volumes:
        - name: config
          configMap: {name: shoal}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]  # a block device: SQLite's write-ahead log does not work over NFS
        resources:
          requests: {storage: 10Gi}
