//! The branches and tags that a workspace has besides the run's own, and their objects.

use std::collections::BTreeMap;
use std::fs;
use std::sync::{Arc, PoisonError};

use remuda_common::content::sha256;
use remuda_common::failure::Failure;
use remuda_common::git::{PACK_WHAT_IS_PRESENT, is_branch_name, is_ref_name};
use remuda_common::limits::EARLIER_BUNDLES;

use super::Mirror;
use crate::disk::disk_failure;
use crate::exec::CancelScope;
use crate::transfer::Downloads;
use crate::workspace::git;
use crate::workspace::spec::{Origin, Spec};

/// From a ref's full name to its object's id.
pub(in crate::workspace) type Refs = BTreeMap<String, String>;

/// Sets of refs that are remembered. Forgetting one costs a few git calls.
const REMEMBERED: usize = 64;
const MAX_TAGS: &str = "--count=500";
const FETCHED_TAGS: &str = "refs/origin/tags/";

impl Mirror {
    /// The refs of the submitter's clone or, for a URL, those that a clone of it would have.
    pub(in crate::workspace) async fn obtain_refs(
        &self,
        spec: &Spec,
        downloads: Downloads<'_>,
    ) -> Result<Arc<Refs>, Failure> {
        let described = spec.description.as_ref().map(|clone| clone.refs.clone()).unwrap_or_default();
        if described.is_empty() && (spec.url().is_none() || spec.base.is_empty()) {
            return Ok(Arc::default());
        }
        let key = sha256(format!("{} {} {described:?}", spec.base, spec.base_branch).as_bytes());
        let remembered = || self.refs.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = remembered().get(&key) {
            return Ok(known.clone());
        }
        let _writing = self.lock(downloads.scope).await?;
        let refs = Arc::new(match spec.url() {
            Some(url) if described.is_empty() => self.refs_at(url, spec, downloads.scope).await?,
            _ => self.with_objects(described, spec, downloads).await?,
        });
        let mut remembered = remembered();
        if remembered.len() == REMEMBERED {
            remembered.clear();
        }
        remembered.insert(key, refs.clone());
        Ok(refs)
    }

    /// Those of `refs` whose objects are here or can be had. The user may have deleted a tag since.
    async fn with_objects(
        &self,
        mut refs: Refs,
        spec: &Spec,
        downloads: Downloads<'_>,
    ) -> Result<Refs, Failure> {
        let mut missing = self.missing_among(&refs).await?;
        if !missing.is_empty() {
            self.copy_from_clone(spec, &missing.iter().collect::<Vec<_>>(), downloads).await?;
            missing = self.missing_among(&refs).await?;
        }
        refs.retain(|_, id| !missing.contains(id));
        if spec.is_partial() {
            self.vouch_for(refs.values())?;
        }
        Ok(refs)
    }

    async fn missing_among(&self, refs: &Refs) -> Result<Vec<String>, Failure> {
        let ids: String = refs.values().map(|id| format!("{id}\n")).collect();
        let answers = self.git.call(&["cat-file", "--batch-check"]).stdin(ids).run().await?;
        let answers = String::from_utf8_lossy(&answers);
        Ok(answers.lines().filter_map(|line| line.strip_suffix(" missing")).map(str::to_owned).collect())
    }

    /// Brings in what the submitter's clone has of these objects and their history.
    pub(super) async fn copy_from_clone(
        &self,
        spec: &Spec,
        ids: &[&String],
        downloads: Downloads<'_>,
    ) -> Result<(), Failure> {
        match (&spec.origin, spec.local_clone()) {
            // A partial clone refuses a fetch of what it lacks itself.
            (_, Some((_, clone))) if spec.is_partial() => {
                if let Ok(shallow) = fs::read(clone.join("shallow")) {
                    fs::write(self.path.join("shallow"), shallow).map_err(disk_failure)?;
                }
                // Quoted, since a colon would end the path.
                let objects = git::path_of(&git::quoted(clone.join("objects")));
                let git = self.git.clone().with("GIT_ALTERNATE_OBJECT_DIRECTORIES", objects);
                let pack = git.call(&PACK_WHAT_IS_PRESENT).args(["-q", "objects/pack/pack"]);
                pack.stdin(ids.iter().map(|id| format!("{id}\n")).collect::<String>()).succeeds().await?;
            }
            (Origin::Local(root), _) => {
                let ids: Vec<_> = ids.iter().map(|id| id.as_str()).collect();
                self.fetch_call(&root.into(), &ids, downloads.scope).succeeds().await?;
            }
            (Origin::History, _) => self.unbundle_base(spec, downloads).await?,
            (Origin::Url(_), _) => {}
        }
        Ok(())
    }

    /// The base's own bundle is passed over when its commit is known, and may have new tags all the same.
    async fn unbundle_base(&self, spec: &Spec, downloads: Downloads<'_>) -> Result<(), Failure> {
        let moves = downloads.history("", EARLIER_BUNDLES + 1, |_| true).await?;
        let own = moves.iter().rposition(|commits| commits.tip == spec.base).unwrap_or(0);
        for (place, commits) in moves.iter().enumerate().take(own + 1) {
            if place == own || !self.has(&commits.tip).await? {
                self.unbundle(commits, downloads).await?;
            }
        }
        Ok(())
    }

    /// That the base is here says nothing of its files, if it came as part of a partial clone's history.
    pub(super) async fn obtain_partial_base(
        &self,
        spec: &Spec,
        downloads: Downloads<'_>,
    ) -> Result<(), Failure> {
        let is_complete = self.path.join("complete").join(&spec.base);
        if is_complete.exists() {
            return Ok(());
        }
        let _writing = self.lock(downloads.scope).await?;
        self.create(&spec.base)?;
        fs::create_dir_all(self.path.join("objects/pack")).map_err(disk_failure)?;
        self.copy_from_clone(spec, &[&spec.base], downloads).await?;
        if self.has(&spec.base).await? {
            self.vouch_for([&spec.base])?;
            fs::create_dir_all(is_complete).map_err(disk_failure)?;
        }
        Ok(())
    }

    /// Git takes what a ref leads to as complete. Otherwise it would refuse every bundle that builds on it.
    fn vouch_for<'a>(&self, ids: impl IntoIterator<Item = &'a String>) -> Result<(), Failure> {
        let folder = self.path.join("refs/remuda/partial");
        fs::create_dir_all(&folder).map_err(disk_failure)?;
        ids.into_iter().try_for_each(|id| fs::write(folder.join(id), format!("{id}\n"))).map_err(disk_failure)
    }

    /// The base's tags, its branch and the default branch.
    async fn refs_at(&self, url: &str, spec: &Spec, scope: &CancelScope) -> Result<Refs, Failure> {
        let head = self.git.call(&["ls-remote", "--symref", "--", url, "HEAD"]).online(scope).run().await?;
        let head = String::from_utf8_lossy(&head);
        let default =
            head.lines().find_map(|line| line.strip_prefix("ref: refs/heads/")?.strip_suffix("\tHEAD"));
        let default = default.filter(|name| is_branch_name(name));
        let mut wanted = vec![format!("+refs/tags/*:{FETCHED_TAGS}*")];
        wanted.extend(default.map(|name| format!("+refs/heads/{name}:refs/origin/default")));
        self.fetch_call(&url.into(), &wanted.iter().map(String::as_str).collect::<Vec<_>>(), scope)
            .run()
            .await?;

        let tags = [
            "for-each-ref",
            MAX_TAGS,
            "--sort=-creatordate",
            "--format=%(refname) %(objectname)",
            "--merged",
        ];
        let tags = self.git.call(&tags).args([&spec.base, FETCHED_TAGS]).run().await?;
        let tags = String::from_utf8_lossy(&tags);
        let tags = tags.lines().filter_map(|line| line.strip_prefix(FETCHED_TAGS)?.split_once(' '));
        let mut refs: Refs = tags.map(|(name, id)| (format!("refs/tags/{name}"), id.to_owned())).collect();

        let mut branches = BTreeMap::new();
        if let Some(name) = default {
            branches.insert(name, self.git.call(&["rev-parse", "refs/origin/default"]).id().await?);
        }
        let base_branch = Some(spec.base_branch.as_str()).filter(|name| !name.is_empty()).or(default);
        if let Some(name) = base_branch.filter(|name| !refs.contains_key(&format!("refs/tags/{name}"))) {
            branches.insert(name, spec.base.clone());
        }
        for (name, commit) in branches {
            refs.extend(
                ["heads", "remotes/origin"].map(|kind| (format!("refs/{kind}/{name}"), commit.clone())),
            );
        }
        refs.retain(|name, _| is_ref_name(name));
        Ok(refs)
    }
}
