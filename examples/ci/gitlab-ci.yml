# As .gitlab-ci.yml, on a runner that has yurt. Add .yurt/ to .gitignore.
build:
  variables:
    YURT_STATE_DIR: $CI_PROJECT_DIR/.yurt  # GitLab caches only below the checkout.
  cache: {key: yurt, paths: [.yurt/], when: always}
  script: [yurt run --junit out/junit.xml --report out/report.html]
  after_script: [yurt gc --keep 0]
  artifacts: {when: always, paths: [out/], reports: {junit: out/junit.xml}}
