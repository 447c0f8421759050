# As yurt.yaml, with one member on each node.
pools:
  zk:
    per_node: true
    service: zookeeper
    run: ./start-zookeeper
    memory: 300MB
    ports: [client, quorum, election]
    ready: {command: ./has-quorum}

jobs:
  write:
    needs: [zk]
    run: ./zk create /greeting hello
