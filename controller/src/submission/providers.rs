//! Resolves the providers that a request names into bindings and settings, as far as that can be done before
//! a node is chosen, and refuses those that could not do the work.

use std::collections::BTreeMap;

use remuda_common::binding::{
    BindingSettings, Delegation, Metering, Offer, ProviderTraits, SHELL, SHIPPED, TIERS,
};
use remuda_common::config::Config;
use remuda_common::failure::Cause;
use remuda_common::limits::is_name;
use remuda_common::money::Usd;
use remuda_common::prices;
use remuda_common::text::{excerpt, nearest};
use remuda_common::usage::Cap;
use remuda_common::wire::{SANDBOX, WORKSPACE_RULES};
use remuda_proto::v1 as pb;

use super::error::{invalid, malformed, violation};
use super::guest::Guest;
use super::{Submission, Submissions, SubmitError};
use crate::access::DEFAULT_PROJECT;
use crate::model::{BudgetTarget, Member, NodeProfile};
use crate::scheduler::BudgetView;
use crate::templates;

const FIELD: &str = "options.providers";
const MAX_BINDINGS: usize = 64;
const SETTINGS_BYTES: usize = 64 * 1024;

/// What a provider is in the run for.
#[derive(Clone, Copy)]
pub(super) enum Duty {
    Steps,
    /// It must not get the model and effort that are meant for the pool.
    ExternalReview,
}

/// Every layer of settings that a name may resolve through, strongest first.
pub(super) struct Catalogue<'a> {
    request: BindingSettings,
    bindings: BTreeMap<String, BindingSettings>,
    defaults: BindingSettings,
    pub config: &'a Config,
    offers: BTreeMap<String, Offer>,
    has_nodes: bool,
    /// Some node with a lease does not know the workspace's rules.
    pub has_older_nodes: bool,
    /// There are nodes, and none can make a sandbox.
    pub lacks_sandbox: bool,
    /// There are nodes, and none suits the system that the request asks for, or its asking for none.
    pub lacks_system: bool,
    budgets: Vec<BudgetView>,
}

impl<'a> Catalogue<'a> {
    pub(super) async fn new(
        service: &'a Submissions,
        request: &pb::RunOptions,
        guest: Option<&'a Guest>,
    ) -> Result<Self, SubmitError> {
        let read = |field: &str, settings: Option<&pb::BindingSettings>| match settings {
            Some(settings) if prost::Message::encoded_len(settings) > SETTINGS_BYTES => {
                Err(invalid(field, "must be at most 64 KiB"))
            }
            settings => BindingSettings::try_from(settings.cloned().unwrap_or_default())
                .map_err(|error| malformed(error.within(field))),
        };
        if request.bindings.len() > MAX_BINDINGS {
            return Err(invalid("options.bindings", format!("takes up to {MAX_BINDINGS} bindings")));
        }
        let bindings = request
            .bindings
            .iter()
            .map(|(name, settings)| Ok((name.clone(), read("options.bindings", Some(settings))?)));
        let system = Some(request.system.clone()).filter(|system| !system.is_empty());
        let fleet = service.engine.read(move |scheduler| {
            let offers = scheduler.offers().map(|offer| (offer.name.clone(), offer.clone())).collect();
            let leased = || scheduler.nodes().filter(|node| node.record.offline_since.is_none());
            let has_nodes = scheduler.nodes().next().is_some();
            let has_older_nodes = leased().any(|node| !node.record.profile.can(WORKSPACE_RULES));
            let none_is = |is_able: &dyn Fn(&NodeProfile) -> bool| {
                has_nodes && !scheduler.nodes().any(|node| is_able(&node.record.profile))
            };
            let lacks = [none_is(&|node| node.can(SANDBOX)), none_is(&|node| node.suits(system.as_deref()))];
            (offers, has_nodes, has_older_nodes, lacks, scheduler.shared_budgets().collect())
        });
        let (mut offers, has_nodes, has_older_nodes, [lacks_sandbox, lacks_system], budgets): (
            BTreeMap<_, _>,
            _,
            _,
            _,
            _,
        ) = fleet.await?;
        if let Some(guest) = guest {
            offers =
                guest.caller.offers.all.iter().map(|offer| (offer.name.clone(), offer.clone())).collect();
        }
        Ok(Self {
            request: BindingSettings { kind: None, ..read("options.settings", request.settings.as_ref())? },
            bindings: bindings.collect::<Result<_, SubmitError>>()?,
            defaults: BindingSettings { kind: None, ..read("options.defaults", request.defaults.as_ref())? },
            config: guest.map_or(&*service.config, |guest| &guest.config),
            offers,
            has_nodes,
            has_older_nodes,
            lacks_sandbox,
            lacks_system,
            budgets,
        })
    }

    /// The node's binding that `name` stands for: itself, or the shipped one that it is an alias of.
    fn binding_of(&self, name: &str) -> Result<String, SubmitError> {
        let shared_kind = self.bindings.get(name).and_then(|settings| settings.kind.as_deref());
        let operators = self.config.bindings.get(name);
        let operators_kind =
            operators.filter(|binding| binding.binary.is_none()).and_then(|binding| binding.kind.as_deref());
        match (shared_kind, operators_kind) {
            (Some(kind), _) if !SHIPPED.contains(&kind) => Err(invalid(
                "options.bindings",
                format!("defines `{name}` with a type that only a node's own configuration may name"),
            )),
            (Some(kind), _)
                if self.offers.get(name).is_none_or(|offer| offer.settings.kind.as_deref() != Some(kind)) =>
            {
                Ok(kind.to_owned())
            }
            _ if self.offers.contains_key(name) => Ok(name.to_owned()),
            (_, Some(kind)) if SHIPPED.contains(&kind) => Ok(kind.to_owned()),
            _ if SHIPPED.contains(&name) || name == SHELL || operators.is_some() => Ok(name.to_owned()),
            _ => {
                let defined = self.offers.keys().chain(self.config.bindings.keys()).map(String::as_str);
                let known =
                    nearest(name, SHIPPED.into_iter().chain([SHELL]).chain(defined)).unwrap_or_default();
                let shown = excerpt(name);
                Err(violation(
                    FIELD,
                    format!(
                        "unknown provider {shown:?}; the nearest is `{known}`, and `remuda doctor` lists them"
                    ),
                ))
            }
        }
    }

    pub(super) fn member(&self, name: &str, duty: Duty) -> Result<Member, SubmitError> {
        let binding = self.binding_of(name)?;
        if !is_name(name) {
            return Err(invalid(FIELD, "holds a name that is not valid"));
        }
        let request = match duty {
            Duty::Steps => self.request.clone(),
            Duty::ExternalReview => BindingSettings { model: None, effort: None, ..self.request.clone() },
        };
        let shared = [name, &binding].map(|name| self.bindings.get(name).cloned());
        let operators =
            [name, &binding].map(|name| self.config.bindings.get(name).map(|binding| binding.settings()));
        let layers = shared
            .into_iter()
            .chain([Some(self.defaults.clone())])
            .chain(operators)
            .chain([Some(self.config.defaults())]);
        Ok(Member {
            settings: layers.flatten().fold(request, |settings, weaker| settings.or(&weaker)),
            binding,
        })
    }

    /// The type of the binding that `name` stands for.
    pub(super) fn kind_of(&self, name: &str) -> Option<String> {
        let binding = self.binding_of(name).ok()?;
        let offered = self.offers.get(&binding).and_then(|offer| offer.settings.kind.clone());
        Some(offered.or_else(|| self.config.bindings.get(&binding)?.kind.clone()).unwrap_or(binding))
    }

    pub(super) fn is_shell(&self, name: &str) -> bool {
        self.kind_of(name).as_deref() == Some(SHELL)
    }

    /// The tightest of the operator's budgets.
    fn cap_over(&self, project: &str, binding: &str) -> Cap {
        let covers = |budget: &&BudgetView| match &budget.target {
            BudgetTarget::Shared(scope) => scope.covers(project, binding),
            BudgetTarget::Batch(_) | BudgetTarget::Run(_) | BudgetTarget::Step(..) => false,
        };
        self.budgets.iter().filter(covers).fold(Cap::NONE, |cap, budget| cap.tightest(budget.cap))
    }
}

impl Submission<'_> {
    pub(super) fn add_member(&mut self, name: &str, duty: Duty) -> Result<(), SubmitError> {
        if !self.image.spec.options.members.contains_key(name) {
            let member = self.catalogue.member(name, duty)?;
            self.image.spec.options.members.insert(name.to_owned(), member);
        }
        Ok(())
    }

    pub(super) fn add_pool(&mut self) -> Result<(), SubmitError> {
        self.image.spec.options.pool.clone().iter().try_for_each(|name| self.add_member(name, Duty::Steps))
    }

    /// Whether the steps of a parallel group would share turns.
    pub(super) fn fans_out(&self) -> bool {
        let options = &self.image.spec.options;
        let [only] = &options.pool[..] else { return false };
        let Some(member) = options.members.get(only) else {
            return false;
        };
        let offer = self.catalogue.offers.get(&member.binding);
        let wanted = member.settings.native_fanout.or(offer.and_then(|offer| offer.settings.native_fanout))
            != Some(false);
        // A preview need not name a project, so the default project's budgets stand in.
        let capped = self.image.state.budget.is_set()
            || self.catalogue.cap_over(DEFAULT_PROJECT, &member.binding).is_set();
        // `plan check` may run on a machine where the provider is not installed, and so not offered.
        let is_able = offer.map_or(ProviderTraits::of(&member.binding).fans_out, |offer| offer.fans_out);
        wanted && !capped && !options.ask && is_able
    }

    /// Refuses now what no node could do later, before anything is spent.
    pub(super) fn check_providers(&mut self) -> Result<(), SubmitError> {
        self.add_pool()?;
        let may_need_no_agent = self.image.spec.sync().is_some();
        for (name, member) in self.members_in_use() {
            match self.catalogue.offers.get(&member.binding) {
                None if may_need_no_agent => {}
                Some(offer) => self.check_offer(&name, &member, offer)?,
                None if self.service.is_local => {
                    let message = format!(
                        "provider `{name}` is not installed; put `{}` on PATH, or pick another with --provider",
                        member.binding
                    );
                    return Err(violation(FIELD, message));
                }
                None if member.binding == SHELL && self.catalogue.has_nodes => {
                    return Err(violation(
                        FIELD,
                        "no node has `shell` turned on; add `[bindings.shell]` to a node's configuration"
                            .into(),
                    ));
                }
                None => self.warn(format!("no node offers `{}` yet; its steps wait for one", member.binding)),
            }
        }
        let has_budget = self.image.state.budget.is_set()
            || !self.catalogue.budgets.is_empty()
            || self.image.steps.iter().any(|(_, state)| state.budget.is_set());
        if self.image.state.is_budget_hard && !has_budget {
            return Err(violation(
                "options.hard_budget",
                "--hard-budget needs a budget; add --budget N".to_owned(),
            ));
        }
        self.check_options_against_pool()
    }

    /// Refuses a provider that a retry names, if its step would only wait for it or be held.
    pub(super) fn check_chosen(&self, name: &str, member: &Member) -> Result<(), SubmitError> {
        match self.catalogue.offers.get(&member.binding) {
            Some(offer) => self.check_offer(name, member, offer),
            None => {
                Err(violation("provider", format!("no node offers `{name}`; install it, or pick another")))
            }
        }
    }

    /// The members, without those of the pool that no open step and no review would go to.
    fn members_in_use(&self) -> Vec<(String, Member)> {
        let options = &self.image.spec.options;
        let open = self.image.steps.iter().filter(|(_, state)| !state.status.is_finished());
        let own_pools = open.map(|(step, _)| &step.pool);
        let pool_is_used = options.review.is_some() || own_pools.clone().any(Option::is_none);
        let is_used = |name: &String| {
            pool_is_used
                || !options.pool.contains(name)
                || own_pools.clone().flatten().any(|own| own.contains(name))
        };
        options.members.clone().into_iter().filter(|(name, _)| is_used(name)).collect()
    }

    /// Refuses, or warns of, the options that the pool's providers have no use for.
    fn check_options_against_pool(&mut self) -> Result<(), SubmitError> {
        let options = &self.image.spec.options;
        let kinds = options.pool.iter().filter_map(|name| self.catalogue.kind_of(name));
        let pool: Vec<_> = kinds.map(|kind| ProviderTraits::of(&kind)).collect();
        if options.pass_claude_md && !pool.iter().any(|provider| provider.takes_claude_md) {
            let problem = "`pass_claude_md` (--pass-claude-md) is for Codex; drop it, or use --codex";
            return Err(violation("options.pass_claude_md", problem.to_owned()));
        }
        let pool_reviews = options.review.as_ref().is_some_and(|review| !review.external_only);
        let drops_front_matter = pool.iter().find(|provider| provider.delegation == Delegation::SpawnAgent);
        if pool_reviews && let Some(ProviderTraits { title, .. }) = drops_front_matter {
            let has_front_matter = |name: &&String| !templates::front_matter_of(options, name).is_empty();
            let dropped: Vec<_> = options.reviewers.keys().filter(has_front_matter).cloned().collect();
            for name in dropped {
                self.warn(format!(
                    "reviewer `{name}`: its front matter is for Claude, and is dropped for {title}"
                ));
            }
        }
        Ok(())
    }

    fn check_offer(&self, name: &str, member: &Member, offer: &Offer) -> Result<(), SubmitError> {
        let refuse = |problem: String| Err(violation(FIELD, format!("provider `{name}`: {problem}")));
        if !member.settings.allowed_tools.is_empty() && !offer.limits_tools {
            return refuse(
                "it cannot be limited to some tools; drop `allowed_tools`, or pick another".into(),
            );
        }
        let step_caps = self.image.steps.iter().map(|(_, state)| state.budget);
        let cap = step_caps
            .fold(self.image.state.budget, Cap::tightest)
            .tightest(self.catalogue.cap_over(&self.image.spec.project, &offer.name));
        let settings = member.settings.clone().or(&offer.settings);
        let model = settings.resolved_model().filter(|model| !TIERS.contains(model));
        let priced = |model: &str| {
            prices::shipped(model).is_some() || self.catalogue.config.price_list().find(model, None).is_some()
        };
        match (offer.metering, model) {
            (Metering::None, _) if cap.is_set() => {
                refuse(format!("{}; {}", Cause::Unmetered.summary(), Cause::Unmetered.hint()))
            }
            (Metering::Flat(charge), _) if cap.tokens.is_some() && charge > Usd::ZERO => {
                refuse("it has a flat charge and counts no tokens; set the budget in dollars".into())
            }
            // On a fleet a node may have prices of its own, so there the node decides.
            (Metering::Tokens, Some(model))
                if cap.usd.is_some() && self.service.is_local && !priced(model) =>
            {
                refuse(format!(
                    "model `{model}`: {}; {}",
                    Cause::UnpricedModel.summary(),
                    Cause::UnpricedModel.hint()
                ))
            }
            _ => Ok(()),
        }
    }
}
