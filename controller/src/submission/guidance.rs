//! Reads what a person says to a step: a message, or the ways in which a retry is to differ.

use remuda_common::binding::BindingSettings;
use remuda_proto::v1 as pb;

use super::error::{invalid, violation};
use super::guest::Guest;
use super::options::read_model;
use super::providers::{Catalogue, Duty};
use super::{Mode, Submission, Submissions, SubmitError, check_key};
use crate::model::{ChosenProvider, Message, Retry, RunImage};
use crate::store::RunSummary;

const MESSAGE_BYTES: usize = 8 * 1024;

pub(crate) fn read_message(field: &str, text: &str, key: &str) -> Result<Message, SubmitError> {
    if text.trim().is_empty() {
        return Err(invalid(field, "is blank; write what the agent should know"));
    }
    if text.contains('\0') {
        return Err(invalid(field, "holds a NUL; give plain text"));
    }
    if text.len() > MESSAGE_BYTES {
        return Err(invalid(field, "is over 8 KiB; put it in a file of the repository, and name that"));
    }
    let key = check_key("idempotency_key", key)?.unwrap_or_default();
    Ok(Message { text: text.trim().to_owned(), key, question: None })
}

impl Submissions {
    pub(crate) async fn read_retry(
        &self,
        run: &RunSummary,
        request: &pb::RetryStepRequest,
        guest: Option<&Guest>,
    ) -> Result<Retry, SubmitError> {
        let pb::RetryStepRequest { note, model, provider, checks_only, idempotency_key, .. } = request;
        if *checks_only && [note, model, provider].iter().any(|given| !given.is_empty()) {
            return Err(invalid("checks_only", "runs no agent, so it takes no note, model or provider"));
        }
        read_model("model", model)?;
        Ok(Retry {
            note: (!note.is_empty()).then(|| read_message("note", note, idempotency_key)).transpose()?,
            provider: if provider.is_empty() {
                None
            } else {
                Some(self.choose(run, request, guest).await?.into())
            },
            model: (!model.is_empty()).then(|| model.clone()),
            checks_only: *checks_only,
        })
    }

    async fn choose(
        &self,
        run: &RunSummary,
        request: &pb::RetryStepRequest,
        guest: Option<&Guest>,
    ) -> Result<ChosenProvider, SubmitError> {
        let name = &request.provider;
        let layers = pb::RunOptions { bindings: request.bindings.clone(), ..Default::default() };
        let catalogue = Catalogue::new(self, &layers, guest).await?;
        if catalogue.is_shell(name) {
            return Err(violation(
                "provider",
                "a retry can move a step only to an agent, and not to `shell`".to_owned(),
            ));
        }
        let options = &run.spec.options;
        let mut member = match options.members.get(name) {
            Some(member) => member.clone(),
            None => catalogue.member(name, Duty::Steps)?,
        };
        // The run's limits on time and on tools hold whoever does the step. Its model is its own provider's.
        if let Some(usual) = options.pool.first().and_then(|first| options.members.get(first)) {
            let BindingSettings { turn_timeout, stall_timeout, tool_timeout, allowed_tools, .. } =
                usual.settings.clone();
            let limits = BindingSettings {
                turn_timeout,
                stall_timeout,
                tool_timeout,
                allowed_tools,
                ..Default::default()
            };
            member.settings = member.settings.or(&limits);
        }
        let image = RunImage { spec: run.spec.clone(), state: run.state.clone(), ..RunImage::default() };
        Submission { service: self, catalogue, image, mode: Mode::Preview }.check_chosen(name, &member)?;
        Ok(ChosenProvider { name: name.clone(), member })
    }
}
