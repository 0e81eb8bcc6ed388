# Replays the recordings against the code as it is now. It needs no secret, so it works for forks too.
name: __NAME__

on:
  pull_request:
  merge_group:
  push:
    branches: [main, master]

permissions:
  contents: read

concurrency:
  group: __NAME__-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  RECORDINGS: __RECORDINGS__

jobs:
  replay:
    name: __CHECK__
    runs-on: ubuntu-latest
    timeout-minutes: 30
    defaults:
      run:
        working-directory: __FOLDER__
    steps:
      - uses: actions/checkout@v7
        with:
          fetch-depth: 2 # A pull request is checked out as a merge, whose first parent is the base branch.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "__PYTHON__"
      - name: Install the agent and aes
        run: |
          __INSTALL__
      - name: Replay
        run: aes run --replay --output "$RUNNER_TEMP/aes/report.md" --output "$RUNNER_TEMP/aes/report.html"
      - name: Compare the baseline and the recordings with the base branch's
        if: ${{ !cancelled() && github.event_name == 'pull_request' }}
        run: |
          if git diff --quiet HEAD^1 HEAD -- "$GITHUB_WORKSPACE/$RECORDINGS"; then exit 0; fi
          echo '# What this pull request changes in the baseline and the recordings' >> "$GITHUB_STEP_SUMMARY"
          # An accepted fall is for the reviewer to weigh, so it neither fails the job nor draws annotations.
          env -u GITHUB_ACTIONS aes diff git:HEAD^1 git:HEAD --output "$RUNNER_TEMP/aes/baseline.md" || [ $? = 1 ]
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: aes-report
          path: ${{ runner.temp }}/aes
          overwrite: true

  # A job of its own, so that the pull request's code never runs beside a token that can write.
  comment:
    needs: replay
    if: >-
      ${{ !cancelled() && github.event_name == 'pull_request' && github.actor != 'dependabot[bot]'
      && github.event.pull_request.head.repo.full_name == github.repository }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        continue-on-error: true # With no report, the comment must still stop showing an old one.
        with:
          name: aes-report
      - name: Keep one comment up to date
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: |
          {
            printf '<!-- __NAME__ -->\n[Log, summary and HTML report of __NAME__](%s)\n\n' "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
            cat report.md || echo '## ❌ __NAME__ could not run'
            if [ -f baseline.md ]; then printf '\n# Changes to the baseline and the recordings\n\n' && cat baseline.md; fi
          } > comment.md
          truncate --size '<65000' comment.md
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith("<!-- __NAME__ -->"))) | .id'
          id=$(gh api "$issues/$NUMBER/comments" --paginate --jq "$ours")
          if [ -n "$id" ]; then
            gh api "$issues/comments/${id%%[!0-9]*}" --method PATCH --field body=@comment.md --silent
          else
            gh api "$issues/$NUMBER/comments" --method POST --field body=@comment.md --silent
          fi
