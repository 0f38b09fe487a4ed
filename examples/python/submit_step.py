"""Submits one step to a Remuda controller, follows it, and prints its output.

Generate the stubs once, from this folder:

    pip install -r requirements.txt
    python -m grpc_tools.protoc -I ../../proto --python_out=. --pyi_out=. \
        --grpc_python_out=. ../../proto/remuda/v1/*.proto

Then, with REMUDA_CONTROLLER, REMUDA_TOKEN and, for a private CA, REMUDA_CA set:

    python submit_step.py claude "Say hello"
"""

import os
import sys
import uuid
from pathlib import Path

import grpc

from remuda.v1 import client_pb2, client_pb2_grpc, run_pb2


def connect() -> grpc.Channel:
    ca = os.environ.get("REMUDA_CA")
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(Path(ca).read_bytes() if ca else None),
        grpc.access_token_call_credentials(os.environ["REMUDA_TOKEN"]),
    )
    address = os.environ["REMUDA_CONTROLLER"].removeprefix("https://")
    return grpc.secure_channel(address, credentials)


def run_step(provider: str, prompt: str) -> int:
    client = client_pb2_grpc.ClientServiceStub(connect())
    request = client_pb2.SubmitRunRequest(
        step=client_pb2.StepSource(prompt=prompt),
        options=client_pb2.RunOptions(providers=[provider]),
        # Sending this same request again would not start a second run.
        idempotency_key=str(uuid.uuid4()),
    )
    run = client.SubmitRun(request).run

    for update in client.WatchRun(client_pb2.WatchRunRequest(run_id=run.id)):
        if update.HasField("event"):
            print(update.event.type, file=sys.stderr)
        elif update.HasField("run"):
            run = update.run
            if run.state != run_pb2.RUN_STATE_RUNNING:
                break
    if run.state != run_pb2.RUN_STATE_SUCCEEDED:
        print(run_pb2.RunState.Name(run.state), run.reason, file=sys.stderr)
        return 1

    steps = client.ListSteps(client_pb2.ListStepsRequest(run_id=run.id)).steps
    output = steps[0].output
    sys.stdout.buffer.write(output.inline)
    if output.HasField("blob"):
        blob = client_pb2.ReadBlobRequest(project=run.project, sha256=output.blob.sha256)
        sys.stdout.buffer.writelines(piece.data for piece in client.ReadBlob(blob))
    return 0


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: submit_step.py PROVIDER PROMPT")
    try:
        sys.exit(run_step(sys.argv[1], sys.argv[2]))
    except KeyError as variable:
        sys.exit(f"set {variable}")
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
