# Members take tasks from a folder. While they are busy there are more of them.
#
#   yurt serve          and watch http://127.0.0.1:8000
#   yurt run enqueue    in another terminal
pools:
  renderer:
    run: ./render
    cpu: 0.2
    memory: 32MB
    scale: {min: 1, max: 3, cpu: {target: 50}, cooldown: 2s, stabilization: 5s}

jobs:
  enqueue:
    run: mkdir -p queue && cd queue && touch $(seq 60)
