# Copy to .github/workflows/nightly.yml. The cache carries the results from night to night.
name: nightly sweep
on:
  schedule:
    - cron: "0 1 * * *"
  workflow_dispatch:
concurrency: nightly-sweep
jobs:
  sweep:
    runs-on: ubuntu-latest
    timeout-minutes: 330
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install .
      - uses: actions/cache/restore@v4
        with:
          path: nightly
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: nightly-
      - run: scripts/nightly examples/nightly/plan.toml nightly
        timeout-minutes: 300
      # Also after a failure or a time-out, so that the next run replays or resumes.
      - uses: actions/cache/save@v4
        if: always()
        with:
          path: nightly
          key: nightly-${{ github.run_id }}-${{ github.run_attempt }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: nightly
          path: nightly
