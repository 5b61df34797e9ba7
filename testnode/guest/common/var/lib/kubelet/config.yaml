apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: systemd
cpuManagerPolicy: none
reservedSystemCPUs: "0-1"
tlsCertFile: /etc/kubernetes/tls.crt
tlsPrivateKeyFile: /etc/kubernetes/tls.key
authentication:
  anonymous:
    enabled: false
  webhook:
    enabled: false
  x509:
    clientCAFile: /etc/kubernetes/tls.crt
authorization:
  mode: AlwaysAllow
resolvConf: ""
makeIPTablesUtilChains: false
runtimeRequestTimeout: 5m
# The rest keeps an idle node idle, which matters under emulation.
evictionHard: {}
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
healthzPort: 0
nodeLeaseDurationSeconds: 1200
nodeStatusUpdateFrequency: 1m
volumeStatsAggPeriod: 1h
containerLogMonitorInterval: 10m
