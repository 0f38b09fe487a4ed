//! Follows the activity of the attempts in the live table, for what each is doing now.

use std::collections::HashMap;

use remuda_proto::v1 as pb;
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::client::Client;
use crate::output::progress::Progress;

/// Each costs the controller a stream, and its node a few reads a second.
const MAX_FOLLOWED: usize = 32;

struct Followed {
    latest: watch::Receiver<pb::Activity>,
    _reader: AbortOnDropHandle<()>,
}

#[derive(Default)]
pub(super) struct Actions(HashMap<String, Followed>);

impl Actions {
    /// Follows the attempts that the table now shows, and gives it their news.
    pub(super) fn update(&mut self, client: &Client, progress: &mut Progress) {
        let shown: Vec<_> = progress.attempts_shown().take(MAX_FOLLOWED).map(str::to_owned).collect();
        self.0.retain(|attempt, _| shown.contains(attempt));
        for attempt in shown {
            let followed = self.0.entry(attempt.clone()).or_insert_with(|| follow(client, &attempt));
            let latest = followed.latest.borrow_and_update();
            if latest.has_changed() {
                progress.activity(&attempt, &latest);
            }
        }
    }
}

/// Where activity is not kept, or is closed to the caller, the table does without it.
fn follow(client: &Client, attempt: &str) -> Followed {
    let mut service = client.services().client;
    let request = pb::ReadActivityRequest { attempt_id: attempt.to_owned(), offset: 0, follow: true };
    let (sender, latest) = watch::channel(pb::Activity::default());
    let reader = tokio::spawn(async move {
        let Ok(mut pieces) = service.read_activity(request).await.map(tonic::Response::into_inner) else {
            return;
        };
        while let Ok(Some(mut piece)) = pieces.message().await {
            piece.entries.pop().into_iter().for_each(|entry| drop(sender.send(entry)));
        }
    });
    Followed { latest, _reader: AbortOnDropHandle::new(reader) }
}
