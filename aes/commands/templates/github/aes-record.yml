# Records what is stale on a pull request's branch, commits it there, and runs the gate again. A maintainer starts it:
#   gh workflow run __NAME__-record.yml -f branch=BRANCH
# That runs the default branch's copy of this file. The branch's code gets the key, so read the change first.
name: __NAME__ record

on:
  workflow_dispatch:
    inputs:
      branch:
        description: The branch of an open pull request, in this repository
        type: string
        required: true
      max_cost:
        description: Dollars for recording and blaming together
        type: string
        default: "5"
      reuse_tools:
        description: Call only models. Marked tools and services answer from the old recordings.
        type: boolean
        default: false

permissions:
  contents: read

concurrency: __NAME__-record-${{ inputs.branch }}

env:
  RECORDINGS: __RECORDINGS__

jobs:
  # A job of its own, so that the branch's code has no say in where the commit goes.
  find:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      pull-requests: read
    outputs:
      number: ${{ steps.find.outputs.number }}
      base: ${{ steps.find.outputs.base }}
      head: ${{ steps.find.outputs.head }}
    steps:
      - name: Find the pull request
        id: find
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          BRANCH: ${{ inputs.branch }}
          DEFAULT: ${{ github.event.repository.default_branch }}
          MAX_COST: ${{ inputs.max_cost }}
        run: |
          refuse() { echo "::error::$1" && exit 1; }
          [ "$GITHUB_REF" = "refs/heads/$DEFAULT" ] || refuse 'Run this workflow from the default branch, and name the other branch in the input "branch".'
          [ "$BRANCH" != "$DEFAULT" ] || refuse 'The default branch is recorded by the nightly workflow. Name the branch of a pull request.'
          [[ "$MAX_COST" =~ ^[0-9]+(\.[0-9]+)?$ ]] || refuse 'Give max_cost as a number of dollars, such as 2.50.'
          pulls=$(gh pr list --head="$BRANCH" --state open --json number,isCrossRepository,headRefName,headRefOid,baseRefName)
          jq --exit-status --raw-output 'first(.[] | select(.headRefName == env.BRANCH and .isCrossRepository == false))
            | "number=\(.number)", "base=\(.baseRefName)", "head=\(.headRefOid)"' <<< "$pulls" >> "$GITHUB_OUTPUT" ||
            refuse 'That branch of this repository has no open pull request. A fork gets no key: read its change, and push it to a branch here.'

  # The only job with the key. Its token cannot write.
  record:
    needs: find
    runs-on: ubuntu-latest
    timeout-minutes: 210
    # cache-mode: none # Keeps the branch's code out of the default branch's cache. Older linters and servers reject it.
    defaults:
      run:
        working-directory: __FOLDER__
    steps:
      - uses: actions/checkout@v7
        with:
          ref: ${{ needs.find.outputs.head }}
          fetch-depth: 0 # aes takes the old agent from the history.
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "__PYTHON__"
      - name: Install the agent and aes
        run: |
          __INSTALL__
      - name: Record
        id: record
        timeout-minutes: 120 # It ends before the job does, so that what was paid for is kept.
        env:
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          OPENAI_BASE_URL: ${{ vars.OPENAI_BASE_URL || 'https://api.openai.com/v1' }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          MAX_COST: ${{ inputs.max_cost }}
          REUSE_TOOLS: ${{ inputs.reuse_tools && 'yes' || '' }}
        run: >-
          exec aes record --max-cost "$MAX_COST" ${REUSE_TOOLS:+--reuse-tools}
          --output "$RUNNER_TEMP/aes/record.md" --output "$RUNNER_TEMP/aes/record.html" --output "$RUNNER_TEMP/record.json"
      - name: Keep the recordings, of a red run too
        if: ${{ always() }}
        run: |
          files="$RUNNER_TEMP/aes"
          mkdir -p "$files" "$GITHUB_WORKSPACE/$RECORDINGS" && cd "$GITHUB_WORKSPACE/$RECORDINGS"
          if [ ! -f "$files/record.md" ]; then echo '## ❌ The recording did not finish. The log says why.' > "$files/record.md"; fi
          git add --all .
          git diff --cached --binary --no-renames -- '*.json' > "$files/recordings.patch"
      - name: Blame each regression
        if: ${{ !cancelled() && steps.record.outcome == 'failure' }}
        timeout-minutes: 50
        env:
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          OPENAI_BASE_URL: ${{ vars.OPENAI_BASE_URL || 'https://api.openai.com/v1' }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
          MAX_COST: ${{ inputs.max_cost }}
        run: |
          report="$RUNNER_TEMP/record.json"
          if [ ! -f "$report" ]; then exit 0; fi
          mapfile -d '' cases < <(jq --join-output '.diff.regressions[]? | .suite, "/", .id, "\u0000"' "$report")
          for case in "${cases[@]}"; do
            # The regressions share what the recording left of the cap. An unknown cost leaves nothing.
            share=$(jq '(env.MAX_COST | tonumber) as $cap | ([.cases[].spending | values | .cost // $cap] | add) as $spent
              | ([$cap - ($spent // 0), 0] | max) / (.diff.regressions | length)' "$report")
            echo 'aes blame could not run for one case. The log says why.' > "$RUNNER_TEMP/blame.md"
            aes blame --max-cost "$share" --output "$RUNNER_TEMP/blame.md" -- "$case" || true
            cat "$RUNNER_TEMP/blame.md" >> "$RUNNER_TEMP/aes/blame.md"
          done
      - uses: actions/upload-artifact@v7
        if: ${{ always() }}
        with:
          name: aes-record
          path: ${{ runner.temp }}/aes
          overwrite: true

  # The branch is never checked out here: the patch goes into git's index alone, and is checked there.
  commit:
    needs: [find, record]
    if: ${{ !cancelled() && needs.find.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    outputs:
      commit: ${{ steps.commit.outputs.commit }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          name: aes-record
          path: ${{ runner.temp }}/aes
      - name: Commit the recordings, if the branch has not moved
        id: commit
        env:
          BRANCH: ${{ inputs.branch }}
          HEAD: ${{ needs.find.outputs.head }}
          BOT: 41898282+github-actions[bot]@users.noreply.github.com
        run: |
          refuse() { echo "::error::Nothing was committed: $1 What was recorded is recordings.patch, in the artifact aes-record." && exit 1; }
          patch="$RUNNER_TEMP/aes/recordings.patch"
          if [ -L "$patch" ] || [ ! -f "$patch" ]; then refuse 'the first job left no patch.'; fi
          git fetch --quiet --depth 1 origin "refs/heads/$BRANCH" || refuse 'the branch is gone.'
          [ "$(git rev-parse FETCH_HEAD)" = "$HEAD" ] || refuse 'the branch has moved. Start this workflow again.'
          if [ ! -s "$patch" ]; then echo "commit=$HEAD" >> "$GITHUB_OUTPUT" && exit 0; fi
          git read-tree "$HEAD"
          git apply --cached "$patch" 2> /dev/null || refuse 'the patch does not apply.'
          tree=$(git write-tree)
          git diff-tree -r -z --no-renames "$HEAD" "$tree" > "$RUNNER_TEMP/changes"
          while read -r -d '' _ mode _ && IFS= read -r -d '' path; do
            # Only plain JSON files in the folder. A renamed case loses its old file, but the baseline and labels stay.
            case "$mode $path" in
              "000000 $RECORDINGS/baseline.json" | "000000 $RECORDINGS/labels.json") refuse 'the patch deletes the baseline or the labels.' ;;
              "100644 $RECORDINGS/"*.json | "000000 $RECORDINGS/"*.json) ;;
              *) refuse 'the patch changes something that is no recording.' ;;
            esac
          done < "$RUNNER_TEMP/changes"
          commit=$(git -c user.name='github-actions[bot]' -c user.email="$BOT" commit-tree -p "$HEAD" -m 'Record the stale cases of __NAME__' "$tree")
          git push --force-with-lease="refs/heads/$BRANCH:$HEAD" origin "$commit:refs/heads/$BRANCH" || refuse 'the branch has moved, or is protected.'
          echo "commit=$commit" >> "$GITHUB_OUTPUT"

  # A workflow's own push starts no run by itself. This is the default branch's copy of the gate, and it gets no secret.
  gate:
    needs: [find, commit]
    if: ${{ !cancelled() && needs.commit.result == 'success' }}
    permissions:
      contents: read
      pull-requests: write
    uses: ./.github/workflows/__NAME__.yml
    with:
      number: ${{ needs.find.outputs.number }}
      branch: ${{ inputs.branch }}
      base: ${{ needs.find.outputs.base }}
      commit: ${{ needs.commit.outputs.commit }}

  # The checks of a run that was started by hand do not count for a pull request. A status of the same name does.
  status:
    needs: [find, record, commit, gate]
    if: ${{ !cancelled() && needs.commit.result == 'success' && needs.commit.outputs.commit != needs.find.outputs.head }}
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      statuses: write
    steps:
      - name: Mark the new commit green only if the recording and the gate both are
        env:
          GH_TOKEN: ${{ github.token }}
          COMMIT: ${{ needs.commit.outputs.commit }}
          STATE: ${{ needs.record.result == 'success' && needs.gate.result == 'success' && 'success' || 'failure' }}
        run: >-
          gh api "repos/$GITHUB_REPOSITORY/statuses/$COMMIT" --method POST --silent
          --raw-field state="$STATE" --raw-field context='__CHECK__'
          --raw-field target_url="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID"
