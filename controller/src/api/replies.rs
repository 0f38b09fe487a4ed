//! Replies that are made on a task of their own: streams, and work that must not stop half-way.

use std::pin::Pin;

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Response, Status};

/// A streamed reply runs this far ahead of its reader.
const STREAM_BUFFER: usize = 4;

pub(super) type Reply<T> = Result<Response<T>, Status>;
pub(super) type Stream<T> = Pin<Box<dyn tokio_stream::Stream<Item = Result<T, Status>> + Send>>;

/// The sending end of a streamed reply.
pub(super) struct Sink<T>(mpsc::Sender<Result<T, Status>>);

impl<T> Sink<T> {
    pub(super) async fn send(&self, item: T) -> Result<(), Status> {
        self.0.send(Ok(item)).await.map_err(|_| Status::cancelled("the caller has gone"))
    }
}

/// Streams what `produce` sends, and drops it when the caller leaves.
pub(super) fn stream<T, F>(produce: impl FnOnce(Sink<T>) -> F) -> Reply<Stream<T>>
where
    T: Send + 'static,
    F: Future<Output = Result<(), Status>> + Send + 'static,
{
    let (sender, receiver) = mpsc::channel(STREAM_BUFFER);
    let producing = produce(Sink(sender.clone()));
    tokio::spawn(async move {
        tokio::select! {
            () = sender.closed() => {}
            produced = producing => if let Err(status) = produced {
                let _ = sender.send(Err(status)).await;
            },
        }
    });
    Ok(Response::new(Box::pin(ReceiverStream::new(receiver))))
}

/// Finishes `work` even if the caller leaves half-way, which would otherwise drop it and its locks.
pub(super) async fn run_to_completion<T: Send + 'static>(
    work: impl Future<Output = Result<T, Status>> + Send + 'static,
) -> Result<T, Status> {
    tokio::spawn(work)
        .await
        .unwrap_or_else(|_| Err(Status::unavailable("the controller is stopping; try again")))
}
