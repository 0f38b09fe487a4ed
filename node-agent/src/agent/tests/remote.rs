use super::*;

const REFUSED: Option<(Category, Option<Cause>)> = Some((Category::Workspace, Some(Cause::Repository)));

impl Rig {
    /// Publishes the submitter's repository where the node may fetch it.
    fn serve(&mut self) {
        self.base =
            self.sh("rm -rf served/main; git clone -q --bare repo served/main; git -C repo rev-parse HEAD");
    }

    fn remote_step(&mut self, path: &str, script: &str) -> pb::Assignment {
        let mut step = self.step(script);
        git(&mut step).origin =
            Some(pb::git_workspace::Origin::Url(format!("file://{}/{path}", self.root.path().display())));
        step
    }
}

#[tokio::test]
async fn a_base_is_resolved_only_at_a_listed_url() {
    let mut rig = Rig::new().await;
    rig.sh("git -C repo tag -am one v1");
    rig.serve();
    let short = rig.base[..10].to_owned();
    for (path, base, found) in [
        ("served/main", short.as_str(), true),
        ("served/main", "", true),
        ("served/main", "v1", true),
        ("served/main", "main", true),
        ("served/main", "--nothing", false),
        ("repo", "", false),
        ("served/../repo", "", false),
    ] {
        let mut verify = pb::Assignment {
            work: Some(Work::Verify(pb::VerifyWork::default())),
            ..rig.remote_step(path, "")
        };
        (git(&mut verify).base, git(&mut verify).head) = (base.into(), String::new());
        let report = rig.run(verify).await;
        let expected = if found { (None, rig.base.as_str()) } else { (REFUSED, "") };
        assert_eq!((failure(&report), report.verified_head.as_str()), expected, "{path} {base}");
    }
}

#[tokio::test]
async fn a_push_replaces_only_what_it_was_told_it_may() {
    let mut rig = Rig::new().await;
    rig.serve();
    let mut tips = Vec::new();
    for script in ["echo x >a", "echo y >a"] {
        let step = rig.remote_step("served/main", script);
        let commits = rig.run(step).await.commits.unwrap();
        tips.push(commits.tip.clone());
        rig.controller.store.lock().unwrap().history.push(commits);
    }
    for (head, replaces, expected) in
        [(&tips[0], "", None), (&tips[1], "", REFUSED), (&tips[1], &tips[0], None)]
    {
        let mut push = rig.remote_step("served/main", "");
        (git(&mut push).head, push.work) =
            (head.clone(), Some(Work::Push(pb::PushWork { replaces: replaces.into() })));
        assert_eq!(failure(&rig.run(push).await), expected);
    }
    assert_eq!(
        rig.sh("git -C served/main for-each-ref --format='%(objectname) %(refname:short)' refs/heads/remuda"),
        format!("{} {BRANCH}", tips[1])
    );
}

#[tokio::test]
async fn submodules_are_checked_out_if_their_urls_are_listed() {
    let mut rig = Rig::new().await;
    rig.sh("git clone -q --bare repo served/lib; cd repo
            git -c protocol.file.allow=always submodule add -q ~/served/lib lib
            git config -f .gitmodules submodule.lib.url ../lib; git commit -qam lib");
    rig.serve();
    for _ in 0..2 {
        let mut step = rig.remote_step("served/main", "cp lib/a b");
        settings(&mut step).cache = vec!["out".into()];
        step.project_checks = vec![command("test -e lib/a")];
        let report = rig.run(step).await;
        assert_succeeded(&report);
        assert_eq!(rig.changes(&report), "b");
    }
    rig.sh("cd repo; git config -f .gitmodules submodule.lib.url ../../repo; git commit -qam moved");
    rig.serve();
    let step = rig.remote_step("served/main", "true");
    assert_eq!(failure(&rig.run(step).await), REFUSED);
}

#[tokio::test]
#[ignore = "needs git-lfs"]
async fn large_files_are_fetched_and_new_ones_reach_the_origin() {
    let mut rig = Rig::new().await;
    rig.base = rig.sh("git init -q --bare -b main served/main; cd repo; git lfs install --local >/dev/null
                       git lfs track '*.bin' >/dev/null; echo large >old.bin; git add -A; git commit -qm large
                       git remote add origin file://$HOME/served/main; git push -q origin main >&2; git rev-parse HEAD");
    let step = rig.remote_step("served/main", "grep -qx large old.bin; echo larger >new.bin");
    let report = rig.run(step).await;
    assert_succeeded(&report);
    assert!(rig.inspect(&report, "git show $tip:new.bin").contains("oid sha256:"));
    assert_eq!(rig.sh("find served/main/lfs/objects -type f -exec cat {} + | sort"), "large\nlarger");
}
