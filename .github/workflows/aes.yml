# Replays the recordings against the code as it is now. It needs no secret, so it works for forks too.
name: aes

on:
  pull_request:
  merge_group:
  push:
    branches: [main, master]
  workflow_call: # aes-record.yml calls it for the commit that it pushed.
    inputs:
      number: {type: string, required: true}
      branch: {type: string, required: true}
      base: {type: string, required: true}
      commit: {type: string, required: true}

permissions:
  contents: read

concurrency:
  group: aes-${{ inputs.number || github.event.pull_request.number || github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  RECORDINGS: "recordings"

jobs:
  replay:
    name: replay
    runs-on: ubuntu-latest
    timeout-minutes: 30
    defaults:
      run:
        working-directory: "."
    steps:
      - uses: actions/checkout@v7
        with:
          # A pull request is checked out as a merge, whose first parent is the base branch.
          fetch-depth: ${{ !inputs.commit && 2 || 0 }}
          persist-credentials: false
      - name: Merge the recorded commit as a pull request would
        if: ${{ inputs.commit != '' }}
        working-directory: ${{ github.workspace }}
        env:
          BASE: ${{ inputs.base }}
          COMMIT: ${{ inputs.commit }}
        run: |
          git checkout --quiet --detach "refs/remotes/origin/$BASE"
          git -c user.name=aes -c user.email=aes@example.invalid merge --quiet --no-ff --no-edit "$COMMIT"
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - name: Install the agent and aes
        run: |
          pip install .
      - name: Replay
        id: replay
        run: aes run --replay --output "$RUNNER_TEMP/aes/report.md" --output "$RUNNER_TEMP/aes/report.html"
      - name: Estimate what recording would cost
        if: ${{ !cancelled() && steps.replay.outcome == 'failure' && (inputs.commit || github.event_name == 'pull_request') }}
        run: |
          mkdir -p "$RUNNER_TEMP/aes"
          aes record --dry-run | sed -n '/^No model was called/d; /^Recording [0-9].* would take/,$p' > "$RUNNER_TEMP/aes/cost.md"
      - name: Compare the baseline and the recordings with the base branch's
        if: ${{ !cancelled() && (inputs.commit || github.event_name == 'pull_request') }}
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
      ${{ !cancelled() && (inputs.commit || (github.event_name == 'pull_request' && github.actor != 'dependabot[bot]'
      && github.event.pull_request.head.repo.full_name == github.repository)) }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: write
    steps:
      - uses: actions/download-artifact@v8
        continue-on-error: true # With no report, the comment must still stop showing an old one.
        with:
          name: aes-report
          path: gate
      - uses: actions/download-artifact@v8
        if: ${{ inputs.commit != '' }}
        continue-on-error: true
        with:
          name: aes-record
          path: recording
      - name: Keep one comment up to date
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ inputs.number || github.event.pull_request.number }}
          BRANCH: ${{ inputs.branch || github.head_ref }}
        run: |
          # The pull request's code made these files, so they are only ever read as text.
          find . -type l -delete
          # part TITLE FILE BYTES prints the lines that fit, and closes any block that they leave open.
          part() {
            if [ ! -f "$2" ] || [ ! -s "$2" ]; then return; fi
            printf '\n%s\n\n' "$1"
            LC_ALL=C awk -v room="$3" '
              (room -= length + 1) < length(fence) + 10 * folds { cut = 1; exit }
              fence == "" && /^ *```+[^`]*$/ && length > 100 { next }
              { print }
              fence != "" { if (/^ *`+ *$/ && length($1) >= ticks) fence = ""; next }
              /^ *```+[^`]*$/ { match($0, /`+/); ticks = RLENGTH; fence = substr($0, 1, RSTART + ticks - 1) }
              { folds += /^<details/ - (folds && /^<\/details>/) }
              END {
                if (fence != "") print fence
                while (folds--) print "\n</details>"
                if (cut) print "\n**This part is cut to fit a comment.** The summary of the run has all of it."
              }' "$2"
          }
          touch {1..6}.part
          # The parts take their room in the order of their importance, and are shown in the order of their numbers.
          room() { echo $(((64500 - $(cat ./*.part | wc -c)) / $1)); }
          printf '<!-- aes -->\n[Log, summary and HTML report of aes](%s)\n' "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID" > 1.part
          if [ -s gate/cost.md ]; then
            {
              printf '\n# Record it in CI\n\nA maintainer who has read the change can run this. It gives the key to the code of the branch.\n\n'
              printf '~~~sh\ngh workflow run aes-record.yml --repo %q -f branch=%q -f max_cost=5 -f reuse_tools=false\n~~~\n' "$GITHUB_REPOSITORY" "$BRANCH"
              part 'The cap is in dollars. With reuse_tools=true, marked tools and services answer from the old recordings.' gate/cost.md 600
            } > 3.part
          fi
          part '# Changes to the baseline and the recordings' gate/baseline.md 60500 > 5.part
          part '# Lines to blame' recording/blame.md "$(room 3)" > 4.part
          if [ -s gate/report.md ]; then part '' gate/report.md "$(room 1)"; else printf '\n## ❌ aes could not run\n'; fi > 2.part
          # The recording's own report is folded away, unless it came to another verdict than the gate.
          if [ -f recording/record.md ] && cmp --silent <(head -n 1 recording/record.md) <(head -n 1 gate/report.md); then
            part '<details><summary>The recording, and what it cost</summary>' recording/record.md "$(room 1)"
            printf '\n</details>\n'
          else
            part '# The recording' recording/record.md "$(room 1)"
          fi > 6.part
          cat ./*.part > comment.md
          issues="repos/$GITHUB_REPOSITORY/issues"
          ours='.[] | select(.user.login == "github-actions[bot]" and (.body | startswith("<!-- aes -->"))) | .id'
          id=$(gh api "$issues/$NUMBER/comments" --paginate --jq "$ours")
          if [ -n "$id" ]; then
            gh api "$issues/comments/${id%%[!0-9]*}" --method PATCH --field body=@comment.md --silent
          else
            gh api "$issues/$NUMBER/comments" --method POST --field body=@comment.md --silent
          fi
