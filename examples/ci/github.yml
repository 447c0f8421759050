# For .github/workflows/, on a runner that has yurt.
on: push
jobs:
  build:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache/restore@v4
        with: {path: ~/.local/state/yurt, key: "yurt-${{ github.run_id }}", restore-keys: yurt-}
      - run: yurt run --junit out/junit.xml --report out/report.html
      # A build that failed has learned something too.
      - if: always()
        run: yurt gc --keep 0
      - if: always()
        uses: actions/cache/save@v4
        with: {path: ~/.local/state/yurt, key: "yurt-${{ github.run_id }}-${{ github.run_attempt }}"}
      - if: always()
        uses: actions/upload-artifact@v4
        with: {name: yurt, path: out/}
