//! Reads the environment of a guest, which is a local command that submits to a controller in another
//! process.

use std::sync::Arc;

use prost::Message;
use remuda_common::config::Config;
use remuda_common::content::sha256;
use remuda_common::limits::MESSAGE_BYTES;
use remuda_common::wire::Malformed;
use remuda_proto::v1 as pb;

use super::error::{invalid, malformed};
use super::{Submissions, SubmitError};
use crate::scheduler::{LocalCaller, Offers};

/// A guest's environment is sent in every assignment of its run, so it must be well under one message.
const CALLER_BYTES: usize = MESSAGE_BYTES / 4;

pub(crate) struct Guest {
    pub caller: LocalCaller,
    /// The guest's bindings. It has no defaults, since the guest has already put its own in its request.
    pub config: Config,
}

impl Submissions {
    pub(crate) fn read_guest(&self, caller: Option<pb::LocalCaller>) -> Result<Option<Guest>, SubmitError> {
        let Some(mut message) = caller else { return Ok(None) };
        if !self.is_local {
            return Err(invalid(
                "caller",
                "is for local runs only; a fleet's nodes have their own environment",
            ));
        }
        if message.encoded_len() > CALLER_BYTES {
            return Err(invalid("caller", "must be at most 1 MiB; unset the largest variables"));
        }
        let bindings = serde_json::from_str(&message.bindings_json).map_err(|_| {
            invalid("caller.bindings_json", "is not this release's; wait for the other remuda to end")
        })?;
        let offers = std::mem::take(&mut message.offers);
        let digest =
            sha256(&offers.iter().flat_map(Message::encode_length_delimited_to_vec).collect::<Vec<_>>());
        let all = offers.into_iter().map(TryInto::try_into).collect::<Result<_, Malformed>>();
        let offers = Offers { digest, all: all.map_err(|error| malformed(error.within("caller.offers")))? };
        // Prices and budgets belong to the store, which the host has open.
        let config = Config { bindings, ..Config::default() }.with_prices_of(&self.config);
        Ok(Some(Guest { caller: LocalCaller { offers, message: Arc::new(message) }, config }))
    }
}
