//! The store: SQLite or PostgreSQL, behind the same statements.

mod backup;
mod blobs;
mod expiry;
mod postgres;
mod postgres_url;
mod read;
mod sql;
mod sqlite;
#[cfg(test)]
mod tests;
mod write;

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, io};

use remuda_system::paths::RealPath;
use tokio::sync::Mutex;

pub use self::backup::BackupSummary;
pub(crate) use self::read::{RunFilter, RunSummary};
use self::sql::Row;
pub(crate) use self::sql::Statement;
pub(crate) use self::write::{Kind, put_record, statements_for};

/// Each takes the schema one version further. Add to the end, and never edit one that is released.
const MIGRATIONS: [&str; 1] = [include_str!("migrations/1.sql")];
const READERS: usize = 4;

/// Where a controller keeps its state.
#[derive(Clone)]
pub struct Database(Location);

#[derive(Clone)]
enum Location {
    Sqlite(PathBuf),
    Postgres(Arc<postgres_url::Target>),
}

impl Database {
    pub fn sqlite(path: impl Into<PathBuf>) -> Self {
        Self(Location::Sqlite(path.into()))
    }

    /// Copies a SQLite store and its blobs, even while a controller uses them, into a new folder that
    /// can serve as a state directory.
    pub fn back_up(&self, folder: &Path) -> Result<(), StoreError> {
        self.back_up_and_summarize(folder).map(drop)
    }

    #[doc(hidden)]
    pub fn back_up_and_summarize(&self, folder: &Path) -> Result<BackupSummary, StoreError> {
        match &self.0 {
            Location::Sqlite(path) => backup::back_up(path, folder),
            Location::Postgres(_) => {
                Err(StoreError::Unusable("back up PostgreSQL with pg_dump; it holds the blobs too".into()))
            }
        }
    }

    /// Where a SQLite store is, once it has been opened.
    pub(crate) fn file(&self) -> Option<PathBuf> {
        match &self.0 {
            Location::Sqlite(path) => path.real_path().ok(),
            Location::Postgres(_) => None,
        }
    }

    /// The name of the SQLite file in a state directory.
    pub const FILE_NAME: &str = "remuda.db";
}

impl FromStr for Database {
    type Err = StoreError;

    /// Takes `postgres://...`, `sqlite://PATH` or a path.
    fn from_str(url: &str) -> Result<Self, StoreError> {
        match url.split_once("://") {
            Some(("postgres" | "postgresql", _)) => {
                Ok(Self(Location::Postgres(Arc::new(postgres_url::Target::parse(url)?))))
            }
            Some(("sqlite", path)) => Ok(Self::sqlite(path)),
            Some((scheme, _)) => Err(StoreError::Unusable(format!(
                "`{scheme}` is not a kind of database; use postgres://... or a SQLite file's path"
            ))),
            None => Ok(Self::sqlite(url.strip_prefix("sqlite:").unwrap_or(url))),
        }
    }
}

impl fmt::Debug for Database {
    /// Never the URL, which may hold a password.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Location::Sqlite(path) => write!(f, "{}", path.display()),
            Location::Postgres(_) => f.write_str("PostgreSQL"),
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the controller's disk is full; free some space, and it goes on by itself")]
    Full,
    #[error("the database has format {found}, and this release reads up to {known}; upgrade Remuda")]
    Newer { found: usize, known: usize },
    #[error("another controller is using {}; stop it, or use PostgreSQL for several", .0.display())]
    InUse(PathBuf),
    /// Trying again cannot help.
    #[error("{0}")]
    Unusable(String),
    #[error("the database is not available: {0}")]
    Unavailable(String),
}

impl StoreError {
    pub(crate) fn is_final(&self) -> bool {
        !matches!(self, Self::Full | Self::Unavailable(_))
    }
}

impl From<io::Error> for StoreError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::Full,
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

/// The migrations that a database of this version still needs, each with the version that it makes.
fn pending_migrations(found: usize) -> Result<impl Iterator<Item = (usize, &'static str)>, StoreError> {
    let pending = MIGRATIONS.get(found..).ok_or(StoreError::Newer { found, known: MIGRATIONS.len() })?;
    Ok((found + 1..).zip(pending.iter().copied()))
}

enum Connection {
    Sqlite(sqlite::Connection),
    Postgres(Box<postgres::Connection>),
}

impl Connection {
    async fn query(&mut self, statement: Statement) -> Result<Vec<Row>, StoreError> {
        match self {
            Self::Sqlite(connection) => connection.query(statement).await,
            Self::Postgres(connection) => connection.query(statement).await,
        }
    }
}

/// Reads committed rows and keeps blobs. Only a [`Writer`] changes anything else.
pub(crate) struct Store {
    location: Location,
    readers: [Mutex<Option<Connection>>; READERS],
    next_reader: AtomicUsize,
}

/// Where a leader's standbys send their callers.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Addresses {
    pub grpc: String,
    pub http: String,
}

pub(crate) enum Election {
    Won(Writer),
    Lost(Addresses),
}

impl Election {
    pub(crate) fn writer(self) -> Option<Writer> {
        match self {
            Self::Won(writer) => Some(writer),
            Self::Lost(_) => None,
        }
    }
}

/// The leader's one connection for writing. It never reconnects, so a leader that loses it stops leading.
pub(crate) struct Writer(Connection);

impl Store {
    pub(crate) fn new(database: Database) -> Self {
        Self { location: database.0, readers: Default::default(), next_reader: AtomicUsize::new(0) }
    }

    /// Whether other controllers may share it.
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.location, Location::Postgres(_))
    }

    /// Takes the lead if nobody has it, and brings the schema up to date.
    pub(crate) async fn elect(&self, own: &Addresses) -> Result<Election, StoreError> {
        match &self.location {
            Location::Sqlite(path) => {
                Ok(Election::Won(Writer(Connection::Sqlite(sqlite::Connection::lead(path.clone()).await?))))
            }
            Location::Postgres(target) => {
                let mut candidate = self.readers[0].lock().await;
                let mut connection = match candidate.take() {
                    Some(Connection::Postgres(connection)) => connection,
                    _ => Box::new(postgres::Connection::open(target).await?),
                };
                Ok(match connection.try_to_lead(own).await? {
                    None => Election::Won(Writer(Connection::Postgres(connection))),
                    Some(leader) => {
                        *candidate = Some(Connection::Postgres(connection));
                        Election::Lost(leader)
                    }
                })
            }
        }
    }

    async fn query(&self, statement: Statement) -> Result<Vec<Row>, StoreError> {
        let mut reader = match self.readers.iter().find_map(|reader| reader.try_lock().ok()) {
            Some(idle) => idle,
            None => self.readers[self.next_reader.fetch_add(1, Ordering::Relaxed) % READERS].lock().await,
        };
        // Taken out meanwhile, so that one which fails or is abandoned half-way is not used again.
        let mut connection = match (reader.take(), &self.location) {
            (Some(Connection::Postgres(connection)), _) if !connection.is_closed() => {
                Connection::Postgres(connection)
            }
            (Some(Connection::Sqlite(connection)), _) => Connection::Sqlite(connection),
            (_, Location::Sqlite(path)) => {
                Connection::Sqlite(sqlite::Connection::reader(path.clone()).await?)
            }
            (_, Location::Postgres(target)) => {
                Connection::Postgres(Box::new(postgres::Connection::open(target).await?))
            }
        };
        let rows = connection.query(statement).await?;
        *reader = Some(connection);
        Ok(rows)
    }
}

impl Writer {
    /// One transaction, which fails unless this controller still leads. An empty one asks only that.
    pub(crate) async fn commit(&mut self, statements: Vec<Statement>) -> Result<(), StoreError> {
        match &mut self.0 {
            Connection::Sqlite(connection) => connection.commit(statements).await,
            Connection::Postgres(connection) => connection.commit(statements).await,
        }
    }

    /// Writes and removes a sizeable row, to learn whether a full disk has room again.
    pub(crate) async fn probe(&mut self) -> Result<(), StoreError> {
        const PROBE_BYTES: usize = 256 * 1024;
        let filler: String = std::iter::repeat_with(fastrand::alphanumeric).take(PROBE_BYTES).collect();
        self.commit(vec![put_record(Kind::Probe, &(), Some(&filler))]).await?;
        self.commit(vec![put_record(Kind::Probe, &(), None::<&()>)]).await
    }
}
