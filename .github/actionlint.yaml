# The labels that the example workflows use.
self-hosted-runner:
  labels: [ascend, cuda, rocm]
