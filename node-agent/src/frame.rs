//! A JSON object whose values are decoded only when asked for.
//!
//! The whole line is validated, but a value of an unexpected type reads as absent instead of
//! spoiling the frame, and a large tool result is never copied.

use std::borrow::Cow;
use std::fmt;

use jiff::Timestamp;
use remuda_common::money::Usd;
use serde::Deserializer;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

/// Keys kept of one object, so that a line of tiny keys cannot swell in memory.
const MAX_KEYS: usize = 256;
/// Kept wherever they stand, since they can make a frame a failure.
const VITAL_KEYS: [&str; 4] = ["type", "error", "message", "is_error"];

#[derive(Default)]
pub(crate) struct Frame<'a> {
    source: &'a str,
    fields: Vec<(Cow<'a, str>, &'a RawValue)>,
}

impl<'a> Frame<'a> {
    pub(crate) fn parse(source: &'a str) -> Option<Self> {
        let mut deserializer = serde_json::Deserializer::from_str(source);
        let fields = deserializer.deserialize_map(Fields).ok()?;
        deserializer.end().ok()?;
        Some(Self { source, fields })
    }

    pub(crate) fn source(&self) -> &'a str {
        self.source
    }

    pub(crate) fn is_repeated(&self, key: &str) -> bool {
        self.fields.iter().filter(|(name, _)| name == key).count() > 1
    }

    /// The value as it was written. `null` is absent.
    pub(crate) fn raw(&self, key: &str) -> Option<&'a str> {
        let (_, value) = self.fields.iter().rfind(|(name, _)| name == key)?;
        Some(value.get()).filter(|&value| value != "null")
    }

    /// The value that a JSON pointer leads to.
    pub(crate) fn pointer(&self, pointer: &str) -> Option<&'a str> {
        pointer.split('/').skip(1).try_fold(self.source, |value, segment| match segment.parse::<usize>() {
            Ok(wanted) if value.starts_with('[') => {
                let mut index = 0;
                let mut found = None;
                elements(value, |element| {
                    found = found.or((index == wanted).then_some(element));
                    index += 1;
                });
                found
            }
            _ => Frame::parse(value)?.raw(&segment.replace("~1", "/").replace("~0", "~")),
        })
    }

    pub(crate) fn text(&self, key: &str) -> Option<Cow<'a, str>> {
        decode(self.raw(key)?)
    }

    /// A string to match on: empty when absent.
    pub(crate) fn word(&self, key: &str) -> Cow<'a, str> {
        self.text(key).unwrap_or_default()
    }

    pub(crate) fn flag(&self, key: &str) -> Option<bool> {
        self.raw(key)?.parse().ok()
    }

    /// `None` for anything negative, infinite or not a number.
    pub(crate) fn number(&self, key: &str) -> Option<u64> {
        whole_number(self.raw(key)?)
    }

    pub(crate) fn count(&self, key: &str) -> u64 {
        self.number(key).unwrap_or(0)
    }

    pub(crate) fn dollars(&self, key: &str) -> Option<Usd> {
        Usd::from_dollars(self.raw(key)?.parse().ok()?).ok()
    }

    /// Whether a record was written at or after `start`. With no start, every record was.
    pub(crate) fn is_since(&self, start: Option<Timestamp>) -> bool {
        start.is_none_or(|start| {
            self.word("timestamp").parse::<Timestamp>().map_or(true, |time| time >= start)
        })
    }

    /// Empty when absent or not an object.
    pub(crate) fn object(&self, key: &str) -> Self {
        self.raw(key).and_then(Self::parse).unwrap_or_default()
    }

    /// Each key and its value as it was written, in order.
    pub(crate) fn members(&self) -> impl Iterator<Item = (&str, &'a str)> {
        self.fields.iter().map(|(key, value)| (key.as_ref(), value.get()))
    }

    /// The members that are objects, with their keys.
    pub(crate) fn objects(&self) -> impl Iterator<Item = (&str, Self)> {
        self.members().filter_map(|(key, value)| Some((key, Self::parse(value)?)))
    }

    pub(crate) fn first_key(&self) -> Option<&str> {
        self.fields.first().map(|(key, _)| key.as_ref())
    }

    /// Visits the objects in an array.
    pub(crate) fn each(&self, key: &str, mut visit: impl FnMut(Self)) {
        elements(self.raw(key).unwrap_or_default(), |element| {
            Self::parse(element).into_iter().for_each(&mut visit)
        });
    }

    /// A message's `content`: a string, or the text blocks of an array.
    pub(crate) fn content(&self) -> String {
        let mut text = self.word("content").into_owned();
        self.each("content", |block| {
            if matches!(&*block.word("type"), "text" | "") {
                text.push_str(&block.word("text"));
            }
        });
        text
    }
}

pub(crate) fn decode(raw: &str) -> Option<Cow<'_, str>> {
    raw.starts_with('"').then(|| Text.deserialize(&mut serde_json::Deserializer::from_str(raw)).ok())?
}

pub(crate) fn whole_number(raw: &str) -> Option<u64> {
    let from_float = || raw.parse().ok().filter(|number: &f64| (0.0..1e18).contains(number));
    raw.parse().ok().or_else(|| from_float().map(|number| number.ceil() as u64))
}

/// Visits the values in an array, as they were written.
pub(crate) fn elements<'a>(array: &'a str, visit: impl FnMut(&'a str)) {
    if array.starts_with('[') {
        // It was validated with its frame.
        let _ = serde_json::Deserializer::from_str(array).deserialize_seq(Elements(visit));
    }
}

struct Fields;

impl<'a> Visitor<'a> for Fields {
    type Value = Vec<(Cow<'a, str>, &'a RawValue)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut fields: Self::Value = Vec::with_capacity(8);
        while let Some(key) = map.next_key_seed(Text)? {
            let is_vital =
                || VITAL_KEYS.contains(&&*key) && fields.iter().filter(|field| field.0 == key).count() < 2;
            if fields.len() < MAX_KEYS || is_vital() {
                fields.push((key, map.next_value()?));
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(fields)
    }
}

struct Elements<F>(F);

impl<'a, F: FnMut(&'a str)> Visitor<'a> for Elements<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_seq<S: SeqAccess<'a>>(mut self, mut elements: S) -> Result<(), S::Error> {
        while let Some(element) = elements.next_element::<&RawValue>()? {
            (self.0)(element.get());
        }
        Ok(())
    }
}

/// Reads a string as bytes, since JavaScript can write half a surrogate pair.
struct Text;

impl<'a> DeserializeSeed<'a> for Text {
    type Value = Cow<'a, str>;

    fn deserialize<D: Deserializer<'a>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_bytes(self)
    }
}

impl<'a> Visitor<'a> for Text {
    type Value = Cow<'a, str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string")
    }

    fn visit_borrowed_bytes<E: de::Error>(self, bytes: &'a [u8]) -> Result<Self::Value, E> {
        Ok(String::from_utf8_lossy(bytes))
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Self::Value, E> {
        Ok(String::from_utf8_lossy(bytes).into_owned().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_values_spoil_nothing_else() {
        let frame = Frame::parse(r#"{"t\u0079pe":"a\ud83d","n":-1,"m":1e999,"o":[1,{"a/b":2.0}]}"#).unwrap();
        assert!(frame.word("type").starts_with("a\u{fffd}"));
        assert_eq!(
            (frame.number("n"), frame.number("m"), frame.dollars("m"), frame.text("o")),
            (None, None, None, None)
        );
        assert_eq!(frame.pointer("/o/1/a~1b").and_then(whole_number), Some(2));
    }

    #[test]
    fn a_flood_of_keys_is_not_kept_and_hides_no_type() {
        let line = format!(r#"{{{}"type":"a"{}}}"#, r#""k":1,"#.repeat(5000), r#","type":"b""#.repeat(5000));
        let frame = Frame::parse(&line).unwrap();
        assert!(frame.is_repeated("type") && frame.fields.len() == MAX_KEYS + 2);
    }
}
