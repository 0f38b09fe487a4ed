//! Which programs the user's own shell would find.

pub(crate) fn is_on_path(name: &str) -> bool {
    !name.contains(std::path::is_separator) && which::which(name).is_ok()
}
