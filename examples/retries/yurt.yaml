#   yurt run; yurt show
jobs:
  download:  # Its server answers only at the third try.
    run: '[ "$YURT_ATTEMPT" -ge 3 ] || exit 75'
    retry:
      - {when: [75], attempts: 5, wait: {curve: exponential, base: 100ms}}

  index:  # Sizes its own heap, as a JVM would, and says so when that is too small.
    needs: [download]
    memory: 100MB
    run: |
      [ "$YURT_MEMORY_MB" -ge 200 ] || { echo 50660 >"$YURT_CODE_FILE"; exit 1; }
    retry:
      - {when: [oom, 50660], memory: +50MB}
