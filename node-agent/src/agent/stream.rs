//! One control stream to the controller.

use remuda_common::limits::MESSAGE_BYTES;
use remuda_common::transport::Endpoint;
use remuda_proto::v1::node_service_client::NodeServiceClient;
use remuda_proto::v1::{LinkRequest, link_request, link_response};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;

use crate::link::MAX_HELD;

/// Holds every report that a reconnect resends. When it is full, the stream is given up.
const OUTBOUND: usize = 2 * MAX_HELD;
const INBOUND: usize = 64;

/// Dropping it closes the connection.
pub(super) struct ControlStream {
    outbound: mpsc::Sender<LinkRequest>,
    inbound: mpsc::Receiver<Result<link_response::Message, Status>>,
    _reader: AbortOnDropHandle<()>,
}

impl ControlStream {
    /// Dials in the background. What is sent meanwhile is queued.
    pub(super) fn open(endpoint: &Endpoint) -> Self {
        let (outbound, requests) = mpsc::channel(OUTBOUND);
        let (received, inbound) = mpsc::channel(INBOUND);
        let mut client = NodeServiceClient::new(endpoint.connect()).max_decoding_message_size(MESSAGE_BYTES);
        let reader = tokio::spawn(async move {
            let read = async {
                let mut responses = client.link(ReceiverStream::new(requests)).await?.into_inner();
                while let Some(response) = responses.message().await? {
                    // A message of a kind that this version does not know arrives empty.
                    if let Some(message) = response.message {
                        let _ = received.send(Ok(message)).await;
                    }
                }
                Ok(())
            };
            if let Err(status) = read.await {
                let _ = received.send(Err(status)).await;
            }
        });
        Self { outbound, inbound, _reader: AbortOnDropHandle::new(reader) }
    }

    /// False when the controller has fallen too far behind. A stream that has ended says so in `next`.
    pub(super) fn send(&self, message: link_request::Message) -> bool {
        let sent = self.outbound.try_send(LinkRequest { message: Some(message) });
        !matches!(sent, Err(mpsc::error::TrySendError::Full(_)))
    }

    /// Cancel safe.
    pub(super) async fn next(&mut self) -> Result<link_response::Message, Status> {
        self.inbound
            .recv()
            .await
            .unwrap_or_else(|| Err(Status::unavailable("the controller ended the stream")))
    }
}
