# As .gitlab-ci.yml, on a shell runner that has yurt and keeps its home folder between jobs.
# Learned sizes stay in the default state folder, which must not be cached.
build:
  script: [yurt run --junit out/junit.xml --report out/report.html]
  artifacts: {when: always, paths: [out/], reports: {junit: out/junit.xml}}
