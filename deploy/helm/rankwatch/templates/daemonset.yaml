apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "rankwatch.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "rankwatch.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "rankwatch.labels" . | nindent 8 }}
      annotations:
        checksum/settings: {{ include (print .Template.BasePath "/settings.yaml") . | sha256sum }}
        kubectl.kubernetes.io/default-container: daemon
        {{- if semverCompare "<1.30.0-0" .Capabilities.KubeVersion.Version }}
        container.apparmor.security.beta.kubernetes.io/daemon: unconfined
        {{- end }}
        {{- if .Values.metrics.enabled }}
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ .Values.metrics.port | quote }}
        {{- end }}
    spec:
      # To see every process of the node.
      hostPID: true
      serviceAccountName: {{ .Release.Name }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      {{- if and .Values.gpus.enabled .Values.gpus.runtimeClassName }}
      runtimeClassName: {{ .Values.gpus.runtimeClassName }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      tolerations: {{ toJson .Values.tolerations }}
      securityContext:
        # libpq takes a key that is root's, if only its group may read it too.
        fsGroup: 65534
      containers:
        - name: daemon
          {{- include "rankwatch.container" . | nindent 10 }}
          args: [daemon]
          env:
            {{- include "rankwatch.env" . | nindent 12 }}
            {{- if .Values.gpus.enabled }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- end }}
          resources: {{ toJson .Values.resources.daemon }}
          securityContext:
            privileged: {{ .Values.privileged }}
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: true  # Kubernetes implies it by SYS_ADMIN
            # The runtimes' own profiles forbid eBPF, and reading other containers' processes.
            seccompProfile: {type: Unconfined}
            {{- if semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version }}
            appArmorProfile: {type: Unconfined}
            {{- end }}
            seLinuxOptions: {type: spc_t}
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN  # load and attach the probes, and see cgroups as the node does
                - SYS_PTRACE  # read jobs' entries in /proc, and their interpreters
                - DAC_OVERRIDE  # the same, of other users
                - SETUID  # open a job's files with its own rights
                - SETGID
                - SYSLOG  # find where the kernel maps memory, for stacks under NUMA balancing
                - SYS_RESOURCE  # lift the limit on locked memory, for kernels before 5.11
                - IPC_LOCK  # stay in memory while the node thrashes
          startupProbe: &answers
            exec:
              command:
                - /usr/lib/rankwatch/bin/python3.12
                - -Ic
                - import rankwatch, sys; sys.tracebacklimit = 0; rankwatch.Client(timeout=50).status()
            timeoutSeconds: 60
            periodSeconds: 10
            failureThreshold: 30
          # Patient, because a thrashing node is when it is needed most.
          livenessProbe:
            <<: *answers
            periodSeconds: 60
            failureThreshold: 5
          volumeMounts:
            - {name: socket, mountPath: /run/rankwatch}
            - {name: state, mountPath: /var/lib/rankwatch}
            - {name: settings, mountPath: /etc/rankwatch, readOnly: true}
            - {name: metrics, mountPath: /run/rankwatch-metrics}
            - {name: sys, mountPath: /sys, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: pod-logs, mountPath: /var/log/pods, readOnly: true}
            - {name: container-logs, mountPath: /var/log/containers, readOnly: true}
        - name: agent
          {{- include "rankwatch.container" . | nindent 10 }}
          args:
            - kubernetes-agent
            {{- if .Values.metrics.enabled }}
            - --metrics-port={{ .Values.metrics.port }}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          readinessProbe:
            httpGet: {path: /metrics, port: metrics}
            timeoutSeconds: 10
            {{- end }}
          env: {{- include "rankwatch.env" . | nindent 12 }}
          resources: {{ toJson .Values.resources.agent }}
          {{- include "rankwatch.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /run/rankwatch, readOnly: true}
            - {name: settings, mountPath: /etc/rankwatch, readOnly: true}
            - {name: metrics, mountPath: /run/rankwatch-metrics, readOnly: true}
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        {{- if .Values.fleet.enabled }}
        - name: shipper
          {{- include "rankwatch.container" . | nindent 10 }}
          args: [fleet, ship]
          env: {{- include "rankwatch.env" . | nindent 12 }}
          envFrom:
            - secretRef: {name: {{ .Values.fleet.secretName | quote }}}
          resources: {{ toJson .Values.resources.shipper }}
          {{- include "rankwatch.unprivileged" . | nindent 10 }}
          volumeMounts:
            - {name: socket, mountPath: /run/rankwatch, readOnly: true}
            - {name: settings, mountPath: /etc/rankwatch, readOnly: true}
            {{- if .Values.fleet.filesSecretName }}
            - {name: fleet-files, mountPath: /etc/rankwatch-fleet, readOnly: true}
            {{- end }}
        {{- end }}
      volumes:
        - name: socket
          hostPath: {path: {{ .Values.socketFolder | quote }}, type: DirectoryOrCreate}
        - name: state
          hostPath: {path: {{ .Values.stateFolder | quote }}, type: DirectoryOrCreate}
        - {name: sys, hostPath: {path: /sys}}
        - {name: cgroups, hostPath: {path: /sys/fs/cgroup}}
        - {name: pod-logs, hostPath: {path: /var/log/pods}}
        - {name: container-logs, hostPath: {path: /var/log/containers}}
        - {name: settings, configMap: {name: {{ .Release.Name }}}}
        - {name: metrics, emptyDir: {medium: Memory, sizeLimit: 16Mi}}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
        {{- if and .Values.fleet.enabled .Values.fleet.filesSecretName }}
        - name: fleet-files
          secret: {secretName: {{ .Values.fleet.filesSecretName | quote }}, defaultMode: 0440}
        {{- end }}
