//! The stories of a `prd.json`, and where each says whether it passes.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::{Edit, Kind, Mark, Namer, range_in};

/// A JSON object whose values are still slices of the file.
pub struct Object<'a> {
    pub text: &'a str,
    pub entries: BTreeMap<String, &'a RawValue>,
}

/// Whether a key is `name`, in any letter case and with any separators.
pub fn is_key(key: &str, name: &str) -> bool {
    let letters = key.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase());
    letters.eq(name.chars().map(|c| c.to_ascii_lowercase()))
}

impl<'a> Object<'a> {
    fn read(text: &'a str) -> Option<Self> {
        Some(Self { text, entries: serde_json::from_str(text).ok()? })
    }

    /// The JSON of a key's value.
    pub fn get(&self, name: &str) -> Option<&'a str> {
        let loosely = || self.entries.iter().find(|(key, _)| is_key(key, name)).map(|(_, value)| value);
        self.entries.get(name).or_else(loosely).map(|value| value.get())
    }

    /// The JSON that says whether a story is finished: its `passes`, or a boolean that stands in for that.
    pub fn flag(&self) -> Option<&'a str> {
        let others = ["done", "complete", "completed"].into_iter().filter_map(|name| self.get(name));
        self.get("passes").into_iter().chain(others.filter(|json| ["true", "false"].contains(json))).next()
    }

    /// A string or a number as text, unless it is blank.
    pub fn scalar(&self, name: &str) -> Option<String> {
        let json = self.get(name)?;
        let text = match serde_json::from_str(json).ok()? {
            serde_json::Value::String(text) => text.trim().to_owned(),
            serde_json::Value::Number(_) => json.to_owned(),
            _ => return None,
        };
        Some(text).filter(|text| !text.is_empty())
    }
}

pub struct Stories<'a> {
    pub project: Object<'a>,
    pub stories: Vec<(Mark, Object<'a>)>,
}

#[derive(Debug)]
pub enum Unreadable<'a> {
    NotJson(serde_json::Error),
    NoStories,
    /// This entry of the list is not an object.
    NotAStory(&'a str),
}

/// What the list of stories may be called.
pub const LIST_KEYS: [&str; 4] = ["userStories", "stories", "tasks", "features"];

pub fn read(text: &str) -> Result<Stories<'_>, Unreadable<'_>> {
    let whole: &RawValue =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(Unreadable::NotJson)?;
    let (project, list) = match Object::read(whole.get()) {
        Some(project) => {
            let list = LIST_KEYS.iter().find_map(|key| project.get(key)).ok_or(Unreadable::NoStories)?;
            (project, list)
        }
        // The file may be the list alone.
        None => (Object { text: whole.get(), entries: BTreeMap::new() }, whole.get()),
    };
    let list: Vec<&RawValue> = serde_json::from_str(list).map_err(|_| Unreadable::NoStories)?;
    let mut namer = Namer::new(Kind::Story);
    let mut stories = Vec::new();
    for entry in list {
        let story = Object::read(entry.get()).ok_or(Unreadable::NotAStory(entry.get()))?;
        let name = ["id", "title", "name", "description"]
            .iter()
            .find_map(|key| story.scalar(key))
            .unwrap_or_default();
        stories.push((namer.next(&name), story));
    }
    Ok(Stories { project, stories })
}

pub(super) fn edits(text: &str) -> Vec<Edit> {
    let edit = |(mark, story): (Mark, Object<'_>)| match story.flag() {
        Some(value) => Edit { mark, range: range_in(text, value), replacement: "true".to_owned() },
        None => {
            // The new key goes first, laid out as the one after it is.
            let inside = &story.text[1..];
            let space = &inside[..inside.len() - inside.trim_start().len()];
            let comma = if story.entries.is_empty() { "" } else { "," };
            let replacement = format!("{space}\"passes\": true{comma}");
            Edit { mark, range: range_in(text, &inside[..0]), replacement }
        }
    };
    read(text).map(|found| found.stories.into_iter().map(edit).collect()).unwrap_or_default()
}
