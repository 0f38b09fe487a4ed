//! The model gateway: a turn's only way to its vendor, which decides on each request before it is billed.
//!
//! A turn gets a loopback URL and a token in place of its API key. [`server`] takes its calls, [`exchange`]
//! sees one through to the end of its reply, [`account`] applies the spend rule, and [`upstream`] talks to the
//! vendor. No request or reply is ever logged.

mod account;
mod errors;
mod exchange;
mod route;
mod server;
#[cfg(test)]
mod tests;
mod upstream;

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use remuda_common::usage::Cap;
use remuda_common::variables::names_a_credential;
use tokio::net::TcpListener;
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use self::account::TurnAccount;
pub(crate) use self::account::{AccountLink, Statement, Status};
pub(crate) use self::route::{Route, parse_upstream};
use self::upstream::Upstream;
pub(crate) use self::upstream::check_network;
use crate::dialect::{GatewayAccess, GatewayUrl};
use crate::exec::{self, Environment};
use crate::random::random_token;
use crate::spend::Tariff;

/// The gateway of one turn. Dropping it closes its ports and cuts off whatever is in flight.
pub(crate) struct Gateway {
    shared: Arc<Shared>,
    access: GatewayAccess,
    routes: Vec<Route>,
    addresses: Vec<SocketAddr>,
    _close_on_drop: DropGuard,
}

/// What the tasks of one gateway have in common.
struct Shared {
    token: String,
    account: TurnAccount,
    /// Limits the memory that the turn's requests take, and so their number.
    body_room: Arc<Semaphore>,
    connection_room: Arc<Semaphore>,
    exchanges: TaskTracker,
    /// The turn has ended, so no more calls are taken.
    closed: CancellationToken,
    /// No more of any reply is read. This closes the gateway too.
    cut_off: CancellationToken,
}

impl Gateway {
    /// Listens on one port for each route. `environment` is the turn's, and says how to reach the network.
    pub(crate) async fn open(
        routes: Vec<Route>,
        environment: &Environment,
        tariff: Tariff,
        allowance: Cap,
        link: AccountLink,
    ) -> io::Result<Self> {
        exec::hide_own_memory()?;
        let cut_off = CancellationToken::new();
        let close_on_drop = cut_off.clone().drop_guard();
        let shared = Arc::new(Shared {
            token: format!("remuda-turn-{}", random_token()?),
            account: TurnAccount::new(tariff, allowance, link),
            body_room: Arc::new(Semaphore::new(server::BUFFERED_BYTES)),
            connection_room: Arc::new(Semaphore::new(server::MAX_CONNECTIONS)),
            exchanges: TaskTracker::new(),
            closed: cut_off.child_token(),
            cut_off,
        });
        let mut urls = Vec::new();
        let mut addresses = Vec::new();
        for route in &routes {
            let upstream = Upstream::new(route.clone(), environment)?;
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
            let address = listener.local_addr()?;
            addresses.push(address);
            urls.push(GatewayUrl { vendor: route.vendor, url: format!("http://{address}") });
            let serve = server::serve(listener, shared.clone(), Arc::new(upstream));
            tokio::spawn(shared.closed.clone().run_until_cancelled_owned(serve.in_current_span()));
        }
        let follower = shared.clone();
        let follow = async move { follower.account.follow_clock_and_controller().await };
        tokio::spawn(shared.closed.clone().run_until_cancelled_owned(follow));
        let access = GatewayAccess { token: shared.token.clone(), urls, is_capped: allowance.is_set() };
        Ok(Self { shared, access, routes, addresses, _close_on_drop: close_on_drop })
    }

    pub(crate) fn access(&self) -> &GatewayAccess {
        &self.access
    }

    pub(crate) fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    pub(crate) fn status(&self) -> watch::Receiver<Status> {
        self.shared.account.status()
    }

    /// Puts the token in place of each key, and the gateway in place of each vendor. A tool of the turn that
    /// calls the vendor with these variables then passes through the gateway too.
    pub(crate) fn redirect(&self, environment: &mut Environment) {
        for (route, GatewayUrl { url, .. }) in self.routes.iter().zip(&self.access.urls) {
            let token = &self.access.token;
            let is_key = |name: &str, value: &str| names_a_credential(name) && value.trim() == route.key;
            let keys = environment.filter(is_key);
            environment.extend(keys.names().map(|name| (name, token)));
            let quoting = environment.filter(|_, value| value.contains(&route.key));
            environment.extend(
                quoting
                    .iter()
                    .map(|(name, value)| (name, route.hide_key_in(&value.to_string_lossy(), token))),
            );
            environment.extend(route.url_variable.map(|name| (name, url)));
        }
        let exempt = environment.get("no_proxy").or(environment.get("NO_PROXY"));
        let exempt = match exempt {
            Some("*") => "*".to_owned(),
            Some(hosts) => format!("{hosts},{}", Ipv4Addr::LOCALHOST),
            None => Ipv4Addr::LOCALHOST.to_string(),
        };
        environment.extend([("no_proxy", &exempt), ("NO_PROXY", &exempt)]);
    }

    /// Takes no more calls, and gives the replies that are still coming `patience` to end. The vendor bills them
    /// whether or not they are read, and only their ends say how much.
    pub(crate) async fn close(self, patience: Duration) -> Statement {
        let Shared { closed, cut_off, exchanges, account, .. } = &*self.shared;
        closed.cancel();
        exchanges.close();
        if tokio::time::timeout(patience, exchanges.wait()).await.is_err() {
            cut_off.cancel();
            exchanges.wait().await;
        }
        account.statement()
    }
}
