{{- define "stockade.sockets" -}}
/run/stockade/{{ .Values.namespace }}
{{- end }}

{{- define "stockade.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
{{- end }}

{{- define "stockade.image" -}}
image: {{ required "Set `image` to one that was built from deploy/Dockerfile." .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{/* A container that does nothing and may do nothing, as the given user. */}}
{{- define "stockade.idle" -}}
command: [sleep, infinity]
securityContext:
  runAsUser: {{ . }}
  runAsGroup: 61700
  runAsNonRoot: {{ ne . 0 }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A client runs `stockade serve --stdio` in this, and the warden knows it as the given user. */}}
{{- define "stockade.door" -}}
name: door
{{ include "stockade.idle" . }}
env: [{name: STOCKADE_HOME, value: /run/stockade}]
volumeMounts: [{name: socket, mountPath: /run/stockade, readOnly: true}]
resources: {requests: {cpu: 10m, memory: 64Mi}}
{{- end }}
