//! Holds the controller and the node agent to the layers that `docs/architecture.md` draws.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Top-level modules that only serve tests, and so may import anything.
const TEST_SUPPORT: [&str; 3] = ["fuzz", "simulation", "testing"];

/// The height of each module in the table under `heading`. The table's last row has height 0.
fn documented_layers(heading: &str) -> BTreeMap<String, usize> {
    let page = fs::read_to_string(Path::new(ROOT).join("docs/architecture.md")).unwrap();
    let section = page.split_once(heading).unwrap().1;
    let table = section.lines().skip_while(|line| !line.starts_with('|'));
    let rows: Vec<_> = table.take_while(|line| line.starts_with('|')).skip(2).collect();
    let mut layers = BTreeMap::new();
    for (height, row) in rows.iter().rev().enumerate() {
        let first_cell = row.split('|').nth(1).unwrap();
        layers.extend(first_cell.split('`').skip(1).step_by(2).map(|module| (module.to_owned(), height)));
    }
    layers
}

fn rust_files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let files = entries.flat_map(|path| if path.is_dir() { rust_files(&path) } else { vec![path] });
    files.filter(|path| path.extension().is_some_and(|extension| extension == "rs")).collect()
}

/// The names at the crate's root that `code` uses. `depth` is how many modules deep its file is.
fn imports(code: &str, depth: usize) -> BTreeSet<String> {
    let before_tests = code.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: String = before_tests.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let from_root = Regex::new(&format!(r"\b(?:crate::|(?:super::){{{depth}}})(\w+|\{{[^;]*)")).unwrap();
    let inner_group = Regex::new(r"::\{[^{}]*\}").unwrap();
    let mut names = BTreeSet::new();
    for found in from_root.captures_iter(&code) {
        let paths = inner_group.replace_all(&found[1], "");
        let firsts = paths.split([',', '{', '}']).map(|path| path.split("::").next().unwrap().trim());
        names.extend(firsts.filter(|name| !name.is_empty()).map(str::to_owned));
    }
    names
}

/// One line for each import that does not lead to a lower layer, and for each module that is not drawn.
fn violations(source: &Path, layers: &BTreeMap<String, usize>) -> Vec<String> {
    let mut found = Vec::new();
    let mut modules = BTreeSet::new();
    for file in rust_files(source) {
        let name = file.strip_prefix(source).unwrap().with_extension("");
        let path: Vec<_> =
            name.iter().map(|part| part.to_str().unwrap()).filter(|&part| part != "mod").collect();
        let module = path[0];
        if module == "lib" || TEST_SUPPORT.contains(&module) || path.contains(&"tests") {
            continue;
        }
        modules.insert(module.to_owned());
        for import in imports(&fs::read_to_string(&file).unwrap(), path.len()) {
            let is_below =
                layers.get(&import).zip(layers.get(module)).is_some_and(|(theirs, own)| theirs < own);
            if import != module && !is_below {
                found
                    .push(format!("{}.rs imports `{import}`, which is not below `{module}`", name.display()));
            }
        }
    }
    let drawn = layers.keys().cloned().collect();
    found.extend(
        modules.symmetric_difference(&drawn).map(|module| format!("`{module}` is not drawn as it is")),
    );
    found.sort();
    found
}

#[test]
fn the_node_agents_modules_import_only_from_lower_layers() {
    let layers = documented_layers("## The node agent's layers");
    assert_eq!(violations(&Path::new(ROOT).join("node-agent/src"), &layers), [""; 0]);
}

#[test]
fn the_controllers_modules_import_only_from_lower_layers() {
    let layers = documented_layers("## The controller's layers");
    assert_eq!(violations(&Path::new(ROOT).join("controller/src"), &layers), [""; 0]);
}

#[test]
fn an_import_from_above_is_found_however_it_is_written() {
    let layers = BTreeMap::from([("low".to_owned(), 0), ("high".to_owned(), 1)]);
    for (file, code) in [
        ("low.rs", "use crate::high::Thing;"),
        ("low.rs", "use super::high;"),
        ("low/mod.rs", "use crate::{\n    low::{A, B},\n    high,\n};"),
        ("low/inner.rs", "fn f() { super::super::high::g() }"),
        ("low/inner.rs", "use crate::ReExported;"),
    ] {
        let source = tempfile::tempdir().unwrap();
        fs::create_dir(source.path().join("low")).unwrap();
        fs::write(source.path().join("high.rs"), "use crate::low::A;").unwrap();
        fs::write(source.path().join(file), code).unwrap();
        let found = violations(source.path(), &layers);
        assert!(matches!(&found[..], [only] if only.starts_with(file)), "{code}: {found:?}");
    }
}
