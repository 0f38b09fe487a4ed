//! Deciding whether a binding's turns go through the gateway, and where that sends them.
//!
//! A set-up that works without the gateway must work with it. So it is used only if the turn has an API key and
//! nothing casts doubt on where the CLI would have sent that key.

use std::fs;

use remuda_common::binding::{BindingConfig, GatewayMode};

use super::Binding;
use crate::dialect::{
    GATEWAY_PLACEHOLDERS, GatewayAccess, Login, Routing, STANDARD_VENDORS, Shipped, Vendor,
};
use crate::exec::Environment;
use crate::gateway::{Route, check_network, parse_upstream};

/// How Anthropic's subscription tokens begin, whichever variable holds one.
const SUBSCRIPTION_TOKEN: &str = "sk-ant-oat";

/// Why a binding's turns do not go through the gateway.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum NoRoute {
    #[error("`gateway` is false")]
    TurnedOff,
    #[error("it has a flat charge")]
    FlatCharge,
    #[error("it does not ask for the gateway")]
    NotAskedFor,
    #[error("its turns get no API key")]
    NoKey,
    #[error("its turns get several different keys")]
    SeveralKeys,
    #[error("it signs in without an API key (`{0}`)")]
    OtherLogin(&'static str),
    #[error("its own settings may choose another server or key (`{0}`)")]
    OtherServer(&'static str),
    #[error("nothing says which server its key is for")]
    NoServer,
    #[error("{0} is not a plain http:// or https:// URL")]
    BadUrl(&'static str),
    #[error("{0}")]
    Network(&'static str),
    #[error("its model does not begin with a vendor whose key its turns get")]
    OtherVendor,
}

impl NoRoute {
    pub(super) fn fix(&self) -> &'static str {
        match self {
            Self::TurnedOff => "remove `gateway = false`",
            Self::FlatCharge => "remove `flat_usd`",
            Self::NotAskedFor => "put `{gateway_url}` and `{gateway_token}` in its `args` or `env`",
            Self::NoKey | Self::OtherLogin(_) => "use an API key, and name its variable in `pass_env`",
            Self::SeveralKeys => "pass only one",
            Self::OtherServer(_) | Self::NoServer => "set the binding's `upstream` to the server's base URL",
            Self::BadUrl(_) => "write it with no user name or query",
            Self::Network(_) => "use an HTTP proxy, and name its certificate in NODE_EXTRA_CA_CERTS",
            Self::OtherVendor => "name the model like `anthropic/claude-sonnet-4-5`",
        }
    }
}

/// The clues that were found in a CLI's own settings. They are read once, so that a turn cannot edit those
/// files to have the next turn given the real key.
#[derive(Clone, Default)]
pub(super) struct SettingsClues(Vec<&'static str>);

impl SettingsClues {
    pub(super) fn read(cli: &Shipped, config: &BindingConfig, environment: &Environment) -> Self {
        let routing = &cli.routing;
        let files = (routing.settings)(environment).into_iter().filter_map(|file| fs::read(file).ok());
        let mut text: String = files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).collect();
        text.extend(routing.settings_variables.iter().filter_map(|name| environment.get(name)));
        text.extend(config.args.iter().flatten().map(String::as_str));
        text.retain(|character| !character.is_whitespace());
        let lists = [routing.other_server, routing.subscription, routing.cloud, routing.stored_key];
        let mut found: Vec<_> =
            lists.into_iter().flat_map(str::split_whitespace).filter(|clue| text.contains(clue)).collect();

        // A CLI with several vendors prefers a login that it has stored for one to a key in its environment.
        if let Login::File(name, _) = cli.login {
            let stores = (cli.state)(environment).into_iter().map(|folder| folder.join(name));
            let logins: String = stores.filter_map(|file| fs::read_to_string(file).ok()).collect();
            let names = routing.vendors.iter().map(|vendor| vendor.name).filter(|name| !name.is_empty());
            found.extend(names.filter(|name| logins.contains(&format!("\"{name}\""))));
        }
        Self(found)
    }

    /// The first of `clues` that was found in the settings, or that `environment` has.
    fn first_of(&self, clues: &'static str, environment: &Environment) -> Option<&'static str> {
        let is_found = |clue: &&str| match clue.strip_prefix('$').map(|clue| (clue, clue.split_once('='))) {
            Some((_, Some((name, value)))) => environment.get(name) == Some(value),
            Some((name, None)) => environment.get(name).is_some_and(|value| !matches!(value, "0" | "false")),
            None => self.0.contains(clue),
        };
        clues.split_whitespace().find(is_found).map(|clue| clue.trim_start_matches('$'))
    }
}

/// Whether a value in a binding's `args` or `env` asks for the gateway.
pub(super) fn names_gateway(text: &str) -> bool {
    GATEWAY_PLACEHOLDERS.iter().any(|token| text.contains(token))
}

impl Binding {
    fn routing(&self) -> &Routing {
        self.kind.shipped.as_ref().map_or(&Routing::NONE, |cli| &cli.routing)
    }

    fn clue(&self, clues: &'static str) -> Option<&'static str> {
        self.clues.first_of(clues, &self.environment)
    }

    /// Its turns cannot run without the gateway.
    pub(crate) fn requires_gateway(&self) -> bool {
        let mut texts = self.config.args.iter().flatten().chain(self.config.env.values());
        self.config.gateway == GatewayMode::Required || texts.any(|text| names_gateway(text))
    }

    /// Whether it is billed by the token although its turns get no API key.
    pub(super) fn has_metered_login(&self) -> bool {
        self.clue(self.routing().cloud).or(self.clue(self.routing().stored_key)).is_some()
    }

    /// Whether the CLI would use the key in this variable.
    pub(super) fn takes_key(&self, variable: &str) -> bool {
        let routing = self.routing();
        let names_other_server =
            routing.other_server.split_whitespace().any(|clue| self.clues.0.contains(&clue));
        routing.key_for_other_servers != Some(variable)
            || names_other_server
            || self.config.upstream.is_some()
            || self.requires_gateway()
    }

    /// Sets the variables in its `env` that name the gateway.
    pub(crate) fn fill_in_gateway(&mut self, gateway: &GatewayAccess) {
        let named = self.config.env.iter().filter(|(_, value)| names_gateway(value));
        self.environment.extend(named.map(|(name, value)| (name, gateway.fill_in(value))));
    }

    /// The route that the requests of a turn on `model` take.
    pub(crate) fn route_for(&self, model: Option<&str>) -> Result<Route, NoRoute> {
        let vendor = self.vendor_of(model);
        let own =
            self.routes()?.into_iter().find(|route| route.vendor.is_empty() || Some(route.vendor) == vendor);
        own.ok_or(NoRoute::OtherVendor)
    }

    fn vendor_of<'a>(&'a self, model: Option<&'a str>) -> Option<&'a str> {
        let prefix = model?.split_once('/').map(|(vendor, _)| vendor);
        self.chosen_vendor().or(prefix)
    }

    fn chosen_vendor(&self) -> Option<&str> {
        self.environment.get(self.routing().vendor_variable?)
    }

    /// For [`Offer::gateway_models`](remuda_common::binding::Offer::gateway_models).
    pub(super) fn gateway_models(&self) -> Vec<String> {
        let pattern = |route: &Route| match self.chosen_vendor() {
            _ if route.vendor.is_empty() => Some("*".to_owned()),
            Some(chosen) => (chosen == route.vendor).then(|| "*".to_owned()),
            None => Some(format!("{}/*", route.vendor)),
        };
        let mut patterns: Vec<_> = self.routes().unwrap_or_default().iter().filter_map(pattern).collect();
        if !patterns.contains(&"*".to_owned()) && self.route_for(self.model(None)).is_ok() {
            patterns.push(String::new());
        }
        patterns
    }

    /// A route for each vendor that has one. If none has, the error is the most telling of theirs.
    pub(crate) fn routes(&self) -> Result<Vec<Route>, NoRoute> {
        if self.config.gateway == GatewayMode::Off {
            return Err(NoRoute::TurnedOff);
        } else if self.flat().is_some() {
            return Err(NoRoute::FlatCharge);
        } else if self.kind.shipped.is_none() {
            return self.own_programs_route().map(|route| vec![route]);
        }
        let routing = self.routing();
        if let Some(clue) = self.clue(routing.subscription).or(self.clue(routing.cloud)) {
            return Err(NoRoute::OtherLogin(clue));
        }
        if self.config.upstream.is_some() && self.has_several_vendors() && self.own_vendor().is_none() {
            return Err(NoRoute::SeveralKeys);
        }
        let mut routes = Vec::new();
        let mut reason = NoRoute::NoKey;
        for vendor in routing.vendors {
            match self.shipped_route(vendor) {
                Ok(route) => routes.push(route),
                Err(NoRoute::NoKey) => {}
                Err(other) => reason = other,
            }
        }
        if routes.is_empty() { Err(reason) } else { Ok(routes) }
    }

    /// `upstream` is one server, which must not get the keys of several vendors. If a CLI has several, it is for the
    /// vendor of the binding's own model.
    fn upstream_for(&self, vendor: &str) -> Option<&str> {
        let is_meant = !self.has_several_vendors() || self.own_vendor().as_deref() == Some(vendor);
        if is_meant { self.config.upstream.as_deref() } else { None }
    }

    fn has_several_vendors(&self) -> bool {
        let vendors = self.routing().vendors;
        let variables = vendors.iter().flat_map(|vendor| vendor.keys.iter().copied());
        vendors.len() > 1 && only_key(&self.environment, variables) == Err(NoRoute::SeveralKeys)
    }

    fn own_vendor(&self) -> Option<String> {
        self.vendor_of(self.model(self.config.settings().resolved_model())).map(str::to_owned)
    }

    fn shipped_route(&self, vendor: &Vendor) -> Result<Route, NoRoute> {
        let routing = self.routing();
        let key = match only_key(&self.environment, vendor.keys.iter().copied()) {
            Err(NoRoute::NoKey) => {
                only_key(&self.environment, routing.key_for_other_servers.filter(|name| self.takes_key(name)))
            }
            key => key,
        }?;
        let is_server_named = self.upstream_for(vendor.name).is_some()
            || (self.requires_gateway() && self.environment.get(vendor.url_variable).is_some());
        if !is_server_named {
            if self.clues.0.contains(&vendor.name) {
                return Err(NoRoute::OtherLogin(vendor.name));
            } else if let Some(clue) = self.clue(routing.other_server) {
                return Err(NoRoute::OtherServer(clue));
            }
        }
        self.route(key, Some(vendor), vendor.version)
    }

    /// The key is in the variable that is to get the token, or else in the only one that looks like a key.
    fn own_programs_route(&self) -> Result<Route, NoRoute> {
        if !self.requires_gateway() {
            return Err(NoRoute::NotAskedFor);
        }
        let [_, token] = GATEWAY_PLACEHOLDERS;
        let gets_token =
            self.config.env.iter().filter(|(_, value)| *value == token).map(|(name, _)| name.as_str());
        let mut variables: Vec<_> = gets_token.filter(|name| self.environment.get(name).is_some()).collect();
        if variables.is_empty() {
            let looks_like_key = |name: &&str| name.ends_with("_API_KEY") || name.ends_with("_AUTH_TOKEN");
            variables.extend(self.environment.names().filter(looks_like_key));
        }
        let key = only_key(&self.environment, variables.iter().copied())?;
        let vendors: Vec<_> =
            STANDARD_VENDORS.iter().filter(|vendor| variables.contains(&vendor.keys[0])).collect();
        self.route(key, if let [only] = vendors[..] { Some(only) } else { None }, "")
    }

    fn route(&self, key: &str, vendor: Option<&Vendor>, version: &str) -> Result<Route, NoRoute> {
        let from_variable =
            vendor.and_then(|vendor| Some((self.environment.get(vendor.url_variable)?, vendor.url_variable)));
        let (url, source) =
            (self.upstream_for(vendor.map_or("", |vendor| vendor.name)).map(|url| (url, "`upstream`")))
                .or(from_variable)
                .or_else(|| Some((vendor?.default_url?, "")))
                .ok_or(NoRoute::NoServer)?;
        let upstream = parse_upstream(url, version).ok_or(NoRoute::BadUrl(source))?;
        check_network(&upstream, &self.environment).map_err(NoRoute::Network)?;
        Ok(Route {
            vendor: vendor.map_or("", |vendor| vendor.name),
            upstream,
            key: key.to_owned(),
            url_variable: vendor.map(|vendor| vendor.url_variable),
        })
    }
}

/// The key that `variables` hold between them.
fn only_key<'a, 'v>(
    environment: &'a Environment,
    variables: impl IntoIterator<Item = &'v str>,
) -> Result<&'a str, NoRoute> {
    let mut keys = variables
        .into_iter()
        .filter_map(|name| environment.get(name))
        .map(str::trim)
        .filter(|key| !key.is_empty());
    let key = keys.next().ok_or(NoRoute::NoKey)?;
    if keys.any(|other| other != key) {
        Err(NoRoute::SeveralKeys)
    } else if key.starts_with(SUBSCRIPTION_TOKEN) {
        Err(NoRoute::OtherLogin(SUBSCRIPTION_TOKEN))
    } else {
        Ok(key)
    }
}
