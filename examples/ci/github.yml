# For .github/workflows/, on an ephemeral runner that has yurt. Add .yurt/ to .gitignore.
on: push
jobs:
  build:
    runs-on: self-hosted
    env:
      # This job's own state folder. Never cache the default one, which other yurt processes may be using.
      YURT_STATE_DIR: ${{ github.workspace }}/.yurt
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache/restore@v4
        with:
          path: .yurt  # Relative, because a cache matches only if its path is the same.
          key: yurt-${{ github.job }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: yurt-${{ github.job }}-
      - run: yurt run --junit out/junit.xml --report out/report.html
      # A failed build also learns sizes, so the cache is always saved.
      - if: always()
        run: yurt gc --keep 0
      - if: always()
        uses: actions/cache/save@v4
        with:
          path: .yurt
          key: yurt-${{ github.job }}-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        uses: actions/upload-artifact@v4
        with: {name: yurt, path: out/}
