# Runs every case live, fails for a regression beyond noise, and proposes new recordings in one pull request.
# It needs a provider's key as a secret, and "Allow GitHub Actions to create and approve pull requests".
name: __NAME__ nightly

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency: __NAME__-nightly

env:
  RECORDINGS: __RECORDINGS__

jobs:
  record:
    if: ${{ github.event_name == 'schedule' || github.ref_name == github.event.repository.default_branch }}
    runs-on: ubuntu-latest
    timeout-minutes: 210
    defaults:
      run:
        working-directory: __FOLDER__
    outputs:
      outcome: ${{ steps.record.outcome }}
      changed: ${{ steps.changes.outputs.changed }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: Restore the history
        uses: actions/cache/restore@v6
        with:
          path: __HISTORY__
          key: __NAME__-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: __NAME__-history-
      - name: Look for a key
        id: key
        env:
          HAS_KEY: ${{ secrets.OPENAI_API_KEY != '' || secrets.ANTHROPIC_API_KEY != '' }}
        run: |
          echo "found=$HAS_KEY" >> "$GITHUB_OUTPUT"
          if [ "$HAS_KEY" = true ]; then exit 0; fi
          message='Nothing ran, as there is no key. Add OPENAI_API_KEY or ANTHROPIC_API_KEY to the repository secrets.'
          echo "$message" >> "$GITHUB_STEP_SUMMARY"
          # Where there is history there was a key, and losing it is worth an alarm.
          if [ -d .aes ]; then echo "::error::$message" && exit 1; fi
          echo "::warning::$message"
      - uses: actions/setup-python@v6
        if: ${{ steps.key.outputs.found == 'true' }}
        with:
          python-version: "__PYTHON__"
      - name: Install the agent and aes
        if: ${{ steps.key.outputs.found == 'true' }}
        run: |
          __INSTALL__
      - name: Record
        id: record
        # It ends before the job does, as a job that times out is cancelled, and would keep nothing that was paid for.
        timeout-minutes: 170
        if: ${{ steps.key.outputs.found == 'true' }}
        env:
          OPENAI_API_KEY: ${{ secrets.OPENAI_API_KEY }}
          OPENAI_BASE_URL: ${{ vars.OPENAI_BASE_URL || 'https://api.openai.com/v1' }}
          ANTHROPIC_API_KEY: ${{ secrets.ANTHROPIC_API_KEY }}
        run: >-
          exec aes record --refresh --baseline history__TRIALS__ --label nightly
          --output "$RUNNER_TEMP/aes/night.md" --output "$RUNNER_TEMP/aes/night.html"
      - name: Replay the recordings that changed
        id: changes
        if: ${{ !cancelled() && steps.record.outcome != 'skipped' }}
        run: |
          aes history --prune 60
          mkdir -p "$RUNNER_TEMP/aes" "$GITHUB_WORKSPACE/$RECORDINGS" && git add -- "$GITHUB_WORKSPACE/$RECORDINGS"
          if git diff --cached --quiet; then exit 0; fi
          git diff --cached --binary > "$RUNNER_TEMP/aes/recordings.patch"
          # The checks of a pull request that a workflow opens wait for approval, so its body carries their result.
          unset GITHUB_ACTIONS GITHUB_STEP_SUMMARY
          aes run --replay --output "$RUNNER_TEMP/aes/replay.md" || [ $? = 1 ]
          aes diff git:HEAD latest --output "$RUNNER_TEMP/aes/diff.md" || [ $? = 1 ]
          echo changed=true >> "$GITHUB_OUTPUT"
      - name: Save the history, on a red night too
        if: ${{ !cancelled() && steps.record.outcome != 'skipped' }}
        uses: actions/cache/save@v6
        with:
          path: __HISTORY__
          key: __NAME__-history-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && steps.record.outcome != 'skipped' }}
        with:
          name: aes-nightly
          path: ${{ runner.temp }}/aes
          overwrite: true

  # A job of its own, so that a live agent never runs beside a token that can write.
  propose:
    needs: record
    if: >-
      ${{ !cancelled() && (needs.record.outputs.changed == 'true'
      || (needs.record.result == 'success' && needs.record.outputs.outcome == 'success')) }}
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v7
      - uses: actions/download-artifact@v8
        with:
          name: aes-nightly
          path: ${{ runner.temp }}/aes
      - name: Open, update or close the pull request
        env:
          GH_TOKEN: ${{ github.token }}
          BRANCH: __NAME__/recordings
          BOT: 41898282+github-actions[bot]@users.noreply.github.com
          OUTCOME: ${{ needs.record.outputs.outcome }}
        run: |
          files="$RUNNER_TEMP/aes"
          number=$(gh pr list --head "$BRANCH" --state open --json number,isCrossRepository \
            --jq 'map(select(.isCrossRepository | not)) | .[0].number // empty')
          if [ -n "$number" ]; then
            git fetch --depth 1 origin "$BRANCH"
            if [ "$(git log -1 --format=%ce FETCH_HEAD)" != "$BOT" ]; then
              echo "::warning::Someone has pushed to pull request #$number, so it is left as it is."
              exit 0
            fi
          fi
          if [ ! -f "$files/recordings.patch" ]; then
            if [ -n "$number" ]; then gh pr close "$number" --comment 'The committed recordings hold again.'; fi
            exit 0
          fi
          # Only a person changes the baseline.
          git apply --index --exclude "$RECORDINGS/baseline.json" --include "$RECORDINGS/*" "$files/recordings.patch"
          git -c user.name='github-actions[bot]' -c user.email="$BOT" commit --message 'Refresh the recordings of __NAME__'
          git push --force origin "HEAD:refs/heads/$BRANCH"
          {
            printf 'New recordings from the [nightly run](%s), which ended in **%s**.\n\n' "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/actions/runs/$GITHUB_RUN_ID" "$OUTCOME"
            printf '# Replaying them\n\n' && cat "$files/replay.md"
            printf '\n# How they differ\n\n' && cat "$files/diff.md"
          } > "$files/body.md"
          truncate --size '<65000' "$files/body.md"
          if [ -n "$number" ]; then
            gh pr edit "$number" --body-file "$files/body.md"
          else
            gh pr create --head "$BRANCH" --base "$GITHUB_REF_NAME" --title 'Refresh the recordings of __NAME__' --body-file "$files/body.md"
          fi
