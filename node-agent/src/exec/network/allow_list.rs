//! Deciding where a sandbox may connect.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use remuda_common::hosts::{Host, HostRule, Pattern};

#[derive(Clone, Default)]
pub(crate) struct AllowList {
    /// These can admit a private address too, by naming its host or the address outright.
    pub(crate) operators: Vec<HostRule>,
    /// These admit public addresses only.
    pub(crate) others: Vec<HostRule>,
}

impl AllowList {
    /// Asked before a name is looked up, since a lookup would itself carry the name out.
    pub(super) fn admits_host(&self, host: &Host, port: u16) -> bool {
        self.operators.iter().chain(&self.others).any(|rule| rule.matches(host, port))
    }

    /// Whether `host`, which is admitted, may be reached at `address`.
    pub(super) fn admits_address(&self, host: &Host, address: SocketAddr) -> bool {
        let ip = address.ip().to_canonical();
        let is_listed = |host: &Host| {
            self.operators.iter().any(|rule| rule.is_explicit() && rule.matches(host, address.port()))
        };
        is_public(ip) || is_listed(host) || is_listed(&Host::Address(ip))
    }

    pub(super) fn lists_every_port_of(&self, host: &Host) -> bool {
        self.operators.iter().any(|rule| rule.is_explicit() && rule.port.is_none() && rule.matches(host, 0))
    }

    /// The ports of the host's own loopback that the operator has listed one by one.
    pub(super) fn loopback_addresses(&self) -> Vec<SocketAddr> {
        let address = |rule: &HostRule| {
            let ip = match &rule.pattern {
                Pattern::Exactly(Host::Name(name)) if name == "localhost" => Ipv4Addr::LOCALHOST.into(),
                Pattern::Exactly(Host::Address(ip)) if ip.is_loopback() => *ip,
                _ => return None,
            };
            Some(SocketAddr::new(ip, rule.port?))
        };
        self.operators.iter().filter_map(address).collect()
    }
}

/// The ranges are those of IANA's registries of special-purpose addresses.
fn is_public(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => !matches!(
            ip.octets(),
            [0 | 10 | 127 | 224.., ..]
                | [100, 64..=127, ..]
                | [169, 254, ..]
                | [172, 16..=31, ..]
                | [192, 0, 0, _]
                | [192, 168, ..]
                | [198, 18..=19, ..]
        ),
        IpAddr::V6(ip) => match ip.segments() {
            // NAT64 and 6to4 lead to the IPv4 address that they hold.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
            }
            [first, ..] => (0x2000..0x4000).contains(&first),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(operators: &str, others: &str, host: &str, ip: &str) -> bool {
        let rules = |list: &str| list.split_whitespace().map(|rule| rule.parse().unwrap()).collect();
        let list = AllowList { operators: rules(operators), others: rules(others) };
        let host = host.parse().unwrap();
        list.admits_host(&host, 443) && list.admits_address(&host, SocketAddr::new(ip.parse().unwrap(), 443))
    }

    #[test]
    fn a_private_address_needs_the_operator_to_name_it_or_its_host() {
        let private = "127.0.0.1 0.0.0.0 10.1.2.3 172.31.0.1 192.168.1.1 169.254.1.1 100.64.0.1 224.0.0.1 :: ::1 \
            fe80::1 fd00::1 ::ffff:10.0.0.1 64:ff9b::a00:1 2002:a00:1::";
        for ip in private.split_whitespace() {
            assert!(!admits("* *.example.com", "", "a.example.com", ip), "{ip}");
            assert!(!admits("", &format!("a.example.com {ip}"), "a.example.com", ip), "{ip}");
            assert!(!admits("* a.example.com:80", "", "a.example.com", ip), "{ip}");
            assert!(admits("a.example.com", "", "a.example.com", ip), "{ip}");
            assert!(admits(ip, "*.example.com", "a.example.com", ip), "{ip}");
        }
        assert!(admits("*.example.com 10.0.0.0/8", "", "a.example.com", "10.1.2.3"));
    }

    #[test]
    fn a_public_address_needs_only_its_host_to_be_listed() {
        for ip in ["203.0.113.7", "172.32.0.1", "2001:db8::1", "64:ff9b::cb00:7107"] {
            assert!(admits("", "*.example.com", "a.example.com", ip), "{ip}");
            assert!(!admits(ip, "example.com", "a.example.com", ip), "{ip}");
        }
    }
}
