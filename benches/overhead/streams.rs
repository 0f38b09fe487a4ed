//! What readers of the event log cost the controller when they stop reading.

use std::time::Duration;

use remuda_proto::v1 as pb;
use remuda_proto::v1::client_service_client::ClientServiceClient;

use crate::api::{Client, endpoint};
use crate::support::{Fleet, Sandbox};
use crate::{figure, usage};

const STREAMS: usize = 900;
/// Their events are more than a connection's window takes.
const STEPS: usize = 10_000;
const QUIET: Duration = Duration::from_secs(2);

pub(crate) async fn measure() {
    let mut sandbox = Sandbox::new();
    sandbox.configure("[bindings.date]\ntype = 'plain-stdout'\nbinary = 'date'");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &["--slots", "8"]);
    let mut client = Client::of(&fleet);
    let run = client.submit_plan("date", "-", STEPS).await;
    client.finish(&run).await;
    let controller = fleet.controller.id();
    let at_rest = async || {
        let mut before = -1.0;
        while usage::cpu(controller)[0] != before {
            before = usage::cpu(controller)[0];
            tokio::time::sleep(QUIET).await;
        }
        usage::resident(controller)
    };

    let before = at_rest().await;
    let mut reader = ClientServiceClient::new(endpoint(&fleet).connect());
    let mut streams = Vec::new();
    for _ in 0..STREAMS {
        streams.push(
            reader
                .stream_events(pb::StreamEventsRequest { follow: true, ..Default::default() })
                .await
                .unwrap(),
        );
    }
    let stalled = at_rest().await - before;
    drop((streams, reader));
    let left = at_rest().await - before;
    figure(
        "900 stalled event streams",
        format_args!("{stalled:.0} MiB, and {left:.0} MiB once they close"),
        "none",
    );
}
