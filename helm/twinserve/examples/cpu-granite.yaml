# A small mixture of experts on CPUs. It needs nothing from the cluster but 10 cores and 18 GiB.
model: ibm-granite/granite-3.1-1b-a400m-instruct
gateway:
  replicas: 1
prefill:
  resources:
    limits: {cpu: 4, memory: 8Gi}
decode:
  resources:
    limits: {cpu: 4, memory: 8Gi}
