# Turns an issue into a pull request when it is given the label `remuda`. Copy it to .github/workflows/.
#
# The runner needs `remuda`, `git` and `gh`, and a route to the controller. Set the variable
# REMUDA_CONTROLLER and the secret REMUDA_TOKEN (a `submitter`), and let Actions create pull requests.
# The issue becomes an agent's prompt, so read it before you label it.
name: Ticket to pull request

on:
  issues:
    types: [labeled]

permissions:
  contents: write
  pull-requests: write

jobs:
  implement:
    if: github.event.label.name == 'remuda'
    runs-on: self-hosted
    # Longer than --deadline, which is what ends the run: it would go on without this job.
    timeout-minutes: 130
    concurrency: ticket-${{ github.event.issue.number }}
    steps:
      - uses: actions/checkout@v4
        with:
          # A shallow clone cannot be sent to a fleet.
          fetch-depth: 0
      - name: Implement the issue
        shell: bash
        env:
          REMUDA_CONTROLLER: ${{ vars.REMUDA_CONTROLLER }}
          REMUDA_TOKEN: ${{ secrets.REMUDA_TOKEN }}
          GH_TOKEN: ${{ github.token }}
          # Anyone can write an issue. As variables its words stay text; in the script they would be code.
          TITLE: ${{ github.event.issue.title }}
          BODY: ${{ github.event.issue.body }}
          NUMBER: ${{ github.event.issue.number }}
        # The key makes a re-run of this job follow the first run, and not pay for a second.
        run: |
          printf '%s\n\n%s\n' "$TITLE" "$BODY" | remuda step - \
            --repo . --branch "remuda/issue-$NUMBER-$GITHUB_RUN_ID" --pr \
            --provider claude --check 'make test' --protect '.github/**' \
            --budget 10 --on-budget fail --deadline 2h \
            --key "issue-$NUMBER-$GITHUB_RUN_ID" --meta "issue=$NUMBER"
