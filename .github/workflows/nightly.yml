# Benchmarks every night, keeps the runs on the branch bench-history, publishes the dashboard on
# GitHub Pages, and opens an issue on a regression. docs/nightly.md describes the set-up.
name: Nightly benchmarks

on:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: A regression to accept, by name, pattern or id, or a silent device's id
      reason:
        description: Why it is accepted

concurrency: nightly-benchmarks

permissions:
  contents: read

jobs:
  bench:
    if: ${{ !inputs.accept }}
    strategy:
      fail-fast: false
      matrix:
        # Set the repository variable GPU_RUNNER to the label of a self-hosted runner to add it.
        target: ${{ fromJSON(vars.GPU_RUNNER && '["llvm", "opencl", "cuda"]' || '["llvm", "opencl"]') }}
    runs-on: ${{ matrix.target == 'cuda' && vars.GPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install for the CPU
        if: matrix.target != 'cuda'
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install ".[llvm,networks]"
      - name: Install for the GPU
        if: matrix.target == 'cuda'
        run: |
          pip install ".[cuda,networks]"
          pip uninstall --yes onnxruntime
          pip install --force-reinstall --no-deps onnxruntime-gpu
      - name: Benchmark
        env:
          TARGET: ${{ matrix.target }}
        run: >-
          autotune bench --suite networks --suite sizes --suite all
          --target "$TARGET" --history "$RUNNER_TEMP/run"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: run-${{ matrix.target }}
          path: ${{ runner.temp }}/run

  report:
    needs: bench
    if: ${{ !cancelled() }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: write
      issues: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.publish.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install .
      - name: Fetch the history
        run: |
          if [ -n "$(git ls-remote origin refs/heads/bench-history)" ]; then
            git fetch --depth 1 origin bench-history:bench-history
            git worktree add history bench-history
          else
            git worktree add --detach history
            git -C history switch --orphan bench-history
          fi
      - uses: actions/download-artifact@v4
        with:
          pattern: run-*
          merge-multiple: true
          path: history
      - name: Accept a regression
        if: inputs.accept
        env:
          ACCEPT: ${{ inputs.accept }}
          REASON: ${{ inputs.reason }}
        run: autotune dashboard history --accept "$ACCEPT" --reason "$REASON"
      - name: Keep the history
        working-directory: history
        run: |
          git add --all
          if ! git diff --cached --quiet; then
            git -c user.name=nightly -c user.email=nightly@users.noreply.github.com \
              commit --message "Add the runs of $(date --utc +%F)"
            git push origin bench-history
          fi
      # Tuning curves need a search's whole log, which may be kept beside the runs.
      - name: Check
        id: check
        run: autotune dashboard history --logs logs --logs history --out site --check > summary.md
      - name: Alert
        if: ${{ !cancelled() && steps.check.outcome == 'failure' }}
        env:
          GH_TOKEN: ${{ github.token }}
          TITLE: Nightly benchmarks found a regression
        run: |
          open=$(gh issue list --search "\"$TITLE\" in:title" --json number --jq '.[0].number // ""')
          if [ -n "$open" ]; then
            gh issue comment "$open" --body-file summary.md
          else
            gh issue create --title "$TITLE" --body-file summary.md
          fi
      - name: Summarise
        if: ${{ !cancelled() && hashFiles('summary.md') }}
        run: cat summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-pages-artifact@v3
        if: ${{ !cancelled() && hashFiles('site/index.html') }}
        with:
          path: site
      - id: publish
        uses: actions/deploy-pages@v4
        if: ${{ !cancelled() && hashFiles('site/index.html') }}
