//! What a large repository costs: many files, a long history, and many steps to deliver.

use std::fs;
use std::time::{Duration, Instant};

use crate::git::{bare_step, run_plan, seconds_between, settle};
use crate::support::{Fleet, Sandbox};
use crate::{figure, percentile};

const FILES: usize = 50_000;
const FURTHER_STEPS: usize = 10;
const HISTORY_MEGABYTES: usize = 200;
const DELIVERED_STEPS: usize = 1000;
const ROUNDS: usize = 3;

pub(crate) fn measure() {
    further_step();
    second_upload();
    delivery();
}

fn with_fleet(mut sandbox: Sandbox) -> (Sandbox, Fleet) {
    sandbox.configure("[bindings.shell]");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    fleet.add_node(&sandbox, "a", &[]);
    (sandbox, fleet)
}

fn further_step() {
    let (sandbox, _fleet) = with_fleet(Sandbox::new());
    for file in 0..FILES {
        sandbox.write(&format!("repo/d{}/f{file}", file % 500), &format!("line {file}\n").repeat(100));
    }
    sandbox.git(&["config", "gc.auto", "0"]);
    sandbox.commit_all();
    sandbox.git(&["gc", "--quiet"]);
    run_plan(&sandbox, "first.md", "1. step", Duration::ZERO, 1);
    let bare = |round| {
        settle(&sandbox);
        bare_step(&sandbox, &format!("bare{round}"), Duration::ZERO)
    };
    let floor = percentile((0..ROUNDS).map(bare).collect(), 50);
    settle(&sandbox);
    let run = run_plan(&sandbox, "further.md", "1. step", Duration::ZERO, FURTHER_STEPS);
    let each = seconds_between(&run, "created_at", "ended_at") / FURTHER_STEPS as f64;
    let value =
        format_args!("{:.0} ms, clone and commit {:.0} ms: {:.2}x", each * 1e3, floor * 1e3, each / floor);
    figure("a further step, 50,000 files", value, "0.25x");
}

fn second_upload() {
    let (sandbox, _fleet) = with_fleet(Sandbox::new());
    sandbox.git(&["config", "core.compression", "0"]);
    let mut noise = vec![0; HISTORY_MEGABYTES / 10 * 1_000_000];
    sandbox.write("repo/.gitattributes", "noise -delta\n");
    for _ in 0..10 {
        fastrand::fill(&mut noise);
        fs::write(sandbox.path("repo/noise"), &noise).unwrap();
        sandbox.commit_all();
    }
    // A blob that is uploaded again is written again, even if the store ends with one copy.
    let written_since = |began| {
        let blobs = fs::read_dir(sandbox.path("state/remuda/remuda.db.blobs/default")).unwrap();
        let all = blobs.map(|blob| blob.unwrap().metadata().unwrap());
        all.filter(|blob| blob.modified().unwrap() >= began).map(|blob| blob.len()).sum::<u64>()
    };
    let [first, second] = ["first.md", "second.md"].map(|plan| {
        sandbox.write("repo/README.md", plan);
        let began = std::time::SystemTime::now();
        sandbox.commit_all();
        run_plan(&sandbox, plan, "1. step", Duration::ZERO, 1);
        written_since(began)
    });
    let value = format_args!("{second} bytes, after {:.0} MB for the first", first as f64 / 1e6);
    figure("uploaded by a second run", value, "1 MB");
}

fn delivery() {
    let (sandbox, _fleet) = with_fleet(Sandbox::new());
    let run = run_plan(&sandbox, "long.md", "1. step", Duration::ZERO, DELIVERED_STEPS);
    let [id, branch] = ["run_id", "branch"].map(|field| run[field].as_str().unwrap());
    let in_new_clone = |name: &str, fetch: &dyn Fn(&str)| {
        let clone = sandbox.expand(&format!("$SANDBOX/{name}"));
        sandbox.git(&["clone", "--quiet", "--no-local", "--single-branch", "--branch=main", ".", &clone]);
        let began = Instant::now();
        fetch(&clone);
        began.elapsed().as_secs_f64()
    };
    let by_git = |clone: &str| drop(sandbox.git(&["-C", clone, "fetch", "--quiet", "origin", branch]));
    let by_remuda = |clone: &str| {
        assert!(sandbox.remuda(&["fetch", id]).current_dir(clone).output().unwrap().status.success())
    };
    let rounds = (0..ROUNDS).map(|round| {
        (in_new_clone(&format!("git{round}"), &by_git), in_new_clone(&format!("own{round}"), &by_remuda))
    });
    let (floor, own): (Vec<_>, Vec<_>) = rounds.unzip();
    let [floor, own] = [floor, own].map(|seconds| percentile(seconds, 50));
    let value = format_args!("{:.0} ms, git fetch {:.0} ms: {:.1}x", own * 1e3, floor * 1e3, own / floor);
    figure("delivering 1,000 steps", value, "3x");
    let files = fs::read_dir(sandbox.path("own0/.git/objects/pack")).unwrap();
    let packs = files.filter(|file| file.as_ref().unwrap().path().extension().unwrap() == "pack").count();
    figure("  packs that it adds", format_args!("{}", packs - 1), "10");
}
