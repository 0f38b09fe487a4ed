//! Translates between a node's control stream and the scheduler, with no I/O. A node's messages become
//! commands, and the scheduler's effects become messages.

#![deny(clippy::disallowed_methods, clippy::disallowed_types)]

mod assignment;
mod inbound;

use remuda_common::prices::PriceList;
use remuda_common::wire;
use remuda_proto::v1 as pb;
use remuda_proto::v1::link_response::Message;

pub(crate) use self::assignment::{assignment, blobs_of, workspace};
pub(crate) use self::inbound::{apply, read_hello, read_report};
use crate::model::Check;
use crate::scheduler::{Effect, Scheduler};

/// The prices in the operator's configuration.
pub(crate) type Prices = PriceList;

/// What to send for an effect, if anything. Call it before the scheduler takes another command.
pub(crate) fn message_for(
    scheduler: &Scheduler,
    prices: &Prices,
    effect: Effect,
) -> Option<pb::LinkResponse> {
    let message = match effect {
        Effect::Welcome => Message::Welcome(pb::Welcome {
            protocol: *wire::PROTOCOLS.end(),
            lease: Some(wire::duration(scheduler.policy().lease)),
            heartbeat_interval: Some(wire::duration(scheduler.policy().heartbeat_interval())),
            prices: prices.iter().map(|(model, price)| (model.clone(), (*price).into())).collect(),
            store_path: scheduler.policy().store_path.clone(),
        }),
        Effect::HeartbeatAck(sequence) => Message::HeartbeatAck(pb::HeartbeatAck { sequence }),
        Effect::Assign(id) => {
            let (run, attempt) =
                scheduler.attempt(&id).filter(|(_, attempt)| attempt.standing.is_on_node())?;
            Message::Assignment(assignment(run, attempt))
        }
        Effect::Cancel(id) => Message::Cancel(pb::CancelAttempt { attempt_id: id.to_string() }),
        Effect::Grant { attempt, sequence, allowance, more_may_come } => Message::Grant(pb::Grant {
            attempt_id: attempt.to_string(),
            sequence,
            allowance: Some(allowance.into()),
            more_may_come,
        }),
        Effect::ReportAck(id) => Message::ReportAck(pb::ReportAck { attempt_id: id.to_string() }),
        Effect::Disconnect => return None,
    };
    Some(pb::LinkResponse { message: Some(message) })
}

impl From<&Check> for pb::Check {
    fn from(check: &Check) -> Self {
        let condition = match check {
            Check::Command(command) => pb::check::Condition::Command(command.clone()),
            Check::File(path) => pb::check::Condition::File(path.clone()),
        };
        Self { condition: Some(condition) }
    }
}
