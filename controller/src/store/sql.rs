//! Statements and rows, in the little that both databases share.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::StoreError;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Value {
    Int(i64),
    Text(String),
    Bytes(Vec<u8>),
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        // PostgreSQL refuses NUL in text. No stored key has one, so a lookup with one just finds nothing.
        Self::Text(text.replace('\0', "\u{fffd}"))
    }
}

impl From<u64> for Value {
    fn from(number: u64) -> Self {
        Self::Int(i64::try_from(number).unwrap_or(i64::MAX))
    }
}

impl From<usize> for Value {
    fn from(number: usize) -> Self {
        (number as u64).into()
    }
}

pub(super) fn json(value: &impl Serialize) -> Value {
    Value::Text(serde_json::to_string(value).expect("rows have only string keys, so they serialise"))
}

/// SQL with `$1`-style parameters. The text is static, so nothing from a user can be in it.
#[derive(Debug)]
pub(crate) struct Statement {
    pub(super) sql: &'static str,
    pub(super) parameters: Vec<Value>,
}

macro_rules! sql {
    ($sql:expr $(, $parameter:expr)* $(,)?) => {
        $crate::store::sql::Statement { sql: $sql, parameters: vec![$($parameter.into()),*] }
    };
}
pub(super) use sql;

pub(super) struct Row(pub(super) Vec<Value>);

pub(super) fn damaged(what: &str) -> StoreError {
    StoreError::Unusable(format!("the database holds {what} that cannot be read; restore it from a backup"))
}

impl Row {
    pub(super) fn number(&self, column: usize) -> Result<u64, StoreError> {
        match self.0.get(column) {
            Some(&Value::Int(number)) => u64::try_from(number).map_err(|_| damaged("a number")),
            _ => Err(damaged("a number")),
        }
    }

    pub(super) fn text(&self, column: usize) -> Result<&str, StoreError> {
        match self.0.get(column) {
            Some(Value::Text(text)) => Ok(text),
            _ => Err(damaged("a text")),
        }
    }

    pub(super) fn bytes(&self, column: usize) -> Result<&[u8], StoreError> {
        match self.0.get(column) {
            Some(Value::Bytes(bytes)) => Ok(bytes),
            _ => Err(damaged("bytes")),
        }
    }

    /// Serde's own message is dropped, since it can quote the row.
    pub(super) fn json<T: DeserializeOwned>(&self, column: usize) -> Result<T, StoreError> {
        serde_json::from_str(self.text(column)?)
            .map_err(|_| damaged(&format!("a row of {}", std::any::type_name::<T>())))
    }
}
