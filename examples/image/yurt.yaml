# Needs Podman or Docker.
#
#   yurt run && cat greeting
#   yurt run --var image=alpine:3
vars:
  image: debian:12-slim

jobs:
  greet:
    image: ${{ vars.image }}
    memory: 64MB
    run: echo "hello from $VAR_IMAGE, in $YURT_MEMORY_MB MB" >greeting
    outputs: [greeting]
