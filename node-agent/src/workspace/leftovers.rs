//! The folders of repositories that no run is using, for `remuda clean`.

use remuda_system::files::size_on_disk;

use super::{Storage, Workspaces, files};

impl Workspaces {
    /// The size of each repository's folder that is idle and whose key is not among `kept`. Only with `remove`
    /// are they removed. They hold no work: an attempt's commits go to the controller. It blocks.
    pub(crate) fn clean(&self, kept: &[String], remove: bool) -> Vec<u64> {
        let mut sizes = Vec::new();
        for folder in files::children(&self.root).flat_map(|project| files::children(&project)) {
            let key = folder.file_name().and_then(|name| name.to_str()?.strip_prefix("repo-"));
            if key.is_none_or(|key| kept.iter().any(|kept| kept == key)) {
                continue;
            }
            let size = files::descendants(&folder).map(|(_, about)| size_on_disk(&about)).sum();
            let mut storages = self.storages();
            if storages.get(&folder).is_some_and(Storage::is_in_use) {
                continue;
            }
            sizes.push(size);
            if remove {
                storages.remove(&folder);
                self.trash.take(&folder);
            }
        }
        if remove {
            self.trash.sweep();
        }
        sizes
    }
}
