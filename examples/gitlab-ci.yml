# A job for .gitlab-ci.yml. It expects a clone of modeltool, such as a submodule, in vendor/modeltool.
model:
  image: python:3.11-slim
  variables:
    GIT_SUBMODULE_STRATEGY: normal
  cache:
    key: modeltool
    when: always
    paths: [.modeltool-cache]
  script:
    - pip install --quiet './vendor/modeltool[cpu]'
    - modeltool run
  artifacts:
    when: always
    paths: [modeltool-out]
    reports:
      junit: modeltool-out/junit.xml
