use super::*;

fn plan_tick() -> Vec<pb::Tick> {
    vec![pb::Tick {
        path: "plan.md".into(),
        anchor: "### Task 1: A".into(),
        occurrence: 0,
        lines: vec!["- [ ] do".into()],
        marks: Vec::new(),
    }]
}

#[tokio::test]
async fn work_and_ticks_are_committed_and_checked_as_committed() {
    let mut rig = Rig::new().await;
    let mut step =
        rig.step("test -z \"$(git status --porcelain)\"; git branch --show-current >'-b \"c'; echo x >x.log");
    turn(&mut step).ticks = plan_tick();
    step.project_checks =
        vec![command("grep -q x plan.md && test ! -e x.log && test -z \"$(git status --porcelain)\"")];
    let report = rig.run(step).await;
    assert_succeeded(&report);
    assert!(report.changed);
    let shown =
        rig.inspect(&report, "git log --format='%an|%ce|%s' main..$tip; git show $tip:'-b \"c' $tip:plan.md");
    assert_eq!(
        shown,
        format!("Ann \"A\" O'Neil|ann@example.com|--amend $(step)\n{BRANCH}\n### Task 1: A\r\n- [x] do")
    );
}

#[tokio::test]
async fn ticks_alone_are_no_change_and_a_failed_check_leaves_them_out() {
    let mut rig = Rig::new().await;
    let mut step = rig.step("true");
    turn(&mut step).ticks = plan_tick();
    let report = rig.run(step).await;
    assert!(report.succeeded && !report.changed && rig.changes(&report) == "plan.md");

    let mut step = rig.step("echo b >b");
    turn(&mut step).ticks = plan_tick();
    turn(&mut step).steps[0].checks = vec![command("echo wrong; exit 3")];
    let report = rig.run(step).await;
    assert_eq!((failure(&report), rig.changes(&report)), (Some((Category::CheckFailed, None)), "b".into()));
    assert_eq!(report.failed_check.unwrap().output, "wrong\n[remuda: exit status 3]\n");
}

#[tokio::test]
async fn whatever_a_turn_does_to_git_its_files_arrive_on_top_of_the_head() {
    let mut rig = Rig::new().await;
    for (mischief, changes, commits) in [
        ("git add b; git commit -qm own", "b", "1"),
        ("git switch -qc other; echo l >l.log; git add -f l.log; git commit -qm own", "b,l.log", "2"),
        ("git add b; git commit -q --amend -m rewritten", "b", "1"),
        ("git update-index --assume-unchanged a; echo two >a; touch .git/index.lock", "a,b", "1"),
        ("echo broken >.git/config; git() { :; }; echo b >.git/info/exclude", "b", "1"),
        ("git config core.hooksPath .; git config commit.gpgsign true; git config user.name X", "b", "1"),
        ("rm -rf .git", "b", "1"),
        ("git init -q app; echo c >app/c", "app/c,b", "1"),
        ("git init -q app; cd app; echo c >c; git add c; git commit -qm inner", "app/c,b", "1"),
    ] {
        let report = rig.run_script(&format!("echo b >b; {mischief}")).await;
        assert!(report.succeeded, "{mischief}: {:?}", failure(&report));
        assert_eq!(rig.changes(&report), changes, "{mischief}");
        let count = "git merge-base --is-ancestor main $tip; git rev-list --count main..$tip";
        assert_eq!(rig.inspect(&report, count), commits, "{mischief}");
    }
}

#[tokio::test]
async fn history_is_rewritten_only_when_allowed() {
    let mut rig = Rig::new().await;
    let first = rig.run_script("echo b >b").await;
    rig.controller.store.lock().unwrap().history.extend(first.commits.clone());
    let mut step = rig.step("git commit -q --amend -m better");
    (git(&mut step).head, turn(&mut step).may_rewrite) = (first.commits.unwrap().tip, true);
    let report = rig.run(step).await;
    assert_eq!(rig.inspect(&report, "git log --format=%s main..$tip"), "better");
}

#[tokio::test]
async fn conflict_markers_are_never_committed() {
    let mut rig = Rig::new().await;
    let clash = "git switch -qc x; echo x >a; git commit -qam x; git switch -q -; echo y >a; git commit -qam y; git merge x || :";
    let report = rig.run_script(clash).await;
    assert_eq!((failure(&report), &report.commits), (Some((Category::MergeConflict, None)), &None));
    assert_eq!(report.conflicts[0].files, ["a"]);
    let report = rig.run_script(&format!("{clash}; echo both >a")).await;
    assert_eq!(rig.inspect(&report, "git show $tip:a"), "both");
}

#[tokio::test]
async fn a_merge_leaves_out_conflicts_and_checks_the_rest_once() {
    let mut rig = Rig::new().await;
    let mut candidates = Vec::new();
    for script in ["echo x >a; head -c 50000 /dev/urandom >big", "echo y >a", "echo b >b", "echo c >c"] {
        let pb::Report { attempt_id, commits, .. } = rig.run_script(script).await;
        candidates.push(pb::MergeCandidate {
            attempt_id,
            commits,
            checks: vec![command("echo >>~/checked")],
            message: "-m".into(),
        });
    }
    let landed = candidates.remove(0).commits.unwrap();
    rig.controller.store.lock().unwrap().history.push(landed.clone());
    let mut merge = rig.step("");
    (git(&mut merge).head, merge.work) =
        (landed.tip.clone(), Some(Work::Merge(pb::MergeWork { candidates })));
    let report = rig.run(merge.clone()).await;
    assert_succeeded(&report);
    assert_eq!(report.conflicts, [pb::Conflict { attempt_id: "a2".into(), files: vec!["a".into()] }]);
    rig.changes(&pb::Report { commits: Some(landed), ..Default::default() });
    assert_eq!((rig.changes(&report), rig.sh("wc -l <checked")), ("a,b,big,c".into(), "1".into()));

    let report = rig
        .run(pb::Assignment { attempt_id: "again".into(), project_checks: vec![command("false")], ..merge })
        .await;
    assert_eq!((failure(&report), &report.commits), (Some((Category::CheckFailed, None)), &None));
    assert_eq!(report.moved_files, ["a", "big"]);
}

#[tokio::test]
async fn a_merge_follows_the_repository_s_attributes_with_checks_or_without() {
    let mut rig = Rig::new().await;
    rig.base = rig.sh("cd repo; mkdir docs; echo 'news merge=union' >docs/.gitattributes; echo 0 >docs/news
         git add -A; git commit -qm attributes; git rev-parse HEAD");
    let mut candidates = Vec::new();
    for script in ["echo 1 >>docs/news", "echo 2 >>docs/news", "rm docs/news"] {
        let pb::Report { attempt_id, commits, .. } = rig.run_script(script).await;
        candidates.push(pb::MergeCandidate { attempt_id, commits, message: "Both".into(), checks: vec![] });
    }
    // One that the merge already holds changes nothing.
    candidates.push(candidates[0].clone());
    for project_checks in [vec![], vec![command("grep -q 2 docs/news && git diff --quiet HEAD")]] {
        let work = Some(Work::Merge(pb::MergeWork { candidates: candidates.clone() }));
        let mut merge = pb::Assignment { work, project_checks, ..rig.step("") };
        settings(&mut merge).cache = vec!["out".into()];
        let report = rig.run(merge).await;
        assert_succeeded(&report);
        assert_eq!(
            report.conflicts,
            [pb::Conflict { attempt_id: "a3".into(), files: vec!["docs/news".into()] }]
        );
        let shown = "git show $tip:docs/news $tip:a; git log --merges --format='%s|%ce' $tip";
        assert_eq!(rig.inspect(&report, shown), "0\n1\n2\none\nBoth|ann@example.com");
        assert_eq!(rig.sh("ls 'the state'/workspaces/default/repo-k/merges"), "");
    }
}

#[tokio::test]
async fn a_merge_follows_attributes_from_its_own_batch_and_names_a_file_that_meets_a_folder() {
    let mut rig = Rig::new().await;
    let mut candidates = Vec::new();
    for script in [
        "echo 'plan.md -merge' >.gitattributes; sed -i '1i first' plan.md; echo >clash",
        "echo last >>plan.md",
        "mkdir clash; echo >clash/inner",
    ] {
        let pb::Report { attempt_id, commits, .. } = rig.run_script(script).await;
        candidates.push(pb::MergeCandidate { attempt_id, commits, ..Default::default() });
    }
    let merge = pb::Assignment { work: Some(Work::Merge(pb::MergeWork { candidates })), ..rig.step("") };
    let conflicts = rig.run(merge).await.conflicts;
    assert_eq!(
        conflicts.into_iter().map(|conflict| conflict.files).collect::<Vec<_>>(),
        [["plan.md"], ["clash"]]
    );
}

#[tokio::test]
async fn a_copy_of_a_tracked_file_outlasts_a_merge_and_the_return_of_saved_work() {
    let mut rig = Rig::new().await;
    let saved = rig.run_script("echo b >b").await.commits;
    rig.sh("echo real >repo/a");
    let (mut resumed, mut merge) = (rig.step("true"), rig.step(""));
    turn(&mut resumed).resume_from.clone_from(&saved);
    let candidates = vec![pb::MergeCandidate { commits: saved, ..Default::default() }];
    merge.work = Some(Work::Merge(pb::MergeWork { candidates }));
    for mut assignment in [resumed, merge] {
        settings(&mut assignment).copy = vec!["a".into()];
        assignment.project_checks = vec![command("grep -q real a && test -e b")];
        let report = rig.run(assignment).await;
        assert_succeeded(&report);
        assert_eq!(rig.changes(&report), "b");
    }
}

#[tokio::test]
async fn a_cache_is_built_once_and_neither_it_nor_a_copy_is_ever_committed() {
    let mut rig = Rig::new().await;
    rig.sh("echo secret >repo/.env");
    for script in [
        "echo two >a; echo junk >junk; git add -f .env out; git commit -qm leak",
        "grep -q one a; test ! -e junk; echo two >a; echo junk >junk",
    ] {
        let mut step = rig.step(&format!("grep -q secret .env; {script}"));
        let build = "echo made >made.log; [ -e out/built ] && ! [ plan.md -nt out/built ] || { mkdir -p out; touch out/built; echo >>~/builds; }";
        *settings(&mut step) = pb::WorkspaceSettings {
            setup: vec![build.into()],
            cache: vec!["out/".into()],
            copy: vec![".env".into()],
            ..Default::default()
        };
        step.project_checks = vec![command("test -e out/built -a -e .env -a -e made.log")];
        let report = rig.run(step).await;
        assert_succeeded(&report);
        assert_eq!(rig.inspect(&report, "git log --format= --name-only main..$tip"), "a\njunk");
    }
    assert_eq!(rig.sh("wc -l <builds; find 'the state' -name .env"), "1");
}

#[tokio::test]
async fn a_failed_set_up_or_a_wrong_input_spends_no_turn() {
    let mut rig = Rig::new().await;
    let mut step = rig.step("touch ~/ran");
    settings(&mut step).setup = vec!["exit 1".into()];
    assert_eq!(failure(&rig.run(step).await), Some((Category::Workspace, Some(Cause::Setup))));
    let mismatch = Some((Category::CheckFailed, Some(Cause::InputMismatch)));
    let mut step = rig.step("touch ~/ran");
    turn(&mut step).steps[0].inputs.insert("a".into(), "0".repeat(64));
    assert_eq!(failure(&rig.run(step).await), mismatch);
    assert!(!rig.root.path().join("ran").exists());

    let mut step = rig.step("ln -s ~ out; touch ~/ran");
    turn(&mut step).steps[0].inputs.insert("a".into(), remuda_common::content::sha256(b"one\n"));
    turn(&mut step).steps[0].outputs.push("out/file".into());
    assert_eq!(failure(&rig.run(step).await), mismatch);
    assert!(rig.root.path().join("ran").exists());
}

#[tokio::test]
async fn a_base_can_come_from_the_history_in_either_hash_format() {
    let mut rig = Rig::new().await;
    for format in ["sha1", "sha256"] {
        let tip = rig.sh(&format!(
            "git init -q --object-format={format} {format}; cd {format}; echo z >z; git add z; git commit -qm z
             git bundle create -q ../bundle HEAD; git rev-parse HEAD"
        ));
        let bundle = Content::Inline(fs::read(rig.root.path().join("bundle")).unwrap().into());
        rig.controller.store.lock().unwrap().history =
            vec![pb::Commits { tip: tip.clone(), bundle: Some(bundle.into()) }];
        let mut step = rig.step("cp z y; git diff --quiet main HEAD");
        let branches = [("main".into(), tip.clone())].into();
        *git(&mut step) = pb::GitWorkspace {
            key: format.into(),
            base: tip.clone(),
            head: tip,
            branches,
            ..Default::default()
        };
        let report = rig.run(step).await;
        assert!(report.succeeded && report.commits.is_some(), "{format}: {:?}", failure(&report));
    }
}

#[tokio::test]
async fn a_turn_that_gives_up_fails_and_a_read_only_one_changes_nothing() {
    let mut rig = Rig::new().await;
    let script = "echo b >b; echo '<<<RALPHEX:TASK_FAILED>>>'";
    assert_eq!(
        failure(&rig.run_script(script).await),
        Some((Category::ProviderRejected, Some(Cause::GaveUp)))
    );
    let mut step = rig.step(script);
    turn(&mut step).read_only = true;
    let report = rig.run(step).await;
    assert!(report.succeeded && report.commits.is_none() && report.signal() == pb::Signal::TaskFailed);
}
