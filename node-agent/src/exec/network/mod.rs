//! The ways out of a sandbox, which has no network but a loopback of its own.
//!
//! The node listens on that loopback. One address is a [`proxy`] that admits the hosts of an [`AllowList`]. Each of
//! the others is joined to the same address on the host's loopback, such as the turn's gateway.

mod allow_list;
mod proxy;
mod refusals;

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use remuda_common::hosts::Host;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use self::allow_list::AllowList;
pub(crate) use self::refusals::Refusals;
use super::Environment;

/// Its port is above those that Linux hands out, and is not one that a project's tests are likely to want.
const PROXY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 61128);
/// For each address. Further connections wait in the kernel.
const MAX_CONNECTIONS: usize = 128;
/// After a failure to accept, such as for want of file descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub(crate) struct Network {
    pub(crate) allowed: AllowList,
    /// Addresses on the host's loopback that the sandbox has too, besides those in `allowed`.
    pub(crate) shared: Vec<SocketAddr>,
    /// The operator's variables, which may name a proxy that the node itself must go through.
    pub(crate) environment: Environment,
    pub(crate) refusals: Refusals,
}

impl Network {
    /// Where the node is to listen inside the sandbox.
    pub(super) fn addresses(&self) -> Vec<SocketAddr> {
        let mut addresses = [vec![PROXY], self.shared.clone(), self.allowed.loopback_addresses()].concat();
        addresses.sort();
        addresses.dedup();
        addresses
    }

    /// Where on the host a connection to `address` goes. A server on `localhost` may listen on IPv6 alone.
    fn places_on_host(&self, address: SocketAddr) -> Vec<SocketAddr> {
        let localhost = Host::Name("localhost".to_owned());
        let twin = SocketAddr::from((Ipv6Addr::LOCALHOST, address.port()));
        let has_twin = address.ip() == Ipv4Addr::LOCALHOST && self.allowed.admits_address(&localhost, twin);
        [address].into_iter().chain(has_twin.then_some(twin)).collect()
    }

    /// The variables that send a sandbox's programs to the proxy, except for their own loopback.
    pub(super) fn variables(&self) -> Vec<(String, String)> {
        let url = format!("http://{PROXY}");
        let is_own = |name: &&str| !name.parse().is_ok_and(|host| self.allowed.lists_every_port_of(&host));
        let own: Vec<_> = ["localhost", "127.0.0.1", "::1", "0.0.0.0"].into_iter().filter(is_own).collect();
        let own = own.join(",");
        let proxies = [("HTTP_PROXY", &url), ("HTTPS_PROXY", &url), ("ALL_PROXY", &url), ("NO_PROXY", &own)];
        let both_cases = |(name, value): (&str, &String)| {
            [(name.to_owned(), value.clone()), (name.to_lowercase(), value.clone())]
        };
        // Node's `fetch` ignores the others without this one.
        proxies.into_iter().flat_map(both_cases).chain([("NODE_USE_ENV_PROXY".into(), "1".into())]).collect()
    }

    /// Serves `listeners`, which are bound to [`Self::addresses`], until the result is dropped.
    pub(super) fn serve(self, listeners: Vec<std::net::TcpListener>) -> io::Result<JoinSet<()>> {
        let network = Arc::new(self);
        let mut servers = JoinSet::new();
        for listener in listeners {
            listener.set_nonblocking(true)?;
            let address = listener.local_addr()?;
            servers.spawn(accept(TcpListener::from_std(listener)?, address, network.clone()));
        }
        Ok(servers)
    }
}

async fn accept(listener: TcpListener, address: SocketAddr, network: Arc<Network>) {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        if address == PROXY {
            connections.spawn(proxy::serve(stream, network.clone()));
        } else {
            connections.spawn(join_to_host(stream, network.places_on_host(address)));
        }
    }
}

/// A broken connection is the client's to report.
async fn join_to_host(mut inside: TcpStream, addresses: Vec<SocketAddr>) {
    if let Ok(mut outside) = TcpStream::connect(&*addresses).await {
        let _ = outside.set_nodelay(true);
        let _ = tokio::io::copy_bidirectional(&mut inside, &mut outside).await;
    }
}
