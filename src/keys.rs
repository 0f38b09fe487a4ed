//! Names that the command line derives and that outlive it, in the store or in the user's repository.
//! A release must derive what every earlier one did.

use std::path::Path;

use remuda_common::content::sha256;
use remuda_common::stored_key::{list, optional, text};

/// Finds a plan's earlier runs. `place` tells its repository from any other.
pub(crate) fn plan(place: &str, file: &Path, base: Option<&str>) -> String {
    sha256(format!("{place}\n{}\n{}", file.display(), optional(base.map(text))).as_bytes())
}

/// The value of the label that marks a binding made by flags. Labels are part of a run's identity.
pub(crate) fn binding_label(binary: Option<&str>, args: Option<&[String]>) -> String {
    let spelled = format!("({}, {})", optional(binary.map(text)), optional(args.map(list)));
    format!("{:.12}", sha256(spelled.as_bytes()))
}

/// The ref that records what Remuda last set a branch to. A branch that still points there has no commits of
/// the user's.
pub(crate) fn delivered_ref(branch: &str) -> String {
    format!("refs/remuda/delivered/{:.16}", sha256(branch.as_bytes()))
}

/// What this clone last pushed as a branch.
pub(crate) fn pushed_ref(branch: &str) -> String {
    format!("refs/remuda/pushed/{:.16}", sha256(branch.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_is_that_of_the_first_release() {
        let file = Path::new("/src/app/plan.md");
        assert_eq!(
            plan("/src/app root", file, None),
            "05a5b8b04bd3fe4e9804ae5ad22950dea7c79dcff224f31037c6872a4a5e0bf3"
        );
        assert_eq!(
            plan("/src/app root", file, Some("main")),
            "1a40138af164625bae32329b0b2fd63185018b7653b7d2eab3afbd5291d99a9e"
        );
        assert_eq!(binding_label(Some("wrapper"), Some(&["-x".to_owned()])), "b2a5a64dec13");
        assert_eq!(delivered_ref("remuda/plan"), "refs/remuda/delivered/92b97ed25d08a58c");
        assert_eq!(pushed_ref("remuda/plan"), "refs/remuda/pushed/92b97ed25d08a58c");
    }
}
