# A ZooKeeper ensemble from Debian's package, and a job that waits for it.
#
#   yurt run                                     three members on this machine
#   yurt run --engine nomad -f per-node.yaml     one on each node of a cluster
pools:
  zk:
    count: 3
    service: zookeeper
    run: ./start-zookeeper
    memory: 300MB
    ports: [client, quorum, election]
    ready: {command: ./has-quorum}

jobs:
  write:
    needs: [zk]
    run: ./zk create /greeting hello
