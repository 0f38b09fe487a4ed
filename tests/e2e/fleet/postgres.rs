//! PostgreSQL URLs, as libpq reads them.

use std::net::TcpListener;

use crate::security::{issue, make_ca};
use crate::support::{Fleet, Postgres, Sandbox, loopback_address, wait_until};

fn address_of(postgres: &Postgres) -> &str {
    postgres.url.split(['@', '/']).nth(3).unwrap()
}

fn assert_serves(sandbox: &mut Sandbox, url: &str) {
    let _fleet = Fleet::start(sandbox, &["--database", url]);
    wait_until("a leader", || sandbox.run(&["status"]).code == Some(0));
}

fn controller_on(url: &str) -> [String; 6] {
    ["controller", "--insecure", "--listen", &loopback_address(), "--database", url].map(str::to_owned)
}

#[test]
#[ignore = "needs PostgreSQL"]
fn the_time_limit_is_for_each_host_and_the_password_may_be_in_a_variable() {
    let (mut sandbox, mut postgres) = (Sandbox::new(), Postgres::start(&[]));
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let hosts = format!("{},{},{}", silent.local_addr().unwrap(), loopback_address(), address_of(&postgres));
    assert_serves(&mut sandbox, &format!("postgres://remuda@{hosts}/postgres?connect_timeout=1"));

    postgres.query("ALTER ROLE remuda PASSWORD 'p@ss w'");
    postgres.set_access("host all all 127.0.0.0/8 scram-sha-256");
    sandbox.set_env("PGPASSWORD", "wrong");
    sandbox.run(&controller_on(&postgres.url).each_ref().map(String::as_str)).exits(2).says("password");
    sandbox.set_env("PGPASSWORD", "p@ss w");
    assert_serves(&mut sandbox, &postgres.url);
}

#[test]
#[ignore = "needs PostgreSQL and openssl"]
fn the_systems_roots_need_tls_a_client_certificate_is_shown_and_an_untrusted_server_is_not_retried() {
    let (mut sandbox, mut postgres) = (Sandbox::new(), Postgres::start(&[]));
    let with_roots = format!("{}?sslrootcert=system", postgres.url);
    let plain = sandbox.spawn(&controller_on(&with_roots).each_ref().map(String::as_str));
    wait_until("the refusal", || plain.stderr().contains("server does not support TLS"));
    drop(plain);

    let host = address_of(&postgres).split(':').next().unwrap().to_owned();
    ["ca", "other"].iter().for_each(|ca| make_ca(&sandbox, ca));
    ["server", "client"].iter().for_each(|name| issue(&sandbox, "ca", name, &host));
    for (setting, file) in
        [("ssl_cert_file", "server.pem"), ("ssl_key_file", "server.key"), ("ssl_ca_file", "ca.pem")]
    {
        let copy = postgres.keep_file(&sandbox.path(file));
        postgres.query(&format!("ALTER SYSTEM SET {setting} = '{}'", copy.display()));
    }
    postgres.query("ALTER SYSTEM SET ssl = on");
    postgres.set_access("hostssl all all 127.0.0.0/8 trust clientcert=verify-ca");
    let url = |query: &str| sandbox.expand(&format!("{}?sslmode=verify-full&{query}", postgres.url));
    let refused = |query| sandbox.run(&controller_on(&url(query)).each_ref().map(String::as_str)).exits(2);

    refused("sslrootcert=$SANDBOX/other.pem").says("cannot be trusted");
    refused("sslrootcert=$SANDBOX/ca.pem").says("client certificate");
    let complete = url("sslrootcert=$SANDBOX/ca.pem&sslcert=$SANDBOX/client.pem&sslkey=$SANDBOX/client.key");
    assert_serves(&mut sandbox, &complete);
}
