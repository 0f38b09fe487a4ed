//! Set-up, turns and every run of a check get one environment: the toolchains', and what the user names.

use super::agent::{RUN, commit, everywhere, failures, notes, run, sandbox, shell, turn, turns};
use crate::local::plan;
use crate::plans::meet;
use crate::support::{Fleet, Process, Sandbox, each, of_steps};

const TOOLCHAINS: [&str; 10] = [
    "RUSTUP_HOME",
    "JAVA_HOME",
    "GOPATH",
    "NVM_DIR",
    "LD_LIBRARY_PATH",
    "USER",
    "XDG_CACHE_HOME",
    "PKG_CONFIG_PATH",
    "PYENV_ROOT",
    "GRADLE_USER_HOME",
];

fn start_fleet(sandbox: &mut Sandbox) -> Fleet {
    let mut fleet = Fleet::start(sandbox, &[]);
    fleet.add_node(sandbox, "a", &["--slots", "2"]);
    fleet
}

#[test]
fn the_places_of_toolchains_pass_and_secrets_do_not() {
    let mut sandbox = sandbox();
    TOOLCHAINS.iter().for_each(|name| sandbox.set_env(name, "/somewhere"));
    ["DATABASE_PASSWORD", "UV_PUBLISH_TOKEN"].iter().for_each(|name| sandbox.set_env(name, "secret"));
    let test = format!(
        "test $(env | grep -c =/somewhere) = {} && test -d $TMPDIR && ! env | grep -q =secret",
        TOOLCHAINS.len()
    );
    turn(&sandbox, &test);
    run(&sandbox, &["--check", &test, "--attempts", "1"]).exits(0);
    let _fleet = start_fleet(&mut sandbox);
    run(&sandbox, &["--check", &test, "--attempts", "1"]).exits(0);
}

#[test]
fn what_a_binding_names_reaches_the_base_the_merge_and_the_final_check() {
    let mut sandbox = sandbox();
    sandbox.configure("pass_env = ['OUR_SDK', 'OPENAI_API_KEY']\nenv.AUTH_BACKEND = 'fake'");
    sandbox.set_env("OUR_SDK", "/sdk");
    sandbox.set_env("OPENAI_API_KEY", "key");
    sandbox.write("repo/plan.md", "# Plan\n- one\n- two\n");
    let check = "echo $OUR_SDK $AUTH_BACKEND $OPENAI_API_KEY >> $SANDBOX/seen";
    let test = |sandbox: &Sandbox, meeting: &str| {
        turn(sandbox, &format!("{}; touch $REMUDA_STEP_ID", meet(meeting, 2)));
        sandbox.write("seen", "");
        run(sandbox, &["--check", check, "--final-check", check]).exits(0);
        assert_eq!(sandbox.lines("seen"), ["/sdk fake"; 5], "the base, two steps, their merge and the end");
    };
    test(&sandbox, "locally");
    let _fleet = start_fleet(&mut sandbox);
    test(&sandbox, "on-a-fleet");
}

#[test]
fn what_the_user_names_reaches_set_up_turns_and_checks() {
    let mut sandbox = sandbox();
    let note = "echo $NPM_TOKEN/$DJANGO_SECRET_KEY/$TOKENIZERS_PARALLELISM/$GREETING >> $SANDBOX/seen";
    sandbox.configure("[workspace]\npass_env = ['NPM_*']");
    sandbox.set_env("NPM_TOKEN", "npm-secret");
    let settings = format!(
        "[workspace]\nsetup = ['{note}']\nenv.TOKENIZERS_PARALLELISM = 'false'\nenv.GREETING = 'old'\n"
    );
    commit(&sandbox, &[(".remuda.toml", &settings)]);
    sandbox.write("repo/plan.md", &format!("# Plan\n- work `accept: {note}`\n"));
    turn(&sandbox, note);
    let test = |sandbox: &Sandbox| {
        sandbox.write("seen", "");
        let mut command =
            sandbox.remuda(&[&RUN[..], &["--env", "DJANGO_SECRET_KEY", "--env", "GREETING=a=b"]].concat());
        Process::spawn(command.env("DJANGO_SECRET_KEY", "django-secret")).wait().exits(0);
        assert_eq!(sandbox.lines("seen"), ["npm-secret/django-secret/false/a=b"; 3]);
    };
    test(&sandbox);
    shell(
        &sandbox,
        "! grep -r -q -e npm-secret -e django-secret $SANDBOX/state; git branch -q -D remuda/plan",
    );
    let _fleet = start_fleet(&mut sandbox);
    test(&sandbox);
}

#[test]
fn a_variable_that_cannot_be_passed_is_refused_with_the_reason() {
    let sandbox = sandbox();
    for (flag, reason) in [
        ("NOT_SET", "is not set in your shell"),
        ("=x", "cannot name a variable"),
        ("REMUDA_TOKEN=x", "kept from every workspace"),
    ] {
        run(&sandbox, &["--env", flag]).exits(2).says(reason);
    }
    for settings in ["pass_env = ['AWS_*']", "env.ANTHROPIC_BASE_URL = 'http://elsewhere'"] {
        sandbox.write("repo/.remuda.toml", &format!("[workspace]\n{settings}\n"));
        run(&sandbox, &[]).exits(2).says(".remuda.toml:2");
    }
}

#[test]
fn a_submitter_can_neither_read_a_nodes_variables_nor_reroute_its_provider() {
    let mut sandbox = sandbox();
    sandbox.set_env("NODE_SECRET", "secret");
    let _fleet = start_fleet(&mut sandbox);
    sandbox.write("client.toml", "[workspace]\npass_env = ['NODE_SECRET']\n");
    turn(&sandbox, "test -z \"$NODE_SECRET$ANTHROPIC_BASE_URL\"");

    let flags = [
        "--config",
        "$SANDBOX/client.toml",
        "--env",
        "ANTHROPIC_BASE_URL=http://elsewhere",
        "--attempts",
        "1",
    ];
    run(&sandbox, &flags).exits(0).says("`pass_env` counts only in a node's own configuration");
}

#[test]
fn a_cli_gets_its_login_and_a_withheld_key_is_named() {
    let logins = [
        ("claude", "CLAUDE_CONFIG_DIR CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY ANTHROPIC_BASE_URL"),
        ("codex", "CODEX_HOME", "OPENAI_API_KEY"),
        ("opencode", "XDG_DATA_HOME OPENCODE_CONFIG", "ANTHROPIC_API_KEY"),
        ("gemini", "GOOGLE_CLOUD_PROJECT GEMINI_CLI_HOME", "GEMINI_API_KEY"),
    ];
    for (cli, passed, withheld) in logins {
        let mut sandbox = Sandbox::new();
        sandbox.script(cli, "env > $SANDBOX/seen; exit 1");
        let value = sandbox.expand("$SANDBOX/tmp");
        passed.split(' ').chain(withheld.split(' ')).for_each(|name| sandbox.set_env(name, &value));

        let step = sandbox.run(&["step", "hello", "--provider", cli, "--attempts", "1"]);

        let (seen, doctor) = (sandbox.lines("seen"), sandbox.run(&["doctor", "--all"]).stdout);
        passed.split(' ').for_each(|name| assert!(seen.contains(&format!("{name}={value}")), "{name}"));
        for name in withheld.split(' ') {
            assert!(!seen.contains(&format!("{name}={value}")), "{name}");
            assert!(step.stderr.contains(name) && doctor.contains(name), "{name}: {step:?}");
        }
    }
}

#[test]
fn each_local_run_has_its_own_callers_environment_and_configuration() {
    let sandbox = sandbox();
    sandbox.configure("[workspace]\nenv.FROM_FILE = 'first'");
    turn(
        &sandbox,
        "echo $JAVA_HOME $FROM_FILE >> $SANDBOX/seen; until [ -e $SANDBOX/go ]; do sleep 0.05; done",
    );
    let mut first = Process::spawn(sandbox.remuda(&RUN).env("JAVA_HOME", "/first").env("GOPATH", "/first"));
    sandbox.wait_for_lines("seen", 1);

    shell(&sandbox, "git clone -q . $SANDBOX/other; mkdir $SANDBOX/other-bin");
    let note = "echo $JAVA_HOME $OWN$GOPATH$FROM_FILE >> $SANDBOX/seen";
    sandbox.script("../other-bin/only-here", note);
    sandbox.write("other.toml", "[bindings.shell]\nenv.OWN = 'second'\n");
    sandbox.write("other/plan.md", &plan(&[("-", &[("work `accept: only-here`", "only-here")])]));
    let mut second =
        sandbox.remuda(&["run", "plan.md", "--provider", "shell", "--config", "$SANDBOX/other.toml"]);
    second.current_dir(sandbox.path("other")).env("JAVA_HOME", "/second");
    Process::spawn(second.env("PATH", sandbox.expand("$SANDBOX/other-bin:$SANDBOX/bin"))).wait().exits(0);

    assert_eq!(sandbox.lines("seen"), ["/first first", "/second second", "/second second"]);
    sandbox.write("go", "");
    first.wait().exits(0);
}

#[test]
fn a_check_runs_in_the_users_own_shell() {
    everywhere(|sandbox| {
        let check = "set -o pipefail; source /dev/null; [[ -e README.md ]] && cmp <(echo a) <(echo a)";
        run(sandbox, &["--check", check, "--require-passing-base"]).exits(0);
    });
}

#[test]
fn a_check_that_lacks_what_the_users_shell_has_stops_the_run_before_any_turn() {
    let mut sandbox = sandbox();
    sandbox.set_env("DATABASE_URL", "postgres://here");
    sandbox.set_env("PATH", &sandbox.expand("$SANDBOX/repo/.tools:$SANDBOX/bin"));
    commit(&sandbox, &[(".gitignore", ".env\n.tools\n"), ("suite", "#!/bin/sh\n: ${DATABASE_URL?}\n")]);
    sandbox.write("repo/.env", "A=1\n");
    shell(&sandbox, "mkdir .tools; ln -s $SANDBOX/bin/true .tools/linter");
    let cases = [
        ("./suite", "missing_variable DATABASE_URL", "--env DATABASE_URL"),
        ("test -n \"$DATABASE_URL\"", "missing_variable DATABASE_URL", "--env DATABASE_URL"),
        (". ./.env", "missing_file .env", "`copy`"),
        ("linter", "missing_program linter", "runs in your shell"),
        ("./suite 2> /dev/null; linter", "missing_program linter", "runs in your shell"),
    ];
    let test = |sandbox: &Sandbox| {
        for (check, note, fix) in cases {
            shell(sandbox, check);
            // An earlier check that merely fails must not hide it.
            let run = run(sandbox, &["--check", "false", "--check", check]).exits(1).says(fix).json();
            assert_eq!((notes(&run["chores"][0]), turns(sandbox)), (vec![note.to_owned()], 0), "{check}");
        }
        run(sandbox, &["--check", "./suite", "--env", "DATABASE_URL"]).exits(0);
    };
    test(&sandbox);
    sandbox.set_env("PATH", &sandbox.expand("$SANDBOX/bin"));
    let _fleet = start_fleet(&mut sandbox);
    sandbox.set_env("PATH", &sandbox.expand("$SANDBOX/repo/.tools:$SANDBOX/bin"));
    test(&sandbox);

    // A later step's own check is found out before the first step is paid for.
    sandbox.write("repo/plan.md", "# Plan\n1. one\n2. two `accept: linter`\n");
    assert_eq!((failures(&run(&sandbox, &[]).exits(1).json()), turns(&sandbox)), (vec!["cannot_check"], 0));
}

#[test]
fn a_package_that_is_built_only_in_the_checkout_stops_the_run_before_a_turn() {
    everywhere(|sandbox| {
        let package = r#"{"name": "@acme/core", "exports": {".": {"default": "./dist/index.mjs"}}}"#;
        commit(sandbox, &[("packages/core/package.json", package), (".gitignore", "dist\ncoverage\n")]);
        sandbox.write("repo/packages/core/dist/index.mjs", "");
        sandbox.write("repo/packages/core/coverage/index.html", "");
        let run_with_complaint = |complaint: &str| {
            sandbox.write("complaint", complaint);
            run(sandbox, &["--check", "cat $SANDBOX/complaint; test -e made"])
        };

        for complaint in [
            r#"Error: Failed to resolve entry for package "@acme/core"."#,
            "error TS2307: Cannot find module '@acme/core/colors' or its corresponding type declarations.",
        ] {
            let run = run_with_complaint(complaint).exits(1).says("`setup`").json();
            assert_eq!(notes(&run["chores"][0]), ["missing_file packages/core/dist"], "{complaint}");
            assert_eq!(turns(sandbox), 0);
        }
        for complaint in ["Cannot find module '@acme/core-next'", "FAIL '@acme/core' adds numbers"] {
            run_with_complaint(complaint).exits(0).says("do not pass on the base");
        }
    });
}

#[test]
fn a_check_that_merely_fails_on_the_base_only_warns() {
    everywhere(|sandbox| {
        turn(sandbox, r"printf '#!/bin/sh\n' > new.sh; chmod +x new.sh; echo made > made");
        for check in ["cat made", "./new.sh", "test -e made || no-such-program"] {
            let run = run(sandbox, &["--check", check]).exits(0).says("do not pass on the base").json();
            assert_eq!(
                (each(&run["chores"], "state"), of_steps(&run, "verified")),
                (vec!["done".into()], vec!["true".into()])
            );
        }
    });
}

#[test]
fn validation_commands_are_tried_on_the_base() {
    everywhere(|sandbox| {
        let plan =
            "# Plan\n\n## Validation Commands\n\n- `test -e made`\n\n### Task 1: Make it\n\n- [ ] make it\n";
        sandbox.write("repo/plan.md", plan);

        run(sandbox, &["--require-passing-base"]).exits(1).says("step @base failed");
        assert_eq!(turns(sandbox), 0);

        run(sandbox, &[]).exits(0).says("do not pass on the base");
        let unchecked = run(sandbox, &["--require-passing-base", "--no-validation-commands"]).exits(0).json();
        assert_eq!(each(&unchecked["chores"], "id"), [""; 0]);
    });
}
