# `hog` declares 100MB and needs 300. yurt gives it more while it runs, and remembers.
jobs:
  prepare:
    memory: 50MB
    run: echo prepared

  hog:
    needs: [prepare]
    memory: 100MB
    run: python3 -c "import time; data = b'x' * (300 * 2**20); time.sleep(0.5)"

  neighbour:
    matrix: {number: [1, 2]}
    run: echo "neighbour $MATRIX_NUMBER is undisturbed"

  report:
    needs: [hog, neighbour]
    run: echo all done
