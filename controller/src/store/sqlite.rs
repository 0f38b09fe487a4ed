//! SQLite: one writer that holds a lock file, and readers beside it.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use remuda_system::files::{create_private_folder, open_private};
use rusqlite::types::ValueRef;
use rusqlite::{ErrorCode, OpenFlags};

use super::sql::{Row, Statement, Value};
use super::{StoreError, pending_migrations};

const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const CACHED_STATEMENTS: usize = 32;
/// Kept in the lock file, so that a database that has been emptied is not taken for a new one.
const HAS_HAD_TABLES: &[u8] = b"The database beside this file has been set up.\n";

pub(super) struct Connection(Arc<Mutex<Open>>);

struct Open {
    connection: rusqlite::Connection,
    /// Dropped after the connection, so that the next leader finds the file closed.
    _lock: Option<File>,
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            Some(ErrorCode::DiskFull) => Self::Full,
            Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt | ErrorCode::ReadOnly) => {
                Self::Unusable(format!("the database cannot be used: {error}"))
            }
            _ => Self::Unavailable(error.to_string()),
        }
    }
}

pub(super) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, StoreError> + Send + 'static,
) -> Result<T, StoreError> {
    tokio::task::spawn_blocking(work)
        .await
        .unwrap_or_else(|_| Err(StoreError::Unavailable("it is shutting down".into())))
}

pub(super) fn open(path: &Path) -> Result<rusqlite::Connection, StoreError> {
    let connection = rusqlite::Connection::open_with_flags(
        path,
        OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX,
    )?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(CACHED_STATEMENTS);
    Ok(connection)
}

pub(super) fn version(connection: &rusqlite::Connection) -> Result<usize, StoreError> {
    Ok(connection.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))? as usize)
}

/// Opens or creates a file that only its owner can read: it holds prompts, and the CA's key.
pub(super) fn private_file(path: &Path) -> Result<File, StoreError> {
    let unusable = |error| StoreError::Unusable(format!("cannot open {}: {error}", path.display()));
    if let Some(folder) = path.parent() {
        create_private_folder(folder).map_err(unusable)?;
    }
    open_private(File::options().create(true).write(true).truncate(false), path).map_err(unusable)
}

fn emptied(path: &Path) -> StoreError {
    StoreError::Unusable(format!(
        "the database {} has lost its content, and finished steps would run again; restore it from a backup, or \
         remove it to start with no runs",
        path.display()
    ))
}

impl Connection {
    pub(super) async fn lead(path: PathBuf) -> Result<Self, StoreError> {
        blocking(move || {
            let lock = private_file(&path.with_added_extension("lock"))?;
            lock.try_lock().map_err(|error| match error {
                TryLockError::WouldBlock => StoreError::InUse(path.clone()),
                TryLockError::Error(error) => error.into(),
            })?;
            // Only when it is missing: closing any descriptor of the file would drop SQLite's locks on it.
            if !path.exists() {
                lock.set_len(0)?;
                private_file(&path)?;
            }
            let has_had_tables = lock.metadata()?.len() > 0;
            // SQLite would delete the log of an empty file, and that may be all that is left.
            if has_had_tables && fs::metadata(&path)?.len() == 0 {
                return Err(emptied(&path));
            }
            let mut connection = open(&path)?;
            // The version comes first, so that a newer database is refused untouched.
            let found = version(&connection)?;
            if has_had_tables && found == 0 {
                return Err(emptied(&path));
            }
            let migrations = pending_migrations(found)?;
            connection.execute_batch(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16777216;",
            )?;
            for (version, migration) in migrations {
                let transaction = connection.transaction()?;
                transaction.execute_batch(migration)?;
                transaction.pragma_update(None, "user_version", version as u32)?;
                transaction.commit()?;
            }
            if !has_had_tables {
                (&lock).write_all(HAS_HAD_TABLES)?;
            }
            Ok(Self(Arc::new(Mutex::new(Open { connection, _lock: Some(lock) }))))
        })
        .await
    }

    pub(super) async fn reader(path: PathBuf) -> Result<Self, StoreError> {
        blocking(move || {
            let connection = open(&path)?;
            connection.execute_batch("PRAGMA query_only = ON; PRAGMA cache_size = -512;")?;
            Ok(Self(Arc::new(Mutex::new(Open { connection, _lock: None }))))
        })
        .await
    }

    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut rusqlite::Connection) -> Result<T, StoreError> + Send + 'static,
    ) -> Result<T, StoreError> {
        let open = self.0.clone();
        blocking(move || work(&mut open.lock().unwrap_or_else(PoisonError::into_inner).connection)).await
    }

    pub(super) async fn query(&self, statement: Statement) -> Result<Vec<Row>, StoreError> {
        self.with(move |connection| {
            let mut prepared = prepare(connection, &statement)?;
            let columns = prepared.column_count();
            let rows = prepared.raw_query().mapped(|row| {
                let value = |column| {
                    Ok(match row.get_ref(column)? {
                        ValueRef::Integer(number) => Value::Int(number),
                        ValueRef::Text(text) => Value::Text(String::from_utf8_lossy(text).into_owned()),
                        ValueRef::Blob(bytes) => Value::Bytes(bytes.to_vec()),
                        ValueRef::Null | ValueRef::Real(_) => Value::Int(0),
                    })
                };
                (0..columns).map(value).collect::<rusqlite::Result<_>>().map(Row)
            });
            Ok(rows.collect::<Result<_, _>>()?)
        })
        .await
    }

    pub(super) async fn commit(&self, statements: Vec<Statement>) -> Result<(), StoreError> {
        if statements.is_empty() {
            return Ok(());
        }
        self.with(move |connection| {
            let transaction = connection.transaction()?;
            for statement in &statements {
                prepare(&transaction, statement)?.raw_execute()?;
            }
            Ok(transaction.commit()?)
        })
        .await
    }
}

/// SQLite reads `$1` as a name and numbers names as they first appear, so statements use them in order.
fn prepare<'c>(
    connection: &'c rusqlite::Connection,
    statement: &Statement,
) -> Result<rusqlite::CachedStatement<'c>, StoreError> {
    let mut prepared = connection.prepare_cached(statement.sql)?;
    for (position, value) in (1..).zip(&statement.parameters) {
        debug_assert_eq!(
            prepared.parameter_name(position),
            Some(format!("${position}").as_str()),
            "{}",
            statement.sql
        );
        match value {
            Value::Int(number) => prepared.raw_bind_parameter(position, number),
            Value::Text(text) => prepared.raw_bind_parameter(position, text),
            Value::Bytes(bytes) => prepared.raw_bind_parameter(position, bytes),
        }?;
    }
    Ok(prepared)
}
