# What builds may ask for. The Jenkinsfile beside it asks.
#
#   export JENKINS_API_TOKEN=...
#   yurt doctor && yurt serve
vars:
  url: https://ci.example.org

workers:
  host: {cpu: 0.5, memory: 128MB}  # No image: only for builds that you trust.

jenkins:
  url: ${{ vars.url }}
  user: yurt
  images: ["internal/*"]
  workers: {host: 2}
  memory_max: 8GB
