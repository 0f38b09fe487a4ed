//! Copying ralphex's prompts and agents.

use std::fs;
use std::path::Path;

use remuda_controller::check_override;
use remuda_system::paths::RealPath;

use super::{Import, Origin, Outcome};
use crate::exit::{Failure, Result};
use crate::files::{self, read_text};
use crate::settings::is_placeholder;

/// `root` is the repository, when both folders are in one.
pub(super) fn gather(import: &mut Import, from: &Path, to: &Path, root: Option<&Path>) {
    for kind in ["prompts", "agents"] {
        let folder = from.join(kind);
        let mut names: Vec<_> =
            fs::read_dir(&folder).into_iter().flatten().flatten().map(|e| e.file_name()).collect();
        names.sort();
        for file in names.iter().filter_map(|name| name.to_str()) {
            let Some(name) = file.strip_suffix(".txt") else { continue };
            let (source, target) = (folder.join(file), to.join(kind).join(file));
            let shown = target.display().to_string();
            let (outcome, detail) = match read(&source, &target, root) {
                Ok(text) if is_placeholder(&text) => continue,
                Ok(text) if target.symlink_metadata().is_ok() => match read_text(&target, "template") {
                    Ok(own) if own == text => (Outcome::AlreadyThere, shown),
                    _ => (Outcome::NotImported, format!("{shown} exists, and is kept")),
                },
                Ok(text) => match check_override(name, kind == "prompts", &text) {
                    Ok(()) => {
                        import.copies.push((target, text));
                        (Outcome::Imported, shown)
                    }
                    Err(problem) => (Outcome::NotImported, format!("it {problem}")),
                },
                Err(failure) => (Outcome::NotImported, failure.message),
            };
            import.note(Origin { file: &folder, key: file }, outcome, detail);
        }
    }
}

/// A repository's links must not bring a private file into it, nor plant a prompt outside it.
fn read(source: &Path, target: &Path, root: Option<&Path>) -> Result<String> {
    let is_inside = |path: &Path, root: &Path| {
        let real = path.ancestors().find_map(|part| part.real_path().ok());
        real.zip(root.real_path().ok()).is_some_and(|(real, root)| real.starts_with(root))
    };
    if root.is_some_and(|root| !is_inside(source, root) || !is_inside(target, root)) {
        return Err(Failure::usage("a link leads out of the repository"));
    }
    if !source.is_file() {
        return Err(Failure::usage("it is not a file"));
    }
    read_text(source, "template")
}

pub(super) fn create(path: &Path, text: &str) -> Result<()> {
    files::create(path, text)
        .map_err(|cause| Failure::failed(format!("cannot write {}: {cause}", path.display())))
}
