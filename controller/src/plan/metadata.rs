//! A step's `ralph-task` block: one JSON object, with keys in any letter case.

use std::collections::BTreeMap;
use std::fmt;

use remuda_common::limits;
use remuda_common::money::Usd;
use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::graph::Links;
use super::warnings::Warnings;
use super::{Input, PlanError, PlanStep, REQUIREMENTS, one_line};

const KEYS: &[&str] = &[
    "id",
    "after",
    "team",
    "providers",
    "binding",
    "requires",
    "differentFrom",
    "inputs",
    "outputs",
    "labels",
    "budget_usd",
];
const BINDING_KEYS: &[&str] =
    &["provider", "mode", "alias", "model", "effort", "calibration", "fixture", "repetitions"];
/// Entries in any list that travels with each assignment of the step.
const MAX_ENTRIES: usize = 256;
const MAX_PATH_BYTES: usize = 4096;

/// Sets the fields of `step` from the block that opens on `line`.
pub(super) fn apply(
    json: &str,
    line: u32,
    step: &mut PlanStep,
    warnings: &mut Warnings,
) -> Result<Links, PlanError> {
    let entries: Entries = serde_json::from_str(json).map_err(|error| {
        let cause = error.to_string();
        let cause = one_line(cause.rsplit_once(" at line ").map_or(&cause, |(cause, _)| cause));
        let within = u32::try_from(error.line().min(json.lines().count())).unwrap_or(0);
        let fix = r#"write one object, such as {"id": "a", "after": []}"#;
        PlanError::at(line + within, format!("the `ralph-task` block is not valid ({cause}); {fix}"))
    })?;
    read(entries, line, step, warnings)
        .map_err(|cause| PlanError::at(line, format!("in the `ralph-task` block, {cause}")))
}

fn read(entries: Entries, line: u32, step: &mut PlanStep, warnings: &mut Warnings) -> Result<Links, String> {
    let block = Object::new(entries, KEYS)?;
    step.id = block.get("id", "a string")?.ok_or("`id` is missing; give the step one")?;
    let after: Option<Vec<String>> = block.get("after", "a list of ids")?;
    let different_from: Vec<String> = block.get("differentFrom", "a list of ids")?.unwrap_or_default();
    std::iter::once(&step.id)
        .chain(after.iter().flatten())
        .chain(&different_from)
        .try_for_each(|id| check_id(id))?;
    // It has no effect, but must be well formed.
    block.get::<String>("team", "a string")?;

    step.providers = block.list("providers", "a list of names")?;
    step.requires = block.list("requires", "a list of names")?;
    step.providers.iter().chain(&step.requires).try_for_each(|name| check_name(name))?;
    for unknown in step.requires.iter().filter(|name| !REQUIREMENTS.contains(&name.as_str())) {
        let known = REQUIREMENTS.join(", ");
        warnings.add(
            line,
            format!("no provider has `{unknown}`, so this step cannot run; `requires` takes {known}"),
        );
    }
    if let Some(binding) = block.get("binding", "an object")? {
        step.provider_type = read_binding(binding, line, warnings)?;
    }
    let objects = |key| block.list::<Entries>(key, "a list of objects").map(Vec::into_iter);
    step.inputs = objects("inputs")?.map(read_input).collect::<Result<_, _>>()?;
    step.outputs = objects("outputs")?.map(read_output).collect::<Result<_, _>>()?;
    if let Some(labels) = block.get("labels", "an object")? {
        step.labels = read_labels(labels)?;
    }
    if let Some(dollars) = block.get("budget_usd", "a number")? {
        step.budget =
            Some(Usd::from_dollars(dollars).map_err(|error| format!("`budget_usd` is wrong: {error}"))?);
    }
    Ok(Links { line, after, different_from })
}

fn read_binding(entries: Entries, line: u32, warnings: &mut Warnings) -> Result<Option<String>, String> {
    let binding = Object::new(entries, BINDING_KEYS)?;
    for &key in binding.values.keys().filter(|&&key| key != "provider") {
        match key {
            "repetitions" => drop(binding.get::<i64>(key, "a whole number")?),
            _ => drop(binding.get::<String>(key, "a string")?),
        }
        warnings.add(line, format!("`binding.{key}` is accepted but has no effect"));
    }
    let provider = binding.get::<String>("provider", "a string")?.filter(|provider| !provider.is_empty());
    provider.as_deref().map(check_name).transpose()?;
    Ok(provider)
}

fn read_input(entries: Entries) -> Result<Input, String> {
    let input = Object::new(entries, &["path", "sha256"])?;
    let sha256 = input.get::<String>("sha256", "a string")?.filter(|hash| !hash.is_empty());
    if sha256.as_ref().is_some_and(|hash| hash.len() != 64 || !hash.bytes().all(|b| b.is_ascii_hexdigit())) {
        return Err("`sha256` must be 64 hexadecimal digits, as `sha256sum` prints".to_owned());
    }
    Ok(Input { path: read_path(&input)?, sha256: sha256.map(|hash| hash.to_ascii_lowercase()) })
}

fn read_output(entries: Entries) -> Result<String, String> {
    let output = Object::new(entries, &["path", "mode"])?;
    match output.get::<String>("mode", "a string")?.as_deref() {
        None | Some("" | "exclusive") => read_path(&output),
        Some(other) => Err(format!("`{}` is not a mode; the only one is `exclusive`", one_line(other))),
    }
}

/// The path in its shortest form, so that two spellings of one output compare equal.
fn read_path(object: &Object) -> Result<String, String> {
    let path: String = object.get("path", "a string")?.ok_or("an input or output has no `path`; add one")?;
    let outside =
        || format!("the path `{}` is not inside the project; write it from the root", one_line(&path));
    let has_drive = matches!(path.as_bytes(), [letter, b':', ..] if letter.is_ascii_alphabetic());
    if path.is_empty() || path.starts_with(['/', '\\']) || has_drive || path.len() > MAX_PATH_BYTES {
        return Err(outside());
    }
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop().ok_or_else(outside)?),
            _ => parts.push(part),
        }
    }
    Ok(if parts.is_empty() { ".".to_owned() } else { parts.join("/") })
}

fn read_labels(Entries(entries): Entries) -> Result<BTreeMap<String, String>, String> {
    if entries.len() > MAX_ENTRIES {
        return Err(format!("`labels` holds at most {MAX_ENTRIES} entries"));
    }
    let mut labels = BTreeMap::new();
    for (key, value) in entries {
        let shown = one_line(&key);
        let value =
            serde_json::from_str(value.get()).map_err(|_| format!("the label `{shown}` must be a string"))?;
        let earlier = labels.insert(key, value);
        if earlier.is_some() {
            return Err(format!("the label `{shown}` is given twice; keep one"));
        }
    }
    Ok(labels)
}

fn check_id(id: &str) -> Result<(), String> {
    let fault = if id.is_empty() {
        return Err("an id is empty; name the step".to_owned());
    } else if id.trim() != id {
        "has whitespace around it; remove that".to_owned()
    } else if id.contains(char::is_control) {
        "holds a control character; remove that".to_owned()
    } else if id.len() > limits::ID_BYTES {
        format!("is longer than {} bytes; shorten it", limits::ID_BYTES)
    } else {
        return Ok(());
    };
    Err(format!("the id `{}` {fault}", one_line(id)))
}

fn check_name(name: &str) -> Result<(), String> {
    match limits::is_name(name) {
        true => Ok(()),
        false => Err(format!("`{}` is not a name; {}", one_line(name), limits::NAME_RULE)),
    }
}

/// An object's entries as written. A map would let the last of two equal keys win in silence.
struct Entries(Vec<(String, Box<RawValue>)>);

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}

/// An object whose keys are all known and each given once.
struct Object {
    values: BTreeMap<&'static str, Box<RawValue>>,
}

impl Object {
    fn new(Entries(entries): Entries, known: &[&'static str]) -> Result<Self, String> {
        let mut values = BTreeMap::new();
        for (written, value) in entries {
            let Some(&key) = known.iter().find(|key| key.eq_ignore_ascii_case(&written)) else {
                let written = one_line(&written);
                let nearest = known.iter().map(|key| (strsim::levenshtein(key, &written), key)).min();
                return Err(match nearest.filter(|&(distance, _)| distance <= 2) {
                    Some((_, key)) => format!("`{written}` is not a key; did you mean `{key}`?"),
                    None => format!("`{written}` is not a key; use {}", known.join(", ")),
                });
            };
            let earlier = values.insert(key, value);
            if earlier.is_some() {
                return Err(format!("`{key}` is given twice; keep one"));
            }
        }
        Ok(Self { values })
    }

    fn get<T: DeserializeOwned>(&self, key: &str, expected: &str) -> Result<Option<T>, String> {
        let read = |value: &RawValue| serde_json::from_str(value.get());
        self.values
            .get(key)
            .map(|value| read(value))
            .transpose()
            .map_err(|_| format!("`{key}` must be {expected}"))
    }

    fn list<T: DeserializeOwned>(&self, key: &str, expected: &str) -> Result<Vec<T>, String> {
        match self.get::<Vec<T>>(key, expected)?.unwrap_or_default() {
            list if list.len() > MAX_ENTRIES => Err(format!("`{key}` holds at most {MAX_ENTRIES} entries")),
            list => Ok(list),
        }
    }
}
