//! Stores when each token was last used, now and then, so that a call costs no write.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::access::Tokens;
use crate::engine::Handle;
use crate::model::Moment;
use crate::store::{Kind, put_record};

const FIRST_WAIT: Duration = Duration::from_secs(2);
const INTERVAL: Duration = Duration::from_mins(1);

/// `stored` is what the store has now.
pub(super) async fn keep_storing(tokens: Arc<Tokens>, engine: Handle, mut stored: BTreeMap<String, Moment>) {
    tokio::time::sleep(FIRST_WAIT).await;
    loop {
        let uses = tokens.last_uses();
        let changed = uses.iter().filter(|&(name, at)| stored.get(name) != Some(at));
        let rows: Vec<_> = changed.map(|(name, at)| put_record(Kind::TokenUse, name, Some(at))).collect();
        if !rows.is_empty() && engine.store(rows).await.is_ok() {
            stored = uses;
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
