# For .github/workflows/, on a runner that has yurt and keeps its home folder between jobs.
# Learned sizes stay in the default state folder, which must not be cached.
on: push
jobs:
  build:
    runs-on: self-hosted
    steps:
      - uses: actions/checkout@v4
      - run: yurt run --junit out/junit.xml --report out/report.html
      - if: always()
        uses: actions/upload-artifact@v4
        with: {name: yurt, path: out/}
