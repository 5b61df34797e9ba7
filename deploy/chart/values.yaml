# docs/chart.md explains each value.

image:
  # `make dist` builds the image. Push it to a registry of yours, and name it here.
  repository: localhost/bayplan
  tag: "" # by default the chart's version
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The nodes that get bayplan.
nodeSelector:
  kubernetes.io/os: linux
nodeExpressions: []
tolerations:
  - operator: Exists

door: nri # or wrapper, or hooks, or several with commas
required: false
observe: false
clusterView: true
hostFolder: /var/lib/bayplan-releases

# The keys of config.toml, for all nodes. `profiles` is a list, since their order counts.
config: {}
# More of them, for the nodes that a selector matches.
groups: []
# A `config` or `groups` to try on the running pods. It changes nothing.
preview: {}

rollout:
  nodesAtOnce: 3
  force: false
  riskGpus: false
  priorityClassName: "" # by default one that displaces no pod

alerts:
  enabled: true
  labels: {}
