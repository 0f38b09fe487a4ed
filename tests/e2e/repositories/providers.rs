//! A provider's quirks do not cost correct work: quoted questions, rejected flags and long prompts.

use serde_json::Value;

use crate::faults::attempts;
use crate::local::plan;
use crate::support::{Sandbox, each, locally_and_on_a_fleet, of_steps};

const COMPLAINTS: [&str; 4] = [
    "error: unknown option '--print'",
    "error: unexpected argument '--json' found",
    "Unknown argument: yolo",
    "agent: error: unrecognized arguments: --yes",
];

fn write_steps(sandbox: &Sandbox, count: usize) {
    let titles: Vec<_> = (0..count).map(|number| format!("step {number}")).collect();
    let steps: Vec<_> = titles.iter().map(|title| (title.as_str(), "true")).collect();
    sandbox.write("repo/plan.md", &plan(&[("-", &steps)]));
}

fn failed_attempts(run: &Value) -> Vec<&Value> {
    let all = run["steps"].as_array().unwrap().iter().flat_map(|step| step["attempts"].as_array().unwrap());
    all.filter(|attempt| !attempt["failure_category"].is_null()).collect()
}

#[test]
fn a_program_that_quotes_a_question_and_goes_on_is_not_stopped() {
    let chatter = "for line in 'apt would ask [y/N] here' 'waiting for user service' 'Press Enter to skip' \
                   'Do you want to continue?'; do echo \"$line\" >&2; sleep 0.2; done; echo finished";
    locally_and_on_a_fleet(
        |sandbox| sandbox.agent("agent", chatter),
        |sandbox| {
            let run = sandbox.json(&["step", "Install it", "--provider", "agent", "--attempts", "1"]);
            assert_eq!(of_steps(&run, "output"), ["finished\n"]);
        },
    );
}

#[test]
fn a_program_that_asks_and_waits_is_stopped_and_not_tried_again() {
    locally_and_on_a_fleet(
        |sandbox| sandbox.agent("agent", "echo 'Overwrite it? [y/N]' >&2; sleep 999"),
        |sandbox| {
            let step = ["step", "Install it", "--provider", "agent", "--stall-timeout", "3s", "--json"];
            assert_eq!(
                attempts(&sandbox.run(&step).exits(1).json(), "failure_category"),
                ["interactive_prompt"]
            );
        },
    );
}

#[test]
fn a_binding_that_rejects_a_flag_is_sidelined_and_the_rest_of_the_pool_does_the_steps() {
    let prepare = |sandbox: &Sandbox| {
        for (number, complaint) in COMPLAINTS.iter().enumerate() {
            sandbox.agent(&format!("updated{number}"), &format!("echo \"{complaint}\" >&2; exit 2"));
        }
        sandbox.agent("sound", "touch $REMUDA_STEP_ID; echo done");
        write_steps(sandbox, 30);
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        let pool = "updated0,updated1,updated2,updated3,sound";

        let run = sandbox.json(&["run", "plan.md", "--provider", pool, "--attempts", "1", "--jobs", "2"]);

        assert_eq!(of_steps(&run, "state"), ["done"; 30]);
        let failed = failed_attempts(&run);
        assert!(failed.len() <= 2 * COMPLAINTS.len(), "{failed:#?}");
        assert!(failed.iter().all(|attempt| attempt["failure_causes"][0] == "rejected_flag"), "{failed:#?}");
        let sidelined = sandbox.events().into_iter().filter(|event| event["type"] == "provider.sidelined");
        let mut sidelined = each(&sidelined.collect(), "provider");
        sidelined.sort();
        assert_eq!(sidelined, ["updated0", "updated1", "updated2", "updated3"]);
    });
}

#[test]
fn a_run_whose_only_binding_rejects_a_flag_says_what_to_do_and_goes_on_once_it_is_mended() {
    let prepare = |sandbox: &Sandbox| {
        let refuse = format!("echo \"{}\" >&2; exit 2", COMPLAINTS[0]);
        sandbox.agent(
            "agent",
            &format!("[ -e $SANDBOX/mended ] || {{ {refuse}; }}; touch $REMUDA_STEP_ID; echo done"),
        );
        write_steps(sandbox, 2);
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        let run = ["run", "plan.md", "--provider", "agent", "--attempts", "1", "--json"];
        let paused =
            sandbox.run(&run).exits(3).says("`agent` is sidelined").says("correct the binding's `args`");
        assert!(!format!("{paused:?}").contains("--print"), "{paused:?}");

        sandbox.write("mended", "");

        assert_eq!(of_steps(&sandbox.run(&run).exits(0).json(), "state"), ["done"; 2]);
    });
}

#[test]
fn copilots_prompt_that_is_too_long_is_put_down_to_the_context_window() {
    let prepare = |sandbox: &Sandbox| {
        let binary = sandbox.script(
            "recorded",
            r#"[ "$1" = --version ] && echo 'GitHub Copilot CLI 1.0.102.' && exit
            echo '{"type":"model.call_failure","data":{"source":"top_level","errorCode":"context_length_exceeded"}}'
            echo '{"type":"session.error","data":{"errorType":"query","message":"It rejected the prompt as too long."}}'
            echo '{"type":"result","exitCode":1}'; exit 1"#,
        );
        sandbox.configure(&format!("[bindings.recorded]\ntype = 'copilot'\nbinary = {binary:?}"));
    };
    locally_and_on_a_fleet(prepare, |sandbox| {
        let run =
            sandbox.run(&["step", "Read it all", "--provider", "recorded", "--attempts", "1", "--json"]);
        assert_eq!(attempts(&run.exits(1).json(), "failure_causes"), [r#"["context_window"]"#]);
    });
}
