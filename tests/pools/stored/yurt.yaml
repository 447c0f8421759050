# Release 0.1.0 stored the rosters beside this file, given `--var image-tag=2`. In each, member 0 runs
# this definition, and member 1 still runs the one before it.
project: shop
vars: {image-tag: "1", other: a}
jenkins: {url: "https://ci.example.org", user: yurt}
pools:
  agent: {jenkins_label: linux, count: 2, memory: 1GB}
  scripted:
    count: 2
    hold: 10m
    shell: bash
    run: ./serve | tee log
    env: {MODE: fast, PRICE: "5$"}
    ports: [web]
    ready: {command: ./is-ready}
    live: {http: /health}
  spread: {per_node: true, run: [./serve, --all]}
