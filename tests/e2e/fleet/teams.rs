//! Projects: their shares of the slots, their limits, their webhooks and their names.

use super::{GATED, fleet_of_one, id_of, start_step};
use crate::security::token;
use crate::support::{Fleet, Sandbox, each, loopback_address, wait_until};
use crate::web::Server;

fn count(lines: &[String], start: &str) -> usize {
    lines.iter().filter(|line| line.starts_with(start)).count()
}

#[test]
fn with_ten_thousand_steps_of_one_project_queued_anothers_step_starts_at_the_next_free_slot() {
    let mut sandbox = Sandbox::new();
    let script = r#"case $(cat) in urgent) echo urgent >>$SANDBOX/started ;; *)
        echo bulk >>$SANDBOX/started; until rm $SANDBOX/ticket 2>/dev/null; do sleep 0.02; done ;; esac; echo done"#;
    sandbox.agent("agent", script);
    let _fleet = fleet_of_one(&mut sandbox, "1");
    for plan in 0..10 {
        let file = format!("plan-{plan}.md");
        sandbox.write(&file, &format!("# Bulk\n{}", "- work\n".repeat(1000)));
        let file = format!("$SANDBOX/{file}");
        sandbox.json(&[
            "run",
            &file,
            "--provider",
            "agent",
            "--repo",
            "none",
            "--project",
            "bulk",
            "--detach",
        ]);
    }
    sandbox.wait_for_lines("started", 1);
    start_step(&sandbox, "urgent", &["--project", "web"]);

    sandbox.write("ticket", "");

    assert_eq!(sandbox.wait_for_lines("started", 2)[..2], ["bulk", "urgent"]);
}

#[test]
fn slots_go_by_weight_and_a_project_stays_within_its_limit() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", GATED);
    sandbox.configure("[projects.heavy]\nweight = 4\n[projects.light]\nweight = 2\n[projects.capped]\nweight = 100\nmax_concurrent = 2");
    let mut fleet = Fleet::start(&mut sandbox, &[]);
    let mut last = String::new();
    for project in ["light", "heavy", "capped"] {
        for _ in 0..6 {
            last = start_step(&sandbox, project, &["--project", project]);
        }
    }

    fleet.add_node(&sandbox, "a", &["--slots", "8"]);

    let started = sandbox.wait_for_lines("started", 8);
    assert_eq!(["heavy", "light", "capped"].map(|project| count(&started, project)), [4, 2, 2]);
    sandbox.run(&["status", &last]).says("since it is at `max_concurrent`");
    sandbox.write("go/all", "");
    sandbox.run(&["watch", &last]).exits(0);
}

#[test]
fn once_a_project_is_declared_an_unknown_one_is_refused() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", "echo done");
    sandbox.configure("[projects.web]");
    let _fleet = Fleet::start_secure(&mut sandbox, &[]);

    for command in [
        "step x --provider agent --project wbe",
        "step x --provider agent --repo . --project wbe",
        "status --project wbe",
        "budget set --usd 1 --project wbe",
        "budget set --usd 1 --batch nightly --project wbe",
        "token create ci --role submitter --projects web,wbe",
    ] {
        sandbox.run(&command.split(' ').collect::<Vec<_>>()).exits(2).says("`wbe`, which is not declared");
    }
    sandbox.run(&["step", "x", "--provider", "agent"]).exits(2).says("[projects.default]");
    start_step(&sandbox, "x", &["--project", "web"]);

    sandbox.configure("[[budgets]]\nproject = 'wbe'\nusd = 1");
    sandbox.run(&["status"]).exits(2).says("`wbe`, which is not declared");
}

#[test]
fn a_projects_webhook_gets_only_its_events_and_slack_is_told_what_happened_to_which_run_and_why() {
    let (mut sandbox, address) = (Sandbox::new(), loopback_address());
    sandbox.agent("agent", "echo done");
    sandbox.configure(&format!(
        "[projects.api]\n[[projects.web.webhooks]]\nurl = 'http://{address}/'\nformat = 'slack'\nevents = ['agent.completed']"
    ));
    let receiver = Server::start(&address, |_, _| Some(200));
    let _fleet = fleet_of_one(&mut sandbox, "2");
    sandbox.write("repo/plan.md", "# Ship <!channel> `now`\n\n- Build `accept: false`\n");

    let run = [
        "--json",
        "run",
        "plan.md",
        "--provider",
        "agent",
        "--repo",
        "none",
        "--attempts",
        "1",
        "--batch",
        "b1",
    ];
    sandbox.run(&[&run[..], &["--project", "api"]].concat()).exits(1);
    let own = id_of(&sandbox.run(&[&run[..], &["--project", "web"]].concat()).exits(1).json());

    wait_until("the message", || !receiver.received().is_empty());
    let text = receiver.received()[0].json()["text"].as_str().unwrap().to_owned();
    assert!(text.starts_with(&format!("Run `{own}` failed")), "{text}");
    assert!(text.contains("`Ship ") && !text.contains('<'), "{text}");
    assert!(
        text.contains("in project `web`, batch `b1`\nWhy: `step") && text.contains("a check failed"),
        "{text}"
    );
}

#[test]
fn runs_are_found_by_project_state_and_metadata_behind_any_number_of_others_a_page_at_a_time() {
    let mut sandbox = Sandbox::new();
    sandbox.agent("agent", "echo done");
    let _fleet = Fleet::start_secure(&mut sandbox, &[]);
    let own = [("a", "1"), ("b", "2"), ("a", "2")].map(|(project, ticket)| {
        start_step(&sandbox, "x", &["--project", project, "--meta", &format!("ticket={ticket}")])
    });
    sandbox.run(&["cancel", &own[2]]).exits(0);
    (0..52).for_each(|_| drop(start_step(&sandbox, "x", &["--project", "c"])));
    let of_two = token(&sandbox, "two", "viewer", &["--projects", "a,b"]);
    sandbox.set_env("REMUDA_TOKEN", &of_two);
    let listed = |flags: &[&str]| each(&sandbox.json(&[&["status"], flags].concat())["runs"], "run_id");

    assert_eq!(listed(&[]), [&*own[2], &own[1], &own[0]]);
    assert_eq!(listed(&["--project", "a", "--state", "running"]), [&*own[0]]);
    assert_eq!(listed(&["--meta", "ticket=2", "--state", "running"]), [&*own[1]]);
    sandbox.run(&["status", "--limit", "2"]).says(&format!("--before {}", own[1]));
    assert_eq!(listed(&["--limit", "2", "--before", &own[1]]), [&*own[0]]);
}
