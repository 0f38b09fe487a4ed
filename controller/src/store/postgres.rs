//! PostgreSQL: connections, and leadership by an advisory lock fenced with an epoch.
//!
//! The lock alone is no lease, since a frozen leader would keep it. So the server ends the leader's
//! session when it falls silent, and every transaction checks the epoch under a row lock.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::try_join_all;
use remuda_common::transport::tls;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_util::task::AbortOnDropHandle;

use super::postgres_url::Target;
use super::sql::{Row, Statement, Value, sql};
use super::{Addresses, StoreError, pending_migrations};

/// A server that takes longer is taken to be gone.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

const TRY_LOCK: &str = "SELECT pg_try_advisory_lock(x'72656d756461'::bigint)::int::bigint";
const LEADER_SESSION: &str =
    "SET idle_session_timeout = '5s'; SET idle_in_transaction_session_timeout = '5s';";
/// A leader that froze half-way through sending a statement is not idle, so no timeout ends it.
const END_STUCK_LEADER: &str = "
    SELECT pg_terminate_backend(pid)::int::bigint FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND granted AND datname = current_database() AND usename = current_user
      AND (classid::bigint << 32 | objid::bigint) = x'72656d756461'::bigint
      AND wait_event IN ('ClientRead', 'ClientWrite') AND now() - state_change > interval '6s'";
/// Divides by zero, and so aborts the transaction, once another leader has come.
const FENCE: &str = "SELECT 1 / (epoch = $1)::int::bigint FROM leader FOR SHARE";

/// The server's own message, without its detail, which can quote a row.
pub(super) fn describe(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), std::error::Error::source(error)) {
        (Some(server), _) => server.message().to_owned(),
        (None, Some(cause)) => format!("{error}: {cause}"),
        (None, None) => error.to_string(),
    }
}

impl From<tokio_postgres::Error> for StoreError {
    fn from(error: tokio_postgres::Error) -> Self {
        if tls::is_untrusted(&error) {
            let fix = "check the host's name in --database, and name its CA with `sslrootcert`";
            return Self::Unusable(format!("PostgreSQL cannot be trusted: {}; {fix}", describe(&error)));
        }
        match error.code() {
            Some(&SqlState::DISK_FULL) => Self::Full,
            Some(&SqlState::DIVISION_BY_ZERO) => {
                Self::Unavailable("another controller has taken the lead".into())
            }
            Some(
                &SqlState::INVALID_PASSWORD
                | &SqlState::INVALID_AUTHORIZATION_SPECIFICATION
                | &SqlState::INVALID_CATALOG_NAME
                | &SqlState::INSUFFICIENT_PRIVILEGE,
            ) => Self::Unusable(format!("PostgreSQL refused: {}; check --database", describe(&error))),
            Some(&SqlState::UNDEFINED_OBJECT) => {
                Self::Unusable(format!("PostgreSQL 14 or later is needed: {}", describe(&error)))
            }
            _ => Self::Unavailable(describe(&error)),
        }
    }
}

async fn bounded<T>(
    limit: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    tokio::time::timeout(limit, call)
        .await
        .unwrap_or_else(|_| Err(StoreError::Unavailable("it did not answer".into())))
}

pub(super) struct Connection {
    client: Client,
    prepared: HashMap<&'static str, tokio_postgres::Statement>,
    epoch: u64,
    /// Dropping it closes the socket at once, and with it any lock.
    _socket: AbortOnDropHandle<Result<(), tokio_postgres::Error>>,
}

impl Connection {
    /// Tries each host in turn. A failure that may pass is preferred to a final one, since that host may come back.
    pub(super) async fn open(target: &Target) -> Result<Self, StoreError> {
        let mut failures = Vec::new();
        for host in &target.hosts {
            match Self::open_at(host, target).await {
                Ok(connection) => return Ok(connection),
                Err(failure) => failures.push(failure),
            }
        }
        let mildest = failures.into_iter().min_by_key(StoreError::is_final);
        Err(mildest.unwrap_or_else(|| StoreError::Unusable("the database URL names no host".into())))
    }

    async fn open_at(host: &Config, target: &Target) -> Result<Self, StoreError> {
        // The driver's own limit covers only the TCP handshake. A URL's query may list more hosts.
        let limit = host.get_connect_timeout().copied().unwrap_or(CALL_TIMEOUT);
        let limit = limit.saturating_mul(host.get_hosts().len().max(1) as u32);
        let connect = async { Ok(host.connect(MakeRustlsConnect::new(target.tls.clone())).await?) };
        let (client, socket) = bounded(limit, connect).await?;
        Ok(Self {
            client,
            prepared: HashMap::new(),
            epoch: 0,
            _socket: AbortOnDropHandle::new(tokio::spawn(socket)),
        })
    }

    pub(super) fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    async fn prepare(&mut self, sql: &'static str) -> Result<(), StoreError> {
        if !self.prepared.contains_key(sql) {
            self.prepared.insert(sql, self.client.prepare(sql).await?);
        }
        Ok(())
    }

    /// The statement must have been prepared.
    async fn run(&self, statement: &Statement) -> Result<Vec<Row>, StoreError> {
        let parameters = statement.parameters.iter().map(|value| -> &(dyn ToSql + Sync) {
            match value {
                Value::Int(number) => number,
                Value::Text(text) => text,
                Value::Bytes(bytes) => bytes,
            }
        });
        let rows = self.client.query(&self.prepared[statement.sql], &parameters.collect::<Vec<_>>()).await?;
        let read = |row: &tokio_postgres::Row| {
            let value = |(index, column): (usize, &tokio_postgres::Column)| match *column.type_() {
                Type::TEXT => row.try_get(index).map(Value::Text),
                Type::BYTEA => row.try_get(index).map(Value::Bytes),
                _ => row.try_get(index).map(|number: Option<i64>| Value::Int(number.unwrap_or(0))),
            };
            row.columns().iter().enumerate().map(value).collect::<Result<_, _>>().map(Row)
        };
        Ok(rows.iter().map(read).collect::<Result<_, _>>()?)
    }

    pub(super) async fn query(&mut self, statement: Statement) -> Result<Vec<Row>, StoreError> {
        bounded(CALL_TIMEOUT, async {
            self.prepare(statement.sql).await?;
            self.run(&statement).await
        })
        .await
    }

    async fn number(&mut self, statement: Statement) -> Result<u64, StoreError> {
        self.query(statement).await?.first().map_or(Ok(0), |row| row.number(0))
    }

    async fn execute(&self, script: &str) -> Result<(), StoreError> {
        bounded(CALL_TIMEOUT, async { Ok(self.client.batch_execute(script).await?) }).await
    }

    pub(super) async fn commit(&mut self, statements: Vec<Statement>) -> Result<(), StoreError> {
        let fence = sql!(FENCE, self.epoch);
        if statements.is_empty() {
            return self
                .query(sql!("SELECT 1 / (epoch = $1)::int::bigint FROM leader", self.epoch))
                .await
                .map(drop);
        }
        let committed = bounded(CALL_TIMEOUT, async {
            for statement in statements.iter().chain([&fence]) {
                self.prepare(statement.sql).await?;
            }
            // Requests are sent when first polled, and in this order, so these cost one round trip.
            let work =
                try_join_all([&fence].into_iter().chain(&statements).map(|statement| self.run(statement)));
            futures_util::future::try_join(self.execute("BEGIN"), work).await?;
            self.execute("COMMIT").await
        })
        .await;
        if matches!(committed, Err(StoreError::Full)) {
            self.execute("ROLLBACK").await?;
        }
        committed
    }

    async fn version(&mut self) -> Result<usize, StoreError> {
        let exists =
            self.number(sql!("SELECT (to_regclass('schema_version') IS NOT NULL)::int::bigint")).await? == 1;
        Ok(if exists {
            self.number(sql!("SELECT max(version) FROM schema_version")).await? as usize
        } else {
            0
        })
    }

    /// `None` when this connection now leads; otherwise where the leader is, if it has said yet.
    pub(super) async fn try_to_lead(&mut self, own: &Addresses) -> Result<Option<Addresses>, StoreError> {
        if self.number(sql!(TRY_LOCK)).await? == 0 {
            self.query(sql!(END_STUCK_LEADER)).await?;
            if self.version().await? == 0 {
                return Ok(Some(Addresses::default()));
            }
            let rows = self.query(sql!("SELECT address, http_address FROM leader")).await?;
            let read =
                |row: &Row| Ok(Addresses { grpc: row.text(0)?.to_owned(), http: row.text(1)?.to_owned() });
            return rows.first().map_or(Ok(Addresses::default()), read).map(Some);
        }
        self.execute(LEADER_SESSION).await?;
        for (version, migration) in pending_migrations(self.version().await?)? {
            self.execute(&format!(
                "BEGIN; CREATE TABLE IF NOT EXISTS schema_version (version BIGINT PRIMARY KEY);
                 {migration}; INSERT INTO schema_version VALUES ({version}); COMMIT"
            ))
            .await?;
        }
        let claim = "UPDATE leader SET epoch = epoch + 1, address = $1, http_address = $2 RETURNING epoch";
        self.epoch = self.number(sql!(claim, own.grpc.as_str(), own.http.as_str())).await?;
        Ok(None)
    }
}
