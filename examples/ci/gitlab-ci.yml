# Add to .gitlab-ci.yml. In the project's CI/CD variables, add OPENAI_API_KEY (masked), and
# EVALQ_GIT_URL: https://HOST/OWNER/evalq.git@TAG
evalq:
  image: python:3.12
  timeout: 1h
  variables:
    BENCHMARK: evals/support.yaml
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
      variables:
        BASELINE_POLICY: pull-push
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
      variables:
        BASELINE_POLICY: pull
  cache:
    key: evalq-baseline
    paths: [baseline.evalq]
    policy: $BASELINE_POLICY
    # Merge requests read what the default branch saved, even after a failed gate.
    unprotect: true
    when: always
  before_script:
    - pip install "evalq[local] @ git+${EVALQ_GIT_URL:?set this variable}"
  script:
    - |
      if [ -f baseline.evalq ]; then
        evalq import baseline.evalq --baseline
      fi
    - |
      status=0
      evalq run "$BENCHMARK" || status=$?
      # 3 is a run with too many errors, which is worth a report too.
      if [ "$status" = 0 ] || [ "$status" = 3 ]; then
        evalq export latest --format junit > evalq-junit.xml
        evalq export latest --format markdown > evalq-report.md
        evalq export latest --format html > evalq-report.html
      fi
      [ "$status" = 0 ] || exit "$status"
    # What was merged is the baseline from now on, whatever the gate says of it.
    - |
      if [ "$BASELINE_POLICY" = pull-push ]; then
        evalq export latest --format archive > next.evalq
        mv next.evalq baseline.evalq
      fi
    - evalq gate latest --group
  artifacts:
    when: always
    paths: [evalq-report.md, evalq-report.html]
    reports:
      junit: evalq-junit.xml
