"""Runs 100 steps on the current repository under one budget. Usage: batch.py PROVIDER BATCH_NAME"""

import sys

import remuda

SCHEMA = {"type": "object", "properties": {"summary": {"type": "string"}}, "required": ["summary"]}

provider, name = sys.argv[1:]
client = remuda.Client()
repository = client.upload(".")
batch = client.batch(name, budget_usd=50)
for number in range(1, 101):
    client.submit_step(
        f"Fix the bug in tickets/{number}.md, and summarize the fix.",
        provider=provider,
        repository=repository,
        schema=SCHEMA,
        batch=batch,
        key=f"{name}-{number}",  # Running this again on the same commit starts nothing twice.
    )

runs = batch.wait()
for run in runs:
    if run.succeeded:
        print(run.fetch(), run.json()["summary"])
    else:
        print(run.id, run.state, run.reason, file=sys.stderr)
sys.exit(0 if all(run.succeeded for run in runs) else 1)
