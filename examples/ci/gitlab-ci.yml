# As .gitlab-ci.yml, on an ephemeral runner that has yurt. Add .yurt/ to .gitignore.
build:
  variables:
    # This job's own state folder. GitLab caches only paths below the checkout.
    YURT_STATE_DIR: $CI_PROJECT_DIR/.yurt
  cache: {key: yurt-$CI_JOB_NAME_SLUG, paths: [.yurt/], when: always}
  script: [yurt run --junit out/junit.xml --report out/report.html]
  after_script: [yurt gc --keep 0]
  artifacts: {when: always, paths: [out/], reports: {junit: out/junit.xml}}
