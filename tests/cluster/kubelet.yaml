apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 10.88.0.1
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
# The tests ask for little CPU, so that many pods fit the node, and must not be slowed for that.
cpuCFSQuota: false
evictionHard: {nodefs.available: "0%", imagefs.available: "0%", memory.available: "0%"}
failCgroupV1: false
failSwapOn: false
imageGCHighThresholdPercent: 100
makeIPTablesUtilChains: false
maxOpenFiles: 20000
oomScoreAdj: 0
podPidsLimit: 512
protectKernelDefaults: true
resolvConf: ""
volumePluginDir: "@CLUSTER@/plugins"
